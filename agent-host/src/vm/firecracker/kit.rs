//! What a VM runs with: Firecracker, its jailer and the toolbox. A snapshot keeps its VM's kit, and so
//! outlasts an upgrade of any of them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use paddock_protocol::firecracker::Version;
use serde::{Deserialize, Serialize};

use crate::{platform::records, storage::Folder};

const RECORD: &str = "made-with.json";

#[derive(Serialize, Deserialize)]
pub struct MadeWith {
    pub cpu: String,
    pub version: Version,
}

pub fn of(folder: &Folder) -> PathBuf {
    folder.runtime_dir().join("kit")
}

impl MadeWith {
    pub fn load(kit: &Path) -> Result<Self> {
        records::load(&kit.join(RECORD))?.context("it does not say what it was made with")
    }

    pub fn save(&self, kit: &Path) -> Result<()> {
        records::save(&kit.join(RECORD), self)
    }
}
