//! A host's state in words.

use paddock_protocol::api::Host;

pub trait HostText {
    fn status(&self) -> String;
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
}
