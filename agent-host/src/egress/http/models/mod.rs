//! Calls to models. [`screen`] holds a request to the policy, and the session's [`Meter`] holds the
//! request to the budget.
//!
//! ```text
//! request ──> estimate ──> the ledger reserves ──> the call is sent ──> answer ──> bill
//!                ^                                                        │
//!                └──────────────────────── history <──────────────────────┘
//! ```

mod answer;
mod bill;
mod call;
mod estimate;
mod history;
pub mod inspect;
mod request;
mod screening;
#[cfg(test)]
mod tests;

pub(super) use self::{
    call::{Call, Meter},
    request::ModelRequest,
    screening::{recognise, screen},
};
