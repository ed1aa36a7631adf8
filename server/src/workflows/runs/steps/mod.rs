//! The steps that the driver takes. Each step can be taken again, and stores its own event.

pub mod agent;
pub mod check;
pub mod helper;
pub mod prepare;
pub mod save;
