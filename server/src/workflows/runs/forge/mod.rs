//! A run's branch and pull request on GitHub, GitLab, Gitea or Forgejo.
//!
//! The server pushes the saved work itself, so what is proposed is what was checked, and the session need not
//! exist. The server speaks git's protocol and passes packs on unread. What a commit descends from is worked
//! out in the check's VM.

mod api;
mod branch;
mod catch_up;
mod client;
mod git;
mod kind;
mod lfs;
mod open;
mod permission;
mod pkt_line;

pub use self::{branch::unused_branch, catch_up::catch_up, open::open};
