//! A process's variables. Each source overrides those before it:
//!
//! 1. The account, and the variables for [`trust`].
//! 2. The machine's files, such as `/etc/environment`.
//! 3. The request, into which the server has put the template's and the session's variables.

use std::collections::BTreeMap;

use paddock_protocol::guest::{Command, Process};

use super::{locale, terminfo};
use crate::{account::Account, git_identity, onboarding, pam, profile, program, toolbox, trust};

pub fn of(spec: &Process, account: &Account) -> BTreeMap<String, String> {
    let own = [
        ("HOME", account.home.as_str()),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
        ("SHELL", &account.shell),
        ("LANG", locale::DEFAULT),
    ];
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
    let mut env: BTreeMap<_, _> = own.into_iter().map(owned).collect();
    env.extend(pam::runtime_folder(account).map(|folder| ("XDG_RUNTIME_DIR".to_owned(), folder)));
    env.extend(trust::variables().map(owned));
    env.extend(onboarding::prepare(account, &spec.env).into_iter().map(owned));
    env.extend(git_identity::prepare(spec.git.as_deref()));
    env.extend(pam::environment::variables());
    env.extend(spec.env.clone());

    // A login brings the locale of someone's laptop. Any other request means the locale that it names.
    let is_login = spec.terminal.is_some() || is_over_ssh(spec);
    locale::replace_missing(&mut env, |name| is_login || !spec.env.contains_key(name));
    if let Some(terminal) = &spec.terminal {
        terminfo::set_terminal(&mut env, &terminal.term);
    }

    let chosen = env.get("PATH").cloned();
    let path = format!("{}:{}", chosen.as_deref().unwrap_or(program::PATH), toolbox::PROGRAMS);
    env.insert("PATH".to_owned(), path);
    env.extend(chosen.map(|path| (profile::CHOSEN_PATH.to_owned(), path)));
    if matches!(spec.command, Command::Sftp) {
        // The image's libraries do not go with the toolbox's C library.
        env.remove("LD_PRELOAD");
    }
    env
}

pub fn is_over_ssh(spec: &Process) -> bool {
    spec.env.contains_key("SSH_CONNECTION")
}
