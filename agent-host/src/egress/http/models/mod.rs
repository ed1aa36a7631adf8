//! Calls to models. One [`reading`] of a request serves both the policy, in [`screen`], and a run's
//! meter, in [`Call`].

mod answer;
mod call;
mod json;
mod question;
pub mod reading;
mod screening;

pub(super) use self::{call::Call, question::Question, screening::screen};
