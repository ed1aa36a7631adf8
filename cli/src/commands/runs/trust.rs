//! `trust`: a person's consent to what a `paddock.toml` grants. The record is in their own
//! configuration folder, which no repository can write to.

use std::{
    fs,
    io::{ErrorKind, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use paddock_client::{
    output::{self, Format},
    saved,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::project::{FILE, Grants, Project};
use crate::commands::input::confirm;

#[derive(Args)]
pub struct Trust {
    /// A checkout, or a folder in one
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Withdraw your trust
    #[arg(long)]
    revoke: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    folder: String,
    /// The digest covers the origin too, so that another repository in the same folder inherits
    /// nothing.
    digest: String,
}

impl Record {
    fn new(project: &Project, grants: &Grants) -> Self {
        Self {
            folder: project.folder.display().to_string(),
            digest: hex::encode(Sha256::digest(json!([project.origin, grants]).to_string())),
        }
    }

    fn path(project: &Project) -> Result<PathBuf> {
        let name = hex::encode(Sha256::digest(project.folder.as_os_str().as_encoded_bytes()));
        Ok(saved::folder()?.join("trusted").join(name).with_extension("toml"))
    }

    fn save(&self, path: &Path) -> Result<()> {
        saved::write_private(path, &toml::to_string(self)?)
    }
}

impl Trust {
    pub fn run(self, format: Format) -> Result<()> {
        let project = Project::find(&self.folder)?.with_context(|| {
            format!("there is no {FILE} in {}, or at its checkout's top", self.folder.display())
        })?;
        let record = Record::path(&project)?;
        let file = project.path().display().to_string();
        if self.revoke {
            match fs::remove_file(record) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ => output::note(&format!("{file} is not trusted any more.")),
            }
            return format.show(&json!({"file": file, "trusted": false}), |_| {});
        }
        let grants = project.grants()?;
        Record::new(&project, &grants).save(&record)?;
        format.show(&json!({"file": file, "trusted": true, "grants": grants}), |_| {
            lines(&grants).for_each(|line| output::line(&line))
        })?;
        output::note(&if grants.0.is_empty() {
            format!("{file} grants nothing, so it needs no trust.")
        } else {
            format!("{file} is trusted, until one of these keys changes.")
        });
        Ok(())
    }
}

/// Passes if the file grants nothing, or this person has trusted what it now grants. On a terminal, asks.
pub fn require(project: &Project) -> Result<()> {
    let grants = project.grants()?;
    if grants.0.is_empty() {
        return Ok(());
    }
    let path = Record::path(project)?;
    let record = Record::new(project, &grants);
    // A record that cannot be read counts as none.
    let why = match saved::read_toml::<Record>(&path) {
        Ok(Some(earlier)) if earlier == record => return Ok(()),
        Ok(Some(_)) => "has changed since you trusted it",
        Ok(None) | Err(_) => "is not trusted yet",
    };
    output::note(&format!("{} {why}. It grants, spends or sends:", project.path().display()));
    lines(&grants).for_each(|line| output::note(&format!("  {line}")));
    if !(std::io::stdin().is_terminal() && std::io::stderr().is_terminal()) {
        bail!("nothing was started. To accept these keys of {FILE}, run `paddock trust`");
    }
    ensure!(confirm("Trust these keys?")?, "nothing was started");
    record.save(&path)
}

/// Values are shown as JSON, in which no text can start a line of its own.
fn lines(grants: &Grants) -> impl Iterator<Item = String> {
    grants.0.iter().map(|(key, value)| format!("{key} = {value}"))
}
