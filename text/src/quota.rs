//! A team's quota in words.

use paddock_protocol::{Mebibytes, api::Quota};

pub trait QuotaText {
    /// Each resource's name, and any amount both as a number and as people write it.
    fn amounts(&self) -> [(&'static str, Option<(u32, String)>); 4];
}

impl QuotaText for Quota {
    fn amounts(&self) -> [(&'static str, Option<(u32, String)>); 4] {
        let count = |count: u32| (count, count.to_string());
        let size = |size: Mebibytes| (size.0, size.to_string());
        [
            ("sessions", self.sessions.map(count)),
            ("CPUs", self.cpus.map(count)),
            ("memory", self.memory_mib.map(size)),
            ("disk", self.disk_mib.map(size)),
        ]
    }
}
