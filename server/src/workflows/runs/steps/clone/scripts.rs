//! The clone's scripts, as processes.

use paddock_protocol::{guest::Process, policy::RepoAddress, run::saved::EMPTY_BASE_TEXT};

use crate::workflows::shell::script;

const PRELUDE: &str = include_str!("prelude.sh");
const CLONE: &str = concat!(include_str!("history.sh"), include_str!("main.sh"));

/// An entry of `.gitmodules`. Any contributor can write one.
#[derive(Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    pub path: String,
    pub address: String,
}

fn process(text: &str, arguments: &[&str]) -> Process {
    script(&format!("{PRELUDE}{text}"), arguments)
}

/// A history of over `limit_kib` is cloned without its old files.
pub fn clone(folder: &str, source: &str, base: &str, branch: &str, limit_kib: u32) -> Process {
    process(CLONE, &[folder, source, base, branch, EMPTY_BASE_TEXT, &limit_kib.to_string()])
}

pub fn list_submodules(folder: &str) -> Process {
    process(include_str!("list_submodules.sh"), &[folder])
}

pub fn submodule(folder: &str, listed: &Listed, address: &RepoAddress) -> Process {
    let is_translated = !listed.address.starts_with("https://")
        && RepoAddress::of_submodule(&listed.address, None)
            .is_some_and(|it| it.repo().path() == address.repo().path());
    let alias = if is_translated { listed.address.as_str() } else { "" };
    let arguments = [folder, &listed.name, &listed.path, &address.to_string(), alias];
    process(include_str!("submodule.sh"), &arguments)
}

pub fn probe(address: &RepoAddress) -> Process {
    process(include_str!("probe.sh"), &[&address.to_string()])
}

impl Listed {
    pub fn parse_all(output: &str) -> impl Iterator<Item = Self> {
        let mut fields = output.split_terminator('\0').map(str::to_owned);
        std::iter::from_fn(move || {
            Some(Self { name: fields.next()?, path: fields.next()?, address: fields.next()? })
        })
    }
}
