//! Git over HTTP: the refs of a push are read, and each is decided.

pub mod pkt_line;
pub(super) mod push;
