//! The records of each session, in a folder of its own.
//!
//! A run's forks spend from the ledger in the folder of the run's own session. That folder
//! therefore stays for as long as any fork is on this host.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::Result;
use paddock_protocol::{
    SessionId,
    host_link::{Desired, Goal, Revision},
};

use super::facts::Facts;
use crate::{
    lock,
    platform::{files, records},
};

const INTENT_LOST: &str = "its host has lost the record of what is asked of it";

pub struct RecordStore {
    folder: PathBuf,
    /// For each fork of a run, that run's session.
    forks: Mutex<HashMap<SessionId, SessionId>>,
}

impl RecordStore {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, forks: Mutex::default() }
    }

    /// The intents to carry on from. A session that has a folder in `disks` and no readable intent
    /// gets a faulty intent, which holds the session until a server has sent the real intent.
    pub async fn recover(&self, disks: &Path) -> Result<Vec<Desired>> {
        fs::create_dir_all(&self.folder)?;
        let recorded = sessions_in(&self.folder)?;
        let mut intents = HashMap::new();
        for &session in &recorded {
            match records::load::<Desired>(&self.intent(session)) {
                Ok(Some(intent)) if intent.session == session => {
                    self.note_fork(&intent);
                    intents.insert(session, intent);
                }
                Ok(_) => {}
                Err(error) => tracing::error!("{error:#}"),
            }
        }
        for session in sessions_in(disks)? {
            intents.entry(session).or_insert_with(|| {
                Desired::faulty(session, Revision::default(), Goal::Running, INTENT_LOST.to_owned())
            });
        }
        for session in recorded.into_iter().filter(|session| !intents.contains_key(session)) {
            self.remove_if_unused(session).await?;
        }
        Ok(intents.into_values().collect())
    }

    /// Secrets' values are left out.
    pub fn save_intent(&self, desired: &Desired) -> Result<()> {
        let without_values = Desired { secret_values: Default::default(), ..desired.clone() };
        fs::create_dir_all(self.folder_of(desired.session))?;
        records::save(&self.intent(desired.session), &without_values)
    }

    pub fn load_facts(&self, session: SessionId) -> Result<Option<Facts>> {
        records::load(&self.facts(session))
    }

    pub fn save_facts(&self, session: SessionId, facts: &Facts) -> Result<()> {
        fs::create_dir_all(self.folder_of(session))?;
        records::save(&self.facts(session), facts)
    }

    /// No snapshot includes the ledger, so no restore brings money back.
    pub fn ledger(&self, desired: &Desired) -> PathBuf {
        self.folder_of(desired.spec.fork_of.unwrap_or(desired.session)).join("ledger")
    }

    pub async fn remove(&self, session: SessionId) -> Result<()> {
        for record in [self.facts(session), self.intent(session)] {
            files::ignore_not_found(fs::remove_file(record))?;
        }
        let origin = lock(&self.forks).remove(&session);
        for session in origin.into_iter().chain([session]) {
            self.remove_if_unused(session).await?;
        }
        Ok(())
    }

    async fn remove_if_unused(&self, session: SessionId) -> Result<()> {
        let has_forks = lock(&self.forks).values().any(|origin| *origin == session);
        if has_forks || self.intent(session).exists() {
            return Ok(());
        }
        files::remove_folder(&self.folder_of(session)).await
    }

    /// Keeps the ledger of the fork's run from being removed. Touches no file.
    pub fn note_fork(&self, desired: &Desired) {
        lock(&self.forks).extend(desired.spec.fork_of.map(|origin| (desired.session, origin)));
    }

    fn folder_of(&self, session: SessionId) -> PathBuf {
        self.folder.join(session.to_string())
    }

    fn intent(&self, session: SessionId) -> PathBuf {
        self.folder_of(session).join("intent.json")
    }

    fn facts(&self, session: SessionId) -> PathBuf {
        self.folder_of(session).join("facts.json")
    }
}

fn sessions_in(folder: &Path) -> Result<Vec<SessionId>> {
    let parse = |path: &PathBuf| path.file_name()?.to_str()?.parse().ok();
    Ok(files::list(folder)?.iter().filter_map(parse).collect())
}
