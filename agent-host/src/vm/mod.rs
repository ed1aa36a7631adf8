//! Starting a VM, finding the VM again after a restart, and removing its every trace.
//!
//! A VM has a [`crate::storage::Folder`]. The disk lasts; all that belongs to one run is under
//! `run/`, and [`Launcher::clear`] removes `run/` from any state. So a start that is cancelled or
//! crashes halfway needs no undoing of its own.

mod balloon;
mod clock;
mod console;
pub mod firecracker;
mod guest;
mod instance;
mod launcher;
mod monitor;
mod retrofit;
mod spares;
mod vmm;

pub use self::vmm::{Allocation, Launch, Vmm};
pub(crate) use self::{guest::Guest, instance::Vm, launcher::Launcher};
