//! A whole installation on this machine, with no configuration: `up`, `down` and their part of `doctor`.
//!
//! Start reading at [`Up::run`]. `installation.rs` has the layout of an installation's folder.

mod daemon;
mod demo;
mod disk_space;
mod doctor;
mod down;
mod emulated;
mod host;
mod images;
mod installation;
mod packages;
mod ports;
mod postgres;
mod preflight;
mod prepare;
mod root;
mod server;
mod settings;
mod up;

pub use self::{
    doctor::{checks, packaged_login},
    down::down,
    emulated::qemu_with_interrupt_fix,
    installation::Location,
    preflight::Preflight,
    up::Up,
};
