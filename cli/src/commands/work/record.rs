//! Which folder goes with which session. The records are in the person's own folder of state, which
//! nothing from a session can write to.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_client::saved;
use paddock_protocol::{
    Name, SessionId,
    api::{InteractiveAgent, Session},
};
use paddock_sync::{
    laptop::{self, Start},
    path::Bytes,
};
use serde::{Deserialize, Serialize};

/// Where the folder is in the session.
pub const REPO: &str = paddock_text::devcontainer::WORKSPACE;
/// Marks a session that `work` has made.
pub const LABEL: &str = "work";
const FILE: &str = "session.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    /// Holds this record, and all else that is kept for the pair.
    #[serde(skip)]
    pub home: PathBuf,
    folder: Bytes,
    pub session: SessionId,
    pub name: String,
    team: String,
    /// What commands call the session, which for some people needs the team.
    pub reference: String,
    pub agent: Option<(Name, InteractiveAgent)>,
    /// A hash of the options that the session was made with.
    pub options: String,
    /// The steps of the set-up that have yet to succeed.
    pub steps_left: Vec<Step>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Settings,
    Install,
    Lifecycle,
    Setup,
}

impl Record {
    /// The record is not found until it has been saved.
    pub fn new(folder: &Path, session: &Session, reference: String, start: Start) -> Result<Self> {
        let home = all_homes()?.join(uuid::Uuid::now_v7().to_string());
        saved::make_private_folder(&home)?;
        laptop::create(&home, start)?;
        Ok(Self {
            home,
            folder: Bytes(folder.as_os_str().as_bytes().to_vec()),
            session: session.id,
            name: session.name.clone(),
            team: session.team.clone(),
            reference,
            agent: None,
            options: String::new(),
            steps_left: Vec::new(),
        })
    }

    /// The newest comes first.
    pub fn all() -> Result<Vec<Self>> {
        let homes = fs::read_dir(all_homes()?).into_iter().flatten().flatten();
        let mut homes = Vec::from_iter(homes.map(|entry| entry.path()));
        homes.retain(|home| home.join(FILE).exists());
        homes.sort();
        let read = |home: PathBuf| {
            let path = home.join(FILE);
            let record = serde_json::from_slice(&fs::read(&path)?);
            Ok(Self { home, ..record.with_context(|| format!("cannot read {}", path.display()))? })
        };
        homes.into_iter().rev().map(read).collect()
    }

    pub fn save(&self) -> Result<()> {
        saved::write_private(&self.home.join(FILE), &serde_json::to_string(self)?)
    }

    pub fn folder(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.folder.0))
    }

    pub fn is_called(&self, reference: &str) -> bool {
        let names =
            [self.name.clone(), format!("{}.{}", self.name, self.team), self.session.to_string()];
        names.iter().any(|name| name.eq_ignore_ascii_case(reference.trim()))
    }
}

fn all_homes() -> Result<PathBuf> {
    Ok(saved::xdg_folder("XDG_STATE_HOME", ".local/state")?.join("work"))
}

pub fn present_folder() -> Result<PathBuf> {
    Path::new(".").canonicalize().context("cannot open the present folder")
}

/// Refuses a folder whose sync would carry the person's keys, or git's own files.
pub fn check_folder(folder: &Path) -> Result<()> {
    for private in [saved::home()?, saved::folder()?, all_homes()?] {
        let real = private.ancestors().find_map(|above| {
            Some(above.canonicalize().ok()?.join(private.strip_prefix(above).ok()?))
        });
        ensure!(
            !real.is_some_and(|real| real.starts_with(folder)),
            "all of {} would be sent, and {} with it. Run this in a project's folder",
            folder.display(),
            private.display()
        );
    }
    let is_git_directory = |it: &&Path| it.join("HEAD").is_file() && it.join("objects").is_dir();
    match folder.ancestors().find(is_git_directory) {
        Some(found) => bail!("{} belongs to git. Run this in a checkout", found.display()),
        None => Ok(()),
    }
}
