//! The laptop's side, which decides everything and trusts nothing that the guest says.
//!
//! ```text
//! list both sides ─► merge ─► screen the pulls ─► fetch ─► keep the old files ─► pull ─► push
//!                               │
//!                               ├─► held, until the person answers
//!                               └─► refused
//! ```
//!
//! A round can be killed at any point. A file is replaced in one step, and only if it is as the round
//! saw it. The base moves only after the change, so the next round finds either the same work or two
//! sides that agree.

mod autorun;
mod checkouts;
mod exchange;
mod guard;
mod history;
mod local;
mod pair;
mod peer;
mod report;
mod screening;
mod store;
mod undo;

pub use self::{
    exchange::Exchange,
    pair::{Start, create},
    peer::Peer,
    report::{Answers, Held, Moved, Reason, Report},
    undo::{Undone, undo},
};
