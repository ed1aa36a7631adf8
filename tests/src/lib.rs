//! The testbed: a whole Paddock, a laptop and a mock internet, in namespaces with no route out.
//!
//! Everything in it is real, except that the stand-in tier has no VMM. Helpers here panic with all
//! that they saw, since they only ever serve a test.

#[cfg(test)]
mod architecture;
mod cluster;
mod emulator;
mod fleet;
mod gitea;
mod internet;
mod logs;
pub mod names;
mod outcome;
mod pool;
mod programs;
pub mod releases;
mod scenarios;
pub mod standin;
mod stock;
mod testbed;
mod turns;
pub mod work;
mod world;

use std::process::Command;

pub use fleet::{Fleet, HOSTS, SECOND_SERVER};
pub use gitea::Gitea;
pub use internet::{FORBIDDEN, MOVED, ORIGIN, ORIGIN_V6, UNLISTED};
pub use outcome::{Outcome, eventually, matches};
pub use pool::{Lease, Pool};
pub use testbed::{STARTED_BY_TEST, Testbed, Tier, own_firecracker};
pub use turns::heavy;
pub use world::{SITE, World};

/// Quotes one word for a shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// The program and arguments of `command`, as a line for a shell.
pub fn shell_line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| quote(&word.to_string_lossy())).collect::<Vec<_>>().join(" ")
}

/// Scripts for Node and Python, and the packages that they need.
pub const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools");
