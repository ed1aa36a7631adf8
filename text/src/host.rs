//! A host's state in words.

use paddock_protocol::api::Host;

pub trait HostText {
    fn status(&self) -> String;

    /// Rounded, since the figure includes what snapshots are measured to take.
    fn used_disk(&self) -> String;

    /// What takes the room in the host's store.
    fn room(&self) -> String;
}

impl HostText for Host {
    fn status(&self) -> String {
        let status = match self {
            Self { revoked: true, .. } => "revoked",
            Self { online: false, .. } => "offline",
            Self { draining: true, .. } => "draining",
            _ => "online",
        };
        if self.needs_upgrade { format!("{status}, needs upgrade") } else { status.to_owned() }
    }

    fn used_disk(&self) -> String {
        rounded_size(self.used.disk.bytes())
    }

    fn room(&self) -> String {
        let parts = self.store.iter().flat_map(|store| store.parts());
        let parts = parts.map(|(kind, size)| format!("{} {kind}", rounded_size(size.bytes())));
        parts.collect::<Vec<_>>().join(", ")
    }
}

/// A measured size, such as `1.5G`.
pub fn rounded_size(bytes: u64) -> String {
    match bytes {
        0 => "0M".to_owned(),
        1..0x10_0000 => format!("{}K", bytes.div_ceil(1 << 10)),
        0x10_0000..0x4000_0000 => format!("{}M", bytes >> 20),
        _ => format!("{:.1}G", bytes as f64 / f64::from(1 << 30)),
    }
}
