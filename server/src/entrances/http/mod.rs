//! What the entrances that speak HTTP share.

pub mod endpoint;
pub mod extract;
pub mod inside;
pub mod paging;
