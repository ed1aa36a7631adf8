//! What the commands of `paddock` share: the API, the saved login, OpenSSH's configuration, and output.

pub mod api;
pub mod check;
pub mod error;
pub mod output;
pub mod retry;
pub mod saved;
pub mod ssh;
