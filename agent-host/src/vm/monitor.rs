//! Starting the process of a VM's monitor.

use std::{fs, process::Command};

use anyhow::Result;

use super::console::Console;
use crate::{
    network::Namespace,
    platform::{
        files,
        process::{Gated, Process},
    },
    storage::Folder,
};

/// The process runs in `network`, prints to the folder's console, and is recorded in the folder.
pub(super) async fn spawn(folder: &Folder, network: &Namespace, command: Command) -> Result<Gated> {
    files::ignore_not_found(fs::remove_file(folder.console()))?;
    let output = Console::create(&folder.console())?;
    let record = folder.process_record();
    network.enter(move || Process::spawn_gated(&command, output, &record)).await
}
