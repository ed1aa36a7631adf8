//! The ways in. An entrance parses a request, calls an operation of a lower layer, and renders the result.
//! No entrance holds SQL or uses another entrance.

mod api;
mod conventions;
mod dashboard;
mod e2b;
pub mod gateway;
mod host_link;
mod http;
mod known_input;
pub mod listener;
mod previews;
pub mod router;
