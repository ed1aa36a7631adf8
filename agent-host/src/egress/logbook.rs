//! The file of one session's questions. The egress process writes the file, and the supervisor reads it.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Result;
use paddock_protocol::{SessionId, approval::Logbook};

use crate::platform::{files, jail::open_in_jail, records};

/// Under the egress process's root folder.
pub const FOLDER: &str = "logbooks";
/// More than the most questions of the greatest size, and less than a message on the host link.
const MAX_BYTES: u64 = 6 << 20;

pub struct LogbookFile(PathBuf);

impl LogbookFile {
    /// `home` is the egress process's root folder.
    pub fn of(home: &Path, session: SessionId) -> Self {
        Self(home.join(FOLDER).join(format!("{session}.json")))
    }

    /// `None` for a session that has never asked.
    pub fn load(&self) -> Result<Option<Logbook>> {
        let Some(file) = files::ignore_not_found(open_in_jail(&self.0))? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        records::parse(&bytes).map(Some)
    }

    pub fn save(&self, logbook: &Logbook) -> Result<()> {
        records::save(&self.0, logbook)
    }

    pub fn remove(&self) -> Result<()> {
        Ok(files::ignore_not_found(std::fs::remove_file(&self.0)).map(drop)?)
    }
}
