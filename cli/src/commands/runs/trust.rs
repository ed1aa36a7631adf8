//! `trust`: a person's consent to what a `paddock.toml` grants. The record is in their own
//! configuration folder, which no repository can write to.

use std::{
    fs,
    io::{ErrorKind, IsTerminal},
    path::PathBuf,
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
use crate::commands::input::{can_ask, confirm};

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
}

impl Trust {
    pub fn run(self, format: Format) -> Result<()> {
        let project = Project::find(&self.folder)?.with_context(|| {
            format!("there is no {FILE} in {}, or at its checkout's top", self.folder.display())
        })?;
        let file = project.path().display().to_string();
        if self.revoke {
            match fs::remove_file(Record::path(&project)?) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ => output::note(&format!("{file} is not trusted any more.")),
            }
            return format.show(&json!({"file": file, "trusted": false}), |_| {});
        }
        let grants = project.grants()?;
        record(&project)?;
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

/// Whether the file grants nothing, or this person has trusted what it now grants.
pub fn is_trusted(project: &Project) -> Result<bool> {
    Ok(doubt(project, &project.grants()?)?.is_none())
}

pub fn record(project: &Project) -> Result<()> {
    let record = Record::new(project, &project.grants()?);
    saved::write_private(&Record::path(project)?, &toml::to_string(&record)?)
}

/// Passes if the file is trusted. On a terminal, asks.
pub fn require(project: &Project) -> Result<()> {
    let grants = project.grants()?;
    let Some(why) = doubt(project, &grants)? else { return Ok(()) };
    output::note(&format!("{} {why}. It grants, spends or sends:", project.path().display()));
    lines(&grants).for_each(|line| output::note(&format!("  {line}")));
    if !(can_ask() && std::io::stderr().is_terminal()) {
        bail!("nothing was started. To accept these keys of {FILE}, run `paddock trust`");
    }
    ensure!(confirm("Trust these keys?")?, "nothing was started");
    record(project)
}

fn doubt(project: &Project, grants: &Grants) -> Result<Option<&'static str>> {
    if grants.0.is_empty() {
        return Ok(None);
    }
    // A record that cannot be read counts as none.
    Ok(match saved::read_toml::<Record>(&Record::path(project)?) {
        Ok(Some(earlier)) if earlier == Record::new(project, grants) => None,
        Ok(Some(_)) => Some("has changed since you trusted it"),
        Ok(None) | Err(_) => Some("is not trusted yet"),
    })
}

/// Values are shown as JSON, in which no text can start a line of its own.
fn lines(grants: &Grants) -> impl Iterator<Item = String> {
    grants.0.iter().map(|(key, value)| format!("{key} = {value}"))
}
