//! uv, Poetry and pip.

use anyhow::{Context, Result};
use paddock_protocol::text::shell_word;
use serde_json::Value;

use super::{Toolchain, unless_present};
use crate::commands::init::checkout::Folder;

/// What projects call the extra, the group or the file that has their tests' dependencies.
const TEST_NAMES: [&str; 4] = ["test", "tests", "testing", "dev"];
const PIP: &str = ".venv/bin/pip install";

pub fn detect(folder: Folder) -> Result<Option<Toolchain>> {
    let manifest: Value = toml::from_str(&folder.read("pyproject.toml")?)
        .with_context(|| format!("cannot read {}", folder.path("pyproject.toml")))?;
    let toolchain = if folder.has("uv.lock") {
        Some(uv(folder, &manifest)?)
    } else if folder.has("poetry.lock") || manifest["tool"]["poetry"].is_object() {
        Some(poetry(folder, &manifest)?)
    } else {
        pip(folder, &manifest)?
    };
    Ok(toolchain.map(|toolchain| Toolchain { presets: vec!["pip"], ..toolchain }))
}

fn uv(folder: Folder, manifest: &Value) -> Result<Toolchain> {
    let selection = match (test_group(manifest), test_extra(manifest)) {
        (Some(("dev", _)), _) | (None, None) => String::new(),
        (Some((group, _)), _) => format!(" --group {group}"),
        (None, Some((extra, _))) => format!(" --extra {extra}"),
    };
    let runner = Runner::choose(folder, &folder.read("uv.lock")?);
    let addition = if runner == Runner::AddedPytest { " --with pytest" } else { "" };
    Ok(Toolchain {
        name: "uv",
        evidence: "uv.lock".to_owned(),
        install: vec![tool("uv"), format!("uv sync --frozen --no-install-workspace{selection}")],
        setup: vec![format!("uv sync --frozen{selection}")],
        check: runner.command(&format!("uv run --frozen{selection}{addition} ")),
        ..Toolchain::default()
    })
}

fn poetry(folder: Folder, manifest: &Value) -> Result<Toolchain> {
    let evidence = folder.first_of(&["poetry.lock"]).unwrap_or("pyproject.toml");
    let groups = &manifest["tool"]["poetry"]["group"];
    let optional = TEST_NAMES.into_iter().find(|name| groups[name]["optional"] == true);
    let selection = optional
        .map(|group| format!(" --with {group}"))
        .or(test_extra(manifest).map(|(extra, _)| format!(" --extras {extra}")))
        .unwrap_or_default();
    let runner = Runner::choose(folder, &folder.read(evidence)?);
    let mut install =
        vec![tool("poetry"), format!("poetry install --no-root --no-directory{selection}")];
    if runner == Runner::AddedPytest {
        install.push("poetry run pip install pytest".to_owned());
    }
    Ok(Toolchain {
        name: "Poetry",
        evidence: evidence.to_owned(),
        install,
        setup: vec![format!("poetry install{selection}")],
        check: runner.command("poetry run "),
        ..Toolchain::default()
    })
}

fn pip(folder: Folder, manifest: &Value) -> Result<Option<Toolchain>> {
    let package = match manifest["project"].is_object() || manifest["build-system"].is_object() {
        true => Some("pyproject.toml"),
        false => folder.first_of(&["setup.py"]),
    };
    let requirements = requirements_files(folder);
    let Some(evidence) = requirements.first().map(String::as_str).or(package) else {
        return Ok(None);
    };
    let mut install = vec!["python3 -m venv .venv".to_owned()];
    let mut setup = Vec::new();
    let mut dependencies = String::new();
    for file in &requirements {
        let content = folder.read(file)?;
        let step = if names_local_package(&content) { &mut setup } else { &mut install };
        step.push(format!("{PIP} -r {file}"));
        dependencies += &content;
    }
    if let Some((group, content)) = test_group(manifest) {
        // Groups are newer than the pip of many images.
        install.push(format!("{PIP} 'pip>=25.1'\n{PIP} --group {group}"));
        dependencies += &content.to_string();
    }
    if package.is_some() {
        let extra = test_extra(manifest);
        let target = extra.map_or(".".to_owned(), |(extra, _)| format!(".[{extra}]"));
        setup.push(format!("{PIP} -e {}", shell_word(&target)));
        dependencies.extend(extra.map(|(_, content)| content.to_string()));
    }
    let runner = Runner::choose(folder, &dependencies);
    if runner == Runner::AddedPytest {
        install.push(format!("{PIP} pytest"));
    }
    Ok(Some(Toolchain {
        name: "pip",
        evidence: evidence.to_owned(),
        install,
        setup,
        check: runner.command(".venv/bin/"),
        ..Toolchain::default()
    }))
}

/// The main file, and the first that is for tests.
fn requirements_files(folder: Folder) -> Vec<String> {
    let for_tests = TEST_NAMES.into_iter().flat_map(|name| {
        [
            format!("requirements-{name}.txt"),
            format!("requirements_{name}.txt"),
            format!("{name}-requirements.txt"),
            format!("{name}_requirements.txt"),
            format!("requirements/{name}.txt"),
            format!("{name}/requirements.txt"),
        ]
    });
    let main = folder.first_of(&["requirements.txt", "requirements/base.txt"]).map(String::from);
    main.into_iter().chain(for_tests.filter(|file| folder.has(file)).take(1)).collect()
}

/// A line such as `-e .` needs the source.
fn names_local_package(requirements: &str) -> bool {
    requirements.lines().any(|line| {
        let line = line.trim();
        let target = line.strip_prefix("--editable").or(line.strip_prefix("-e")).unwrap_or(line);
        let target = target.trim_start_matches([' ', '=', '"', '\'']);
        target.starts_with('.') || target.starts_with("file:")
    })
}

fn test_group(manifest: &Value) -> Option<(&'static str, &Value)> {
    for_tests(&manifest["dependency-groups"])
}

fn test_extra(manifest: &Value) -> Option<(&'static str, &Value)> {
    for_tests(&manifest["project"]["optional-dependencies"])
}

fn for_tests(table: &Value) -> Option<(&'static str, &Value)> {
    TEST_NAMES.into_iter().find_map(|name| Some((name, table.get(name)?)))
}

/// Debian's own copies of the tool's dependencies cannot be upgraded, so the tool gets new ones.
fn tool(name: &str) -> String {
    unless_present(
        name,
        &format!("sudo pip install --break-system-packages --ignore-installed {name}"),
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Runner {
    Pytest,
    /// The project does not depend on pytest, which also finds and runs unittest's tests.
    AddedPytest,
    Django,
    NoTests,
}

impl Runner {
    fn choose(folder: Folder, dependencies: &str) -> Self {
        let is_test = |file: &str| {
            let name = file.rsplit('/').next().unwrap_or(file);
            name.ends_with("_test.py") || (name.starts_with("test") && name.ends_with(".py"))
        };
        if !folder.files().any(is_test) {
            Self::NoTests
        } else if dependencies.to_ascii_lowercase().contains("pytest") {
            Self::Pytest
        } else if folder.has("manage.py") {
            Self::Django
        } else {
            Self::AddedPytest
        }
    }

    /// `python -m` puts the checkout on the path, which tests of an application count on.
    fn command(self, prefix: &str) -> Option<String> {
        match self {
            Self::Pytest | Self::AddedPytest => Some(format!("{prefix}python -m pytest")),
            Self::Django => Some(format!("{prefix}python manage.py test")),
            Self::NoTests => None,
        }
    }
}
