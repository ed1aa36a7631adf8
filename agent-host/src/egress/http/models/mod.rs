//! Calls to models. One pass of [`inspect`] over a request serves both the policy, in [`screen`],
//! and a run's meter, in [`Call`].

mod call;
mod events;
pub mod inspect;
mod json;
mod request;
mod screening;
mod usage;

pub(super) use self::{call::Call, request::ModelRequest, screening::screen};
