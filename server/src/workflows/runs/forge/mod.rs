//! A run's branch and pull request on GitHub, GitLab, Gitea or Forgejo.
//!
//! The server pushes the saved work itself, so what is proposed is what was checked, and the session need not
//! exist. The server speaks git's protocol and passes packs on unread. What a commit descends from is worked
//! out in the check's VM.

mod api;
mod automatic;
mod branch;
mod catch_up;
mod ci;
mod client;
mod git;
mod issue;
mod kind;
mod lfs;
mod open;
mod permission;
mod pkt_line;
mod review;
mod writers;

pub use self::{
    automatic::{publish, require_way_to_push},
    branch::unused_branch,
    catch_up::catch_up,
    issue::{IssueAddress, read_issue, take_task_from_issue},
    open::open,
    review::read_review,
};
