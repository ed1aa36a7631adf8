//! Files, processes and time. Nothing here knows of VMs or sessions.

pub(crate) mod deadlines;
pub(crate) mod files;
pub mod jail;
pub mod machine;
pub mod process;
pub mod programs;
pub(crate) mod rate_limit;
pub(crate) mod records;
pub(crate) mod sys;
pub(crate) mod threads;
