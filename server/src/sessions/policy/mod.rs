//! Changing what a session may reach.

pub mod change;
pub mod enforcement;
pub mod narrowing;
pub mod suggestion;
