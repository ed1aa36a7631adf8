//! A guest's claim that it has run out of memory or disk, as an event.

use paddock_protocol::{
    event::{Detail, GuestProcess, System},
    shortage::{Shortage, Victim},
    text::printable,
};

const MAX_NAME_CHARS: usize = 64;

pub fn event(shortage: Shortage) -> Detail {
    Detail::System(match shortage {
        Shortage::OutOfMemory(Victim { pid, uid, name }) => {
            let exe = printable(&String::from_iter(name.chars().take(MAX_NAME_CHARS)));
            System {
                op: "out_of_memory".to_owned(),
                target: None,
                by: GuestProcess { pid, uid, exe },
            }
        }
        Shortage::DiskFull => System {
            op: "disk_full".to_owned(),
            target: Some("/".to_owned()),
            by: GuestProcess::default(),
        },
    })
}
