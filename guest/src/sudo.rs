//! The rules that let a session's user become root, and a small `sudo` for images that have none.
//!
//! That `sudo` is a set-user-ID copy of this program, so it needs no library of the image's. A package of
//! the real sudo replaces the copy.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    process::{geteuid, getgid, getuid},
    thread,
};

use crate::{account::Account, atomic_file, image_config::find_account, program};

pub const AGENT_RULES: &str = "/etc/sudoers.d/agent";
/// The last rule that matches wins, so this file comes after the image's own.
pub const USER_RULES: &str = "/etc/sudoers.d/zz-paddock";
const GRANT: &str = "ALL=(ALL:ALL) NOPASSWD: ALL";
const SUDOERS: &str = "/etc/sudoers";
const PROGRAM: &str = "/usr/bin/sudo";
const USAGE: &str = "this is Paddock's small sudo: sudo [-u USER] [-g GROUP] [-EHinsSv] [NAME=VALUE]... \
                     COMMAND. For more, install the package sudo";

pub fn permit(rules: &str, account: &Account) -> Result<()> {
    let rule = format!("#{} {GRANT}\nDefaults !fqdn\n", account.uid.as_raw());
    atomic_file::replace(rules, rule, 0o440)?;
    let sudoers = atomic_file::read(SUDOERS)?;
    if !sudoers.is_empty() && !sudoers.contains("includedir /etc/sudoers.d") {
        let sudoers = format!("{sudoers}\n#includedir /etc/sudoers.d\n");
        atomic_file::rewrite(SUDOERS.as_ref(), sudoers.as_bytes())?;
    }
    Ok(())
}

/// Returns whether sudo was missing.
pub fn install_if_missing() -> Result<bool> {
    if env::split_paths(program::PATH).any(|folder| folder.join("sudo").exists()) {
        return Ok(false);
    }
    atomic_file::replace(PROGRAM, fs::read(program::path())?, 0o4755)?;
    // An image's `PATH` may have only one of these folders. Where the two are one, the link fails.
    let _ = std::os::unix::fs::symlink(PROGRAM, "/bin/sudo");
    Ok(true)
}

/// With raised privileges this program is only ever sudo, whatever name it is called by.
pub fn is_invoked() -> bool {
    geteuid() != getuid()
        || env::args_os().next().is_some_and(|own| Path::new(&own).ends_with("sudo"))
}

#[derive(Debug, Default, PartialEq)]
struct Request {
    user: Option<String>,
    group: Option<String>,
    /// The letters of the options that take no value.
    switches: String,
    /// Assignments, and then the command.
    words: Vec<OsString>,
}

pub fn main() -> Result<()> {
    let request = Request::parse(env::args_os().skip(1))?;
    let caller = Account::with_uid("/".as_ref(), getuid().as_raw());
    let caller_name = caller.map(|account| account.name).unwrap_or_default();
    ensure!(is_permitted(&caller_name), "{caller_name} may not use sudo");
    let has = |switch| request.switches.contains(switch);
    if has('l') || (request.words.is_empty() && (has('v') || has('k') || has('K'))) {
        return Ok(());
    }
    let user = request.user.as_deref().unwrap_or("root").trim_start_matches('#');
    let group = request.group.as_deref().unwrap_or_default().trim_start_matches('#');
    let account = find_account(&format!("{user}:{group}"))?;

    let as_assignment = |word: &OsString| {
        let (name, value) = word.to_str()?.split_once('=')?;
        (!name.contains('/')).then(|| (name.to_owned(), value.to_owned()))
    };
    let assignments = Vec::from_iter(request.words.iter().map_while(as_assignment));
    let words = &request.words[assignments.len()..];
    let mut command = Command::new(&account.shell);
    if has('i') || has('s') {
        command.args(has('i').then_some("-l"));
        if !words.is_empty() {
            command.args(["-c", "\"$@\"", "sudo"]).args(words);
        }
    } else {
        command = Command::new(words.first().context(USAGE)?);
        command.args(&words[1..]);
    }
    if has('i') {
        command.current_dir(&account.home);
    }
    if !has('E') || has('H') || has('i') {
        command.env("HOME", &account.home);
    }
    command
        .envs([("USER", &account.name), ("LOGNAME", &account.name), ("SUDO_USER", &caller_name)])
        .env("SUDO_UID", getuid().as_raw().to_string())
        .env("SUDO_GID", getgid().as_raw().to_string())
        .env("PATH", format!("{}:{}", env::var("PATH").unwrap_or_default(), program::PATH))
        .envs(assignments);
    // This process has one thread, so these calls change the whole process.
    thread::set_thread_groups(&account.groups)?;
    thread::set_thread_gid(account.gid)?;
    thread::set_thread_uid(account.uid)?;
    let error = command.exec();
    bail!("sudo: {}: {error}", command.get_program().display())
}

/// Knows only the rules that [`permit`] and the built-in templates have.
fn is_permitted(name: &str) -> bool {
    let own_rules = [format!("#{} {GRANT}", getuid().as_raw()), format!("{name} {GRANT}")];
    let rules = [AGENT_RULES, USER_RULES].map(|file| atomic_file::read(file).unwrap_or_default());
    let mut lines = rules.iter().flat_map(|rules| rules.lines());
    getuid().is_root() || lines.any(|line| own_rules.iter().any(|own| own == line))
}

impl Request {
    fn parse(arguments: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut request = Self::default();
        let mut arguments = arguments.peekable();
        while let Some(option) = arguments.next_if(|word| word.as_bytes().starts_with(b"-")) {
            let option = option.to_string_lossy();
            let (name, value) = option.split_once('=').unwrap_or((&option, ""));
            let letters = match name {
                "--" => break,
                "--user" => format!("u{value}"),
                "--group" => format!("g{value}"),
                "--preserve-env" => "E".to_owned(),
                "--set-home" => "H".to_owned(),
                "--login" => "i".to_owned(),
                "--non-interactive" => "n".to_owned(),
                "--shell" => "s".to_owned(),
                _ => option[1..].to_owned(),
            };
            let (switches, valued) =
                letters.split_at(letters.find(['g', 'p', 'u']).unwrap_or(letters.len()));
            ensure!(switches.chars().all(|letter| "EHiKklnSsv".contains(letter)), USAGE);
            request.switches += switches;
            if let Some((letter, attached)) = valued.split_at_checked(1) {
                let value = match attached {
                    "" => arguments.next().context(USAGE)?.to_string_lossy().into_owned(),
                    _ => attached.to_owned(),
                };
                match letter {
                    "u" => request.user = Some(value),
                    "g" => request.group = Some(value),
                    // No password is ever asked for, so a prompt has no use.
                    _ => {}
                }
            }
        }
        request.words = arguments.collect();
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Request> {
        Request::parse(line.split(' ').map(OsString::from))
    }

    #[test]
    fn options_end_where_the_command_starts() {
        let expected = Request {
            user: Some("app".to_owned()),
            group: None,
            switches: "HSn".to_owned(),
            words: ["ls", "-u"].map(OsString::from).into(),
        };
        for line in
            ["-H -S -n -p prompt -u app ls -u", "-HSnuapp -- ls -u", "-HSn --user=app ls -u"]
        {
            assert_eq!(parse(line).unwrap(), expected, "{line}");
        }
        for line in ["-b ls", "--background ls", "-u"] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
