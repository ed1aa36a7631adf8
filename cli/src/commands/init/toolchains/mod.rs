//! From a checkout's manifests and lock files to the commands that install and test it.
//!
//! An `install` command gets only the manifests and lock files. Whatever needs the source is `setup`.

mod compiled;
mod javascript;
mod python;
#[cfg(test)]
mod tests;

use anyhow::Result;
use paddock_protocol::text::shell_word;

use super::checkout::{Checkout, Folder};

type Detector = fn(Folder) -> Result<Option<Toolchain>>;

const ECOSYSTEMS: [Detector; 5] =
    [javascript::detect, python::detect, compiled::cargo, compiled::go, compiled::maven];
/// A manifest in one of these folders is not that of the project's own code.
const SIDE_FOLDERS: [&str; 16] = [
    "bench",
    "benches",
    "benchmark",
    "benchmarks",
    "demo",
    "doc",
    "docs",
    "example",
    "examples",
    "fuzz",
    "node_modules",
    "test",
    "tests",
    "third_party",
    "vendor",
    "website",
];
const MAX_SUBFOLDERS: usize = 4;
const TEST_SCRIPTS: [&str; 5] =
    ["script/test", "scripts/test", "scripts/test.sh", "bin/test", "test.sh"];

/// How one package manager prepares and tests one folder.
#[derive(Default)]
pub struct Toolchain {
    pub name: &'static str,
    /// The file that shows which package manager the folder uses.
    pub evidence: String,
    pub presets: Vec<&'static str>,
    pub install: Vec<String>,
    pub setup: Vec<String>,
    pub check: Option<String>,
    /// What a person should know, and `init` cannot settle.
    pub notes: Vec<String>,
}

/// The toolchains at the top. A language that the top lacks is looked for one folder down, as in
/// `frontend/` beside `backend/`.
pub fn detect(checkout: &Checkout) -> Result<Vec<Toolchain>> {
    let is_own_code = |folder: &Folder| {
        let name = folder.name().unwrap_or_default().to_ascii_lowercase();
        !name.starts_with('.') && !SIDE_FOLDERS.contains(&name.as_str())
    };
    let mut found = Vec::new();
    for detect in ECOSYSTEMS {
        if let Some(toolchain) = detect(checkout.top())? {
            found.push(toolchain.in_folder(checkout.top())?);
            continue;
        }
        let mut below = Vec::new();
        for folder in checkout.subfolders().filter(is_own_code) {
            below.extend(detect(folder)?.map(|it| it.in_folder(folder)).transpose()?);
        }
        // More than a few are a collection of projects, of which a run needs one.
        if below.len() <= MAX_SUBFOLDERS {
            found.extend(below);
        }
    }
    Ok(found)
}

/// The project's own way to run its tests, for when no toolchain has one.
pub fn test_script(top: Folder) -> Result<Option<String>> {
    let makefile = top.first_of(&["GNUmakefile", "makefile", "Makefile"]).unwrap_or("Makefile");
    let rules = top.read(makefile)?;
    let has_rule = |target: &&str| {
        let rests = rules.lines().filter_map(|line| line.strip_prefix(target));
        rests.map(str::trim_start).any(|rest| rest.starts_with(':') && !rest.starts_with(":="))
    };
    let target = ["test", "check"].into_iter().find(has_rule);
    let script = top.first_of(&TEST_SCRIPTS).map(|script| format!("./{script}"));
    Ok(target.map(|target| format!("make {target}")).or(script))
}

/// The command installs a program, unless the project's own environment has it already.
fn unless_present(program: &str, command: &str) -> String {
    format!("command -v {program} || {command}")
}

impl Toolchain {
    /// Makes the commands work from the top of the checkout, and grants what the lock file needs.
    fn in_folder(mut self, folder: Folder) -> Result<Self> {
        if has_dependency_at_github(&folder.read(&self.evidence)?) {
            self.presets.push("github");
        }
        self.evidence = folder.path(&self.evidence);
        if let Some(name) = folder.name() {
            for command in self.install.iter_mut().chain(&mut self.setup).chain(&mut self.check) {
                *command = format!("(cd {}; {command})", shell_word(&format!("./{name}")));
            }
        }
        Ok(self)
    }
}

fn has_dependency_at_github(lock_file: &str) -> bool {
    let sources = [
        "git+https://github.com/",
        "git+ssh://git@github.com/",
        "codeload.github.com/",
        "git = \"https://github.com/",
    ];
    let is_source = |line: &str| {
        !line.contains("\"url\"")
            && !line.contains("\"repository\"")
            && sources.iter().any(|source| line.contains(source))
    };
    lock_file.lines().any(is_source)
}
