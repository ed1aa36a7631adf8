//! The user, folder and variables that a template gives to its commands. They are kept on the template's
//! disk, since only the VM that built an image has seen the image's configuration.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use paddock_protocol::guest::Process;
use rustix::process::Gid;
use serde::{Deserialize, Serialize};

use crate::{account::Account, atomic_file};

pub const FILE: &str = "/etc/paddock/image.json";
pub const DEFAULT_USER: &str = "agent";
/// These variables describe a container's user and name, and a session has its own.
const OWN_VARIABLES: &[&str] = &["HOME", "HOSTNAME", "USER"];

/// The keys are those of an OCI image's configuration.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    pub user: String,
    pub working_dir: String,
    pub env: Vec<String>,
    pub labels: BTreeMap<String, String>,
}

impl ImageConfig {
    /// A damaged file must not lock the user out, so such a file counts as empty.
    pub fn load() -> Self {
        serde_json::from_slice(&fs::read(FILE).unwrap_or_default()).unwrap_or_default()
    }

    pub fn save(&self) -> Result<()> {
        atomic_file::replace(FILE, serde_json::to_vec_pretty(self)?, 0o644)
    }

    pub fn user(&self) -> &str {
        if self.user.is_empty() { DEFAULT_USER } else { &self.user }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Fills in whatever `spec` leaves open, and returns the account that the process runs as.
    pub fn apply(&self, spec: &mut Process) -> Result<Account> {
        for (name, value) in self.env.iter().rev().filter_map(|entry| entry.split_once('=')) {
            if !OWN_VARIABLES.contains(&name) {
                spec.env.entry(name.to_owned()).or_insert_with(|| value.to_owned());
            }
        }
        let folder = Path::new(&self.working_dir);
        if folder.is_dir() && !spec.cwd.as_ref().is_some_and(|cwd| cwd.starts_with('~')) {
            let cwd = spec.cwd.as_ref().map_or_else(|| folder.to_owned(), |cwd| folder.join(cwd));
            spec.cwd = Some(cwd.display().to_string());
        }
        find_account(spec.user.as_deref().unwrap_or(self.user()))
    }
}

/// Takes `USER[:GROUP]`, each as a name or a number.
pub fn find_account(user_and_group: &str) -> Result<Account> {
    let (user, group) = user_and_group.split_once(':').unwrap_or((user_and_group, ""));
    let by_number = user.parse().ok().and_then(|uid| Account::with_uid("/".as_ref(), uid));
    let mut account = Account::find(by_number.as_ref().map_or(user, |account| &account.name))?;
    if !group.is_empty() {
        account.gid = Gid::from_raw(find_group(group)?);
        account.groups.push(account.gid);
    }
    Ok(account)
}

pub fn find_group(group: &str) -> Result<u32> {
    let groups = fs::read_to_string("/etc/group").unwrap_or_default();
    let fields = groups.lines().find_map(|line| line.strip_prefix(group)?.strip_prefix(':'));
    let number = fields.and_then(|fields| fields.split(':').nth(1)).unwrap_or(group);
    let gid = number.parse().ok().filter(|gid| *gid != u32::MAX);
    gid.with_context(|| format!("there is no group {group} in the session"))
}
