//! The flags that mean the same after `paddock` and after `ssh paddock@gateway`, and the requests that they make.
//! Nothing here reads a file, since the gateway parses these flags on the server.

mod access;
mod filter;
mod limits;
mod session;
pub mod values;

pub use self::{
    access::{Allowance, Denial},
    filter::{Filter, ListSessions},
    limits::Limits,
    session::{Create, Size},
};
