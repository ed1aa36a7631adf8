//! The proxy's side of a guest's connection.

pub mod escape;
pub(super) mod http1;
pub(super) mod http2;
mod trailers;
