//! HTTP from a guest, plain or intercepted. Every request on a connection is read, because each
//! request names its own host, and is decided by the rules of that moment.
//!
//! Start at [`exchange`], which takes one request through its stages. [`guest`] speaks HTTP/1 and
//! HTTP/2 with the guest, and [`origin`] with the destination.

mod approval;
mod body;
mod exchange;
pub mod git;
pub mod guest;
mod head;
mod identify;
mod in_flight;
mod json;
mod lfs_links;
mod limits;
pub mod mcp;
mod mcp_endpoints;
pub mod models;
mod origin;
mod refusal;
mod relay;
mod secrets;

pub(super) use self::{
    guest::{http1::serve as serve_http1, http2::serve as serve_http2},
    limits::MAX_HEAD_BYTES,
    origin::Transport,
    relay::{Outcome, SessionState},
};
