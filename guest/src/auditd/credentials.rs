//! Has reads of credential files audited, wherever in the workspace they appear.
//!
//! An audit rule can watch only a fixed path whose folder exists, and the rules are locked at boot,
//! before any repository is cloned. A rule for the whole workspace would log every read of a build.
//! So the agent finds these files by name, and asks the kernel to audit each opening of such a
//! file. The kernel logs that call with no rule's key, which the host reads as a `read`.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::Result;

use crate::sys::fanotify::{CreationWatcher, OpenAuditor};

const WORKSPACE: &str = "/workspace";
const NAMES: &[&str] = &[
    ".env",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
];
/// Endings of `.env.*` that by convention hold no real values.
const EXAMPLE_SUFFIXES: &[&str] = &[".dist", ".example", ".sample", ".template"];
/// These folders are large, and not the project's own, so the search at boot leaves them out.
const SKIPPED_FOLDERS: &[&str] = &[".git", ".venv", "node_modules", "target"];
const MAX_SEARCHED_FOLDERS: usize = 20_000;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub fn watch() -> Result<()> {
    let auditor = Arc::new(OpenAuditor::open()?);
    let creations = CreationWatcher::on_filesystem_of(WORKSPACE.as_ref())?;
    thread::spawn({
        let auditor = auditor.clone();
        move || run_forever(|| auditor.audit_next())
    });
    thread::spawn({
        let auditor = auditor.clone();
        move || search(&auditor)
    });
    thread::spawn(move || {
        run_forever(|| {
            let is_complete = creations.read(is_credential, |file| watch_file(&auditor, file))?;
            if !is_complete {
                search(&auditor);
            }
            Ok(())
        })
    });
    Ok(())
}

/// Never gives up, since whoever opens a watched file waits for an answer.
fn run_forever(step: impl Fn() -> std::io::Result<()>) {
    loop {
        if let Err(error) = step() {
            eprintln!("cannot watch credential files: {error}");
            thread::sleep(RETRY_PAUSE);
        }
    }
}

fn is_credential(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    NAMES.contains(&&*name)
        || name.starts_with(".env.")
            && !EXAMPLE_SUFFIXES.iter().any(|ending| name.ends_with(ending))
}

/// Watches only a regular file, since the kernel opens the file once more for each event.
fn watch_file(auditor: &OpenAuditor, file: &Path) {
    if file.is_file()
        && let Err(error) = auditor.watch(file)
    {
        eprintln!("cannot watch {}: {error}", file.display());
    }
}

/// Finds the files that are there already, those nearest the top first.
fn search(auditor: &OpenAuditor) {
    let mut folders = VecDeque::from([PathBuf::from(WORKSPACE)]);
    let mut folders_left = MAX_SEARCHED_FOLDERS;
    while let Some(folder) = folders.pop_front() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                if is_credential(&name) {
                    watch_file(auditor, &entry.path());
                }
            } else if folders_left > 0 && !SKIPPED_FOLDERS.iter().any(|skipped| name == *skipped) {
                folders_left -= 1;
                folders.push_back(entry.path());
            }
        }
    }
}
