//! npm, pnpm and Yarn.

use anyhow::{Context, Result};
use paddock_protocol::{policy::Rule, text::shell_word};
use serde_json::Value;

use super::{Toolchain, unless_present};
use crate::commands::init::checkout::Folder;

/// An install runs these scripts of the project's own packages, and they need the source.
const LIFECYCLE_SCRIPTS: [&str; 5] =
    ["preinstall", "install", "postinstall", "prepublish", "prepare"];
const MAX_MANIFESTS: usize = 1000;

struct Manager {
    name: &'static str,
    /// The package that brings the program, if Node does not.
    package: Option<String>,
    install: &'static str,
    without_scripts: &'static str,
    /// Runs the scripts that were left out. The downloads are in the manager's cache by then.
    finish: &'static str,
}

pub fn detect(folder: Folder) -> Result<Option<Toolchain>> {
    if !folder.has("package.json") {
        return Ok(None);
    }
    let manifest: Value = serde_json::from_str(&folder.read("package.json")?)
        .with_context(|| format!("cannot read {}", folder.path("package.json")))?;
    let (evidence, manager) = choose_manager(folder, &manifest)?;
    let mut install = Vec::from_iter(manager.package.map(|package| {
        unless_present(manager.name, &format!("sudo npm install --global {package}"))
    }));
    let mut setup = Vec::new();
    let scripts = lifecycle_scripts(&manifest);
    if scripts.contains(&"install") || folder.has("binding.gyp") || members_have_scripts(folder) {
        install.push(format!("{} {}", manager.install, manager.without_scripts));
        setup.push(manager.finish.to_owned());
    } else {
        // The dependencies' own scripts then run in the install, whose result is cached.
        let keys = Vec::from_iter(scripts.iter().map(|script| format!("scripts.{script}")));
        install.extend((!keys.is_empty()).then(|| format!("npm pkg delete {}", keys.join(" "))));
        install.push(manager.install.to_owned());
        setup.extend(scripts.iter().map(|script| format!("{} run {script}", manager.name)));
    }
    let test = manifest["scripts"]["test"].as_str();
    let test = test.filter(|it| !it.trim().is_empty() && !it.contains("no test specified"));
    // Without this variable, Create React App waits for changes for ever.
    let check = test.map(|script| match script.contains("react-scripts") {
        true => format!("CI=true {} test", manager.name),
        false => format!("{} test", manager.name),
    });
    Ok(Some(Toolchain {
        name: manager.name,
        evidence: evidence.to_owned(),
        presets: vec!["npm"],
        install,
        setup,
        check,
        notes: private_registries(folder)?,
    }))
}

/// `packageManager` decides, since a project that has moved often keeps its old lock file.
fn choose_manager(folder: Folder, manifest: &Value) -> Result<(&'static str, Manager)> {
    let declared = manifest["packageManager"].as_str().and_then(|it| it.trim().split_once('@'));
    let version = declared.and_then(|(_, version)| version.split('+').next());
    let version = version.filter(|it| it.chars().all(|c| c.is_ascii_digit() || c == '.'));
    let uses = |name: &str, lock_file: &str| {
        declared.map_or_else(|| folder.has(lock_file), |(declared, _)| declared == name)
    };
    let evidence = |lock_files| folder.first_of(lock_files).unwrap_or("package.json");
    Ok(if uses("pnpm", "pnpm-lock.yaml") {
        (evidence(&["pnpm-lock.yaml"]), pnpm(&folder.read("pnpm-lock.yaml")?, version))
    } else if uses("yarn", "yarn.lock") {
        (evidence(&["yarn.lock"]), yarn(&folder.read("yarn.lock")?, version))
    } else {
        let evidence = evidence(&["npm-shrinkwrap.json", "package-lock.json"]);
        (evidence, npm(evidence != "package.json"))
    })
}

fn npm(is_locked: bool) -> Manager {
    let (install, finish) = match is_locked {
        true => ("npm ci", "npm ci --prefer-offline"),
        // A lock file that the project does not keep would end up in the agent's work.
        false => ("npm install --no-package-lock", "npm rebuild\nnpm install --no-package-lock"),
    };
    Manager { name: "npm", package: None, install, without_scripts: "--ignore-scripts", finish }
}

/// Each format of the lock file is read by only some major versions.
fn pnpm(lock_file: &str, version: Option<&str>) -> Manager {
    let format = lock_file.lines().find_map(|line| line.strip_prefix("lockfileVersion:"));
    let major = match format.and_then(|it| it.chars().find(char::is_ascii_digit)) {
        Some('5') => "7",
        Some('6') => "8",
        _ => "10",
    };
    Manager {
        name: "pnpm",
        package: Some(format!("pnpm@{}", version.unwrap_or(major))),
        install: if lock_file.is_empty() {
            "pnpm install"
        } else {
            "pnpm install --frozen-lockfile"
        },
        without_scripts: "--ignore-scripts",
        finish: "pnpm rebuild --recursive --pending\npnpm install",
    }
}

fn yarn(lock_file: &str, version: Option<&str>) -> Manager {
    let is_classic = version.map_or(!lock_file.contains("__metadata:"), |it| it.starts_with("1."));
    let (package, install, without_scripts) = match is_classic {
        true => ("yarn@1".to_owned(), "yarn install --frozen-lockfile", "--ignore-scripts"),
        false => (
            format!("@yarnpkg/cli-dist@{}", version.unwrap_or("4")),
            "yarn install --immutable",
            "--mode=skip-build",
        ),
    };
    Manager { name: "yarn", package: Some(package), install, without_scripts, finish: install }
}

fn lifecycle_scripts(manifest: &Value) -> Vec<&'static str> {
    LIFECYCLE_SCRIPTS.into_iter().filter(|name| manifest["scripts"][name].is_string()).collect()
}

/// Whether a member of a workspace has a lifecycle script. A manifest that cannot be read may be a
/// test's fixture.
fn members_have_scripts(folder: Folder) -> bool {
    let members = folder.files().filter(|file| file.ends_with("/package.json")).take(MAX_MANIFESTS);
    let read = |file| serde_json::from_str::<Value>(&folder.read(file).ok()?).ok();
    members.filter_map(read).any(|manifest| !lifecycle_scripts(&manifest).is_empty())
}

/// The repository chose these destinations, so a person must grant the secret.
fn private_registries(folder: Folder) -> Result<Vec<String>> {
    let advice = |line: &str| {
        let (address, value) = line.trim().strip_prefix("//")?.split_once(":_authToken")?;
        let registry: Rule = address.split('/').next()?.parse().ok()?;
        let variable = value.split_once("${")?.1.split(['}', '?']).next()?;
        Some(format!(
            "{} sends a token to {registry}. If the install needs that token, run `paddock secret set \
             registry --to {} --env {}`, and then `paddock init --secret registry`",
            folder.path(".npmrc"),
            shell_word(&registry.to_string()),
            shell_word(variable),
        ))
    };
    Ok(folder.read(".npmrc")?.lines().filter_map(advice).collect())
}
