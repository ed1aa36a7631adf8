//! One VM: starting it, finding it again after a restart, and removing every trace of it.
//!
//! A VM has a [`crate::storage::Folder`]. Its disk lasts; all that belongs to one run is under `run/`, and
//! [`Launcher::clear`] removes that from any state. So a start that is cancelled or crashes
//! halfway needs no undoing of its own.

mod console;
pub mod firecracker;
mod guest;
mod instance;
mod launcher;
mod retrofit;
mod vmm;

pub use self::vmm::{Launch, Run, Vmm};
pub(crate) use self::{guest::Guest, instance::Vm, launcher::Launcher};
