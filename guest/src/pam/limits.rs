//! Resource limits. Every way in gets the agent's own limit on open files, and then whatever the image
//! sets for `pam_limits`.

use std::{fs, path::PathBuf};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::read_settings;
use crate::{account::Account, atomic_file};

/// Linux's 1,024 is too few for compilers and file watchers.
const OPEN_FILES: u64 = 65_536;
const MAIN_FILE: &str = "/etc/security/limits.conf";
const FOLDER: &str = "/etc/security/limits.d";
const OWN_FILE: &str = "/etc/security/limits.d/00-paddock.conf";

/// Each item's name, its resource, and the size of its unit.
const ITEMS: &[(&str, Resource, u64)] = &[
    ("as", Resource::As, 1024),
    ("core", Resource::Core, 1024),
    ("cpu", Resource::Cpu, 60),
    ("data", Resource::Data, 1024),
    ("fsize", Resource::Fsize, 1024),
    ("locks", Resource::Locks, 1),
    ("memlock", Resource::Memlock, 1024),
    ("msgqueue", Resource::Msgqueue, 1),
    ("nofile", Resource::Nofile, 1),
    ("nproc", Resource::Nproc, 1),
    ("rss", Resource::Rss, 1024),
    ("rtprio", Resource::Rtprio, 1),
    ("sigpending", Resource::Sigpending, 1),
    ("stack", Resource::Stack, 1024),
];

/// Raises this process's limit on open files, which its children inherit.
pub fn raise_own() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(OPEN_FILES));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// This process's soft and hard limits on open files.
pub fn open_files() -> [u64; 2] {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    [current, maximum].map(|limit| limit.unwrap_or(OPEN_FILES))
}

/// Carries the limit on open files through sudo, `su` and cron, whose `pam_limits` would reset it.
pub fn configure() -> Result<()> {
    let [soft, hard] = open_files();
    let lines =
        ["*", "root"].map(|who| format!("{who} soft nofile {soft}\n{who} hard nofile {hard}\n"));
    atomic_file::replace(OWN_FILE, lines.concat(), 0o644)
}

/// The limits that the image's files set for `account`.
pub fn of(account: &Account) -> Vec<(Resource, Rlimit)> {
    let entries = fs::read_dir(FOLDER).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    files.retain(|path| path.extension() == Some("conf".as_ref()) && path.as_os_str() != OWN_FILE);
    files.sort();
    files.insert(0, MAIN_FILE.into());
    let text = files.iter().map(read_settings).collect::<Vec<_>>().join("\n");
    resolve(&text, |domain| precedence(domain, account), getrlimit)
}

/// How closely a line's domain names `account`, if at all. Only its own name applies to root.
fn precedence(domain: &str, account: &Account) -> Option<u8> {
    match domain.strip_prefix('@') {
        _ if domain == account.name => Some(2),
        _ if account.uid.is_root() => None,
        Some(group) => account.is_in_group(group).then_some(1),
        None => (domain == "*").then_some(0),
    }
}

struct Line {
    precedence: u8,
    is_soft: bool,
    is_hard: bool,
    resource: Resource,
    /// `None` is no limit.
    value: Option<u64>,
}

fn parse(line: &str, precedence: impl Fn(&str) -> Option<u8>) -> Option<Line> {
    let words: Vec<&str> = line.split('#').next()?.split_whitespace().collect();
    let [domain, kind, item, value] = words[..] else { return None };
    let &(_, resource, unit) = ITEMS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(item))?;
    let value = match value.to_ascii_lowercase().as_str() {
        // Linux has no unlimited number of open files.
        "unlimited" | "infinity" | "-1" if resource == Resource::Nofile => Some(open_files()[1]),
        "unlimited" | "infinity" | "-1" => None,
        number => number.parse::<u64>().ok()?.checked_mul(unit),
    };
    let is = |wanted: &str| kind == "-" || kind.eq_ignore_ascii_case(wanted);
    let precedence = precedence(domain)?;
    Some(Line { precedence, is_soft: is("soft"), is_hard: is("hard"), resource, value })
}

fn resolve(
    text: &str,
    precedence: impl Fn(&str) -> Option<u8>,
    inherited: impl Fn(Resource) -> Rlimit,
) -> Vec<(Resource, Rlimit)> {
    let mut lines: Vec<Line> = text.lines().filter_map(|line| parse(line, &precedence)).collect();
    lines.sort_by_key(|line| line.precedence);
    let limit_of = |resource: Resource| {
        let of_resource = || lines.iter().filter(|line| line.resource == resource);
        of_resource().next()?;
        let before = inherited(resource);
        let soft = of_resource().rfind(|line| line.is_soft).map_or(before.current, |it| it.value);
        let maximum =
            of_resource().rfind(|line| line.is_hard).map_or(before.maximum, |it| it.value);
        let current = soft.into_iter().chain(maximum).min();
        Some((resource, Rlimit { current, maximum }))
    };
    ITEMS.iter().filter_map(|(_, resource, _)| limit_of(*resource)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_line_beats_a_later_wildcard_and_no_soft_limit_passes_its_hard_one() {
        let text = "me soft nofile 300\n* - nofile 200 # all\nother hard nofile 9\n\
                    * SOFT stack 16\r\n* - memlock unlimited\n* soft nproc many\n#* - core 0";
        let precedence =
            |domain: &str| ["*", "me"].iter().position(|it| *it == domain).map(|it| it as u8);
        let inherited = |_| Rlimit { current: Some(1), maximum: None };
        let limit = |current, maximum| Rlimit { current, maximum };
        assert_eq!(
            resolve(text, precedence, inherited),
            [
                (Resource::Memlock, limit(None, None)),
                (Resource::Nofile, limit(Some(200), Some(200))),
                (Resource::Stack, limit(Some(16 * 1024), None)),
            ]
        );
    }
}
