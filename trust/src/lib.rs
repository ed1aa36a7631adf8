//! What the parts of Paddock may trust: a server by its pinned certificate, an audit trail by its
//! signatures, and an address by its being on the public internet.

pub mod address;
pub mod bundle;
pub mod chain;
pub mod receipt;
pub mod tls;
