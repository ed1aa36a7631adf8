//! Sessions, as both the API and the SSH gateway see them.
//!
//! Users write intent, in `sessions`. Hosts report fact, in `session_facts`. The state that people
//! see is derived from the two and stored nowhere.

pub mod access;
pub mod admission;
pub mod adoption;
pub mod approvals;
pub mod archive;
pub mod budget;
pub mod containment;
pub mod create;
pub mod draft;
pub mod family;
pub mod forks;
pub mod guest;
pub mod holders;
pub mod hosts;
pub mod intent;
pub mod lifecycle;
pub mod lookup;
pub mod names;
pub mod overlay;
pub mod placement;
pub mod policy;
pub mod previews;
pub mod restored;
pub mod sandboxes;
pub mod selection;
pub mod settling;
pub mod shares;
pub mod sharing;
pub mod snapshots;
pub mod spend;
mod state;
pub mod store;
mod stored;
pub mod timeline;
pub mod volumes;

pub use self::{
    lookup::{find, list, until_revoked},
    state::Phase,
    stored::{RECHECK, Sandbox, StoredSession, load, load_many, not_running, subject, wait},
};
