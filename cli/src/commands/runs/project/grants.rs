//! Which keys of a `paddock.toml` a person must trust.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Result, anyhow};
use paddock_flags::values::parse_duration;
use paddock_protocol::{
    Mebibytes, Name,
    api::RunLimits,
    template::{BASE, DEV},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{FILE, Keys, Project, Source};
use crate::commands::runs::options::Uncommitted;

// What a run gets by default. A file may ask for this much without being trusted.
const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MEMORY: Mebibytes = Mebibytes::gib(2);
const DEFAULT_DISK: Mebibytes = Mebibytes::gib(10);
const DEFAULT_TIMEOUT: Duration = Duration::from_hours(8);
const DEFAULT_STALL: Duration = Duration::from_mins(30);
const DEFAULT_CHECK_TIMEOUT: Duration = Duration::from_hours(1);

/// The keys that a person must trust, with their values.
#[derive(Default, Serialize)]
pub struct Grants(pub BTreeMap<String, Value>);

impl Grants {
    /// A key that is absent or empty grants nothing.
    fn add(&mut self, key: &str, value: impl Serialize) {
        let value = json!(value);
        if !value.is_null() && value != json!([]) {
            self.0.insert(key.to_owned(), value);
        }
    }
}

impl Project {
    /// For a run on another repository: only the keys without which the run could do more.
    pub fn into_restrictions(self) -> Self {
        let Keys { deny, budget, timeout, .. } = self.keys;
        let timeout = timeout.filter(|text| !exceeds(text, DEFAULT_TIMEOUT));
        Self { keys: Keys { deny, budget, timeout, ..Keys::default() }, ..Self::default() }
    }

    /// Every key is named here, so that a new one does not compile until it has been classified.
    pub fn grants(&self) -> Result<Grants> {
        let Keys {
            // These keys act only inside the guest, where the repository's own code runs anyway.
            base: _,
            skip_submodules: _,
            install: _,
            install_files: _,
            setup: _,
            check: _,
            env: _,
            save_every: _,
            protect: _,
            unprotect: _,
            artifacts: _,
            // These keys name files of the checkout, which are built in a guest with the run's own grants.
            dockerfile: _,
            devcontainer: _,
            context: _,
            target: _,
            build_args: _,
            // The rest are classified below.
            repo,
            agent,
            model,
            budget,
            until,
            timeout,
            stall,
            check_timeout,
            team,
            template,
            from,
            cpus,
            memory,
            disk,
            policy,
            allow,
            deny,
            passthrough,
            push,
            presets,
            secrets,
            check_secrets,
            submodules,
            ask,
            setup_allow,
            setup_presets,
            setup_secrets,
            uncommitted,
            issue,
            branch,
            pr,
            attempts,
        } = &self.keys;
        let mut grants = Grants::default();

        // These keys grant access.
        grants.add("team", team);
        grants.add("secrets", secrets);
        grants.add("check_secrets", check_secrets);
        grants.add("submodules", submodules);
        grants.add("presets", presets);
        grants.add("allow", allow);
        grants.add("passthrough", passthrough);
        grants.add("ask", ask);
        grants.add("setup_allow", setup_allow);
        grants.add("setup_presets", setup_presets);
        grants.add("setup_secrets", setup_secrets);
        grants.add("push", push);
        grants.add("pr", pr.then_some(true));
        grants.add("branch", branch);
        grants.add("issue", issue);
        grants.add("policy", policy);
        for (key, value) in self.policy.iter().flat_map(|(_, content)| content) {
            grants.add(&format!("policy.{key}"), value);
        }

        // These keys spend.
        grants.add("agent", agent);
        grants.add("model", model);
        RunLimits::check_budget(*budget).map_err(|why| anyhow!("`budget` in {FILE}: {why}"))?;
        grants.add("budget", budget);
        grants.add("attempts", attempts.filter(|count| *count > 1));
        grants.add("until", until);
        for (key, text, default) in [
            ("timeout", timeout, DEFAULT_TIMEOUT),
            ("stall", stall, DEFAULT_STALL),
            ("check_timeout", check_timeout, DEFAULT_CHECK_TIMEOUT),
        ] {
            grants.add(key, text.as_ref().filter(|text| exceeds(text, default)));
        }
        grants.add("cpus", cpus.filter(|cpus| *cpus > DEFAULT_CPUS));
        for (key, size, default) in
            [("memory", memory, DEFAULT_MEMORY), ("disk", disk, DEFAULT_DISK)]
        {
            grants.add(key, size.filter(|size| *size > default).map(|size| size.to_string()));
        }
        // An environment that cannot be opened starts nothing, so it spends nothing.
        let environment = self.keys.environment().open_in(&self.folder).ok().flatten();
        let required = environment.map(|it| it.size()).unwrap_or_default();
        grants.add("hostRequirements.cpus", required.cpus.filter(|_| cpus.is_none()));
        for (key, size, own) in [
            ("hostRequirements.memory", required.memory_mib, memory),
            ("hostRequirements.storage", required.disk_mib, disk),
        ] {
            grants.add(key, size.filter(|_| own.is_none()).map(|size| size.to_string()));
        }

        // These keys send the guest something other than the checkout itself.
        let is_checkout = matches!(self.source()?, Some(Source::Folder(it)) if it == self.folder);
        let is_built_in = |name: &Name| [BASE, DEV].contains(&name.as_str());
        grants.add("repo", repo.as_ref().filter(|_| !is_checkout));
        grants.add("template", template.as_ref().filter(|name| !is_built_in(name)));
        grants.add("from", from);
        grants.add("uncommitted", uncommitted.filter(|choice| *choice == Uncommitted::Send));
        grants.add("linked_to", self.link.as_deref().map(Path::to_string_lossy));

        // A denial needs no trust, but removing one widens what was trusted.
        if !grants.0.is_empty() {
            grants.add("deny", deny);
        }
        Ok(grants)
    }
}

fn exceeds(duration: &str, limit: Duration) -> bool {
    parse_duration(duration).is_ok_and(|duration| duration > limit)
}
