//! Building templates.
//!
//! A template is built by a session like any other, under a policy and with an audit trail. Even an
//! image's layers are unpacked in that session, onto an empty disk, so no host ever reads them. The
//! disk after each step is kept as a *layer*, and the last layer is the template.

pub mod agents;
mod archive;
mod builder;
mod image;
pub mod lifecycle;
pub mod log;
mod plan;
mod registry;
