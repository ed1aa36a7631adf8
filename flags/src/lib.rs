//! The flags that mean the same after `paddock` and after `ssh paddock@gateway`, and the requests that they make.
//! Nothing here reads a file, since the gateway parses these flags on the server.

mod access;
mod delivery;
mod filter;
mod limits;
mod session;
pub mod values;

pub use self::{
    access::{Allowance, Denial},
    delivery::Delivery,
    filter::{Filter, ListSessions},
    limits::{Budget, Limits},
    session::{Create, Size},
};
