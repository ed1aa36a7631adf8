//! Git over HTTP: the refs of a push are read, and each is decided. LFS files are fetched from wherever
//! their forge keeps them.

pub(super) mod lfs;
pub mod pkt_line;
pub(super) mod push;
