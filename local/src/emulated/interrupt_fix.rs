//! Starts QEMU with the library that is built from `interrupt_fix.c`, which explains the fault.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use paddock_agent_host::platform::programs;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/interrupt_fix.so"));

/// Writes the library into `folder`, and returns a command that runs QEMU there.
pub fn qemu_with_interrupt_fix(folder: &Path) -> Result<Command> {
    let library = folder.join("interrupt_fix.so");
    fs::write(&library, LIBRARY).with_context(|| format!("cannot write {}", library.display()))?;
    let mut qemu = programs::command("env");
    // A path in `LD_PRELOAD` cannot hold a space or a colon, and the folder's name can.
    qemu.arg("--chdir").arg(folder).args(["LD_PRELOAD=./interrupt_fix.so", "qemu-system-x86_64"]);
    Ok(qemu)
}
