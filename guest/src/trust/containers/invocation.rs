//! The command line of runc and crun: `[OPTION]... COMMAND [OPTION]... CONTAINER`.

use anyhow::{Context, Result};

/// The options before the command whose value is a word of its own.
const GLOBAL_WITH_VALUE: &[&str] =
    &["--root", "--log", "--log-format", "--log-level", "--criu", "--rootless", "--cgroup-manager"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Create,
    /// Creates a container, and waits for its end.
    Run,
    Exec,
    Resume,
    PauseOrDelete,
}

pub struct Invocation<'a> {
    pub global_options: &'a [String],
    pub action: Action,
    rest: &'a [String],
}

impl<'a> Invocation<'a> {
    /// `None` for a command that has no bearing on trust.
    pub fn parse(arguments: &'a [String]) -> Option<Self> {
        let mut position = 0;
        while let Some(option) = arguments.get(position).filter(|word| word.starts_with('-')) {
            position += if GLOBAL_WITH_VALUE.contains(&option.as_str()) { 2 } else { 1 };
        }
        let (command, rest) = arguments.get(position..)?.split_first()?;
        let is_detached = rest.iter().any(|word| word == "--detach" || word == "-d");
        let action = match command.as_str() {
            "run" | "restore" if !is_detached => Action::Run,
            "create" | "run" | "restore" => Action::Create,
            "exec" => Action::Exec,
            "resume" => Action::Resume,
            "pause" | "delete" => Action::PauseOrDelete,
            _ => return None,
        };
        Some(Self { global_options: &arguments[..position], action, rest })
    }

    pub fn option(&self, long: &str, short: &str) -> Option<&'a str> {
        self.rest.iter().enumerate().find_map(|(position, word)| match word.split_once('=') {
            Some((name, value)) => (name == long || name == short).then_some(value),
            None if word == long || word == short => {
                self.rest.get(position + 1).map(String::as_str)
            }
            None => None,
        })
    }

    /// Every engine names the container last, and passes a command to `exec` in a file.
    pub fn container(&self) -> Result<&'a str> {
        self.rest.last().map(String::as_str).context("no container is named")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engines_way_of_calling_the_runtime_is_understood() {
        for (line, expected) in [
            (
                "--root /run/run --log l --systemd-cgroup create --bundle /b id",
                Some(Action::Create),
            ),
            ("--log l --log-format json run --bundle /b --keep id", Some(Action::Run)),
            ("--log-format=json run -d -b /b id", Some(Action::Create)),
            ("--cgroup-manager disabled create --bundle=/b id", Some(Action::Create)),
            ("--root create kill id 9", None),
            ("--version", None),
            ("--root", None),
        ] {
            let words: Vec<String> = line.split(' ').map(str::to_owned).collect();
            let parsed = Invocation::parse(&words);
            assert_eq!(parsed.as_ref().map(|call| call.action), expected, "{line}");
            if let Some(call) = parsed {
                assert_eq!(call.option("--bundle", "-b"), Some("/b"));
                assert_eq!(call.container().unwrap(), "id");
            }
        }
    }
}
