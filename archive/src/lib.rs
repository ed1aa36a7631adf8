//! What both ends of a copy share, so that a folder is treated alike on its way into a guest and out
//! of one. The model is `rsync -aHS`, without owners and special files.
//!
//! Each end has an unpacker of its own, because only the laptop's must distrust the tar.

pub mod attributes;
mod pack;
mod skipped;
mod sparse;

pub use self::{pack::pack, skipped::Skipped, sparse::SparseWriter};
