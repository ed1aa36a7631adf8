//! What a test chooses to happen inside a run's guests.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use paddock_protocol::{SnapshotId, guest::Exit};

/// By default every step succeeds at once, and the agent edits one file that is not a test.
#[derive(Clone)]
pub struct Script {
    pub clone_status: u8,
    pub setup_status: u8,
    /// For the set-up that runs again before a check, after a dependency has changed.
    pub second_setup_status: u8,
    /// With `None`, the agent works until its host or the test ends it.
    pub agent_status: Option<u8>,
    pub agent_output: &'static str,
    /// Paths in the repository.
    pub edited: &'static [&'static str],
    pub deleted: &'static [&'static str],
    /// What the save has to say beside its bundle, such as `stashed`.
    pub save_notes: &'static [&'static str],
    /// Why the run's own VM cannot save the work.
    pub save_error: Option<&'static str>,
    /// Why a helper VM cannot save it either.
    pub rescue_error: Option<&'static str>,
    pub check: Exit,
    pub check_with_base_tests: Exit,
    pub check_on_base: Exit,
}

impl Default for Script {
    fn default() -> Self {
        Self {
            clone_status: 0,
            setup_status: 0,
            second_setup_status: 0,
            agent_status: Some(0),
            agent_output: "",
            edited: &["app.sh"],
            deleted: &[],
            save_notes: &[],
            save_error: None,
            rescue_error: None,
            check: Exit::Code(0),
            check_with_base_tests: Exit::Code(0),
            check_on_base: Exit::Code(0),
        }
    }
}

impl Script {
    pub fn endless() -> Self {
        Self { agent_status: None, ..Self::default() }
    }
}

/// The scripts of one test, which all its hosts share. A session that starts from a snapshot follows
/// the script of the session that the snapshot was taken of.
#[derive(Clone, Default)]
pub struct Scripts {
    by_name: Arc<Mutex<HashMap<String, Script>>>,
    names_by_snapshot: Arc<Mutex<HashMap<SnapshotId, String>>>,
}

impl Scripts {
    pub fn set(&self, name: &str, script: Script) {
        self.by_name.lock().unwrap().insert(name.to_owned(), script);
    }

    pub(super) fn get(&self, name: &str) -> Script {
        self.by_name.lock().unwrap().get(name).cloned().unwrap_or_default()
    }

    pub(super) fn note_snapshot(&self, snapshot: SnapshotId, name: &str) {
        self.names_by_snapshot.lock().unwrap().insert(snapshot, name.to_owned());
    }

    pub(super) fn name_in(&self, snapshot: SnapshotId) -> Option<String> {
        self.names_by_snapshot.lock().unwrap().get(&snapshot).cloned()
    }
}
