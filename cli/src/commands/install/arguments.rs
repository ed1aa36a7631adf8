//! The arguments after `--`. They are ansible-playbook's, which runs on the machine. So those about the
//! connection go to ssh instead, and the files that they name must be sent along.

use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(Debug, Default, PartialEq)]
pub struct Arguments {
    pub ssh: Vec<String>,
    pub ansible: Vec<String>,
    /// Each file's name on the machine, and its path here.
    pub files: Vec<(String, PathBuf)>,
}

impl Arguments {
    pub fn sort(words: &[String]) -> Result<Self> {
        let mut sorted = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let (flag, attached) = split(word);
            let mut value = || {
                attached
                    .or_else(|| words.next().map(String::as_str))
                    .with_context(|| format!("{flag} needs a value"))
            };
            match flag {
                // ssh and sudo ask by themselves.
                "-k" | "--ask-pass" | "-K" | "--ask-become-pass" => {}
                "--private-key" | "--key-file" => {
                    sorted.ssh.extend(["-i", value()?].map(String::from))
                }
                "-u" | "--user" => sorted.ssh.extend(["-l", value()?].map(String::from)),
                "--ssh-common-args" | "--ssh-extra-args" => {
                    sorted.ssh.extend(
                        shlex::split(value()?)
                            .with_context(|| format!("{flag} has an open quote"))?,
                    );
                }
                "--vault-password-file" | "--vault-pass-file" => {
                    let name = sorted.send(value()?);
                    sorted.ansible.push(format!("--vault-password-file={name}"));
                }
                "-e" | "--extra-vars" => {
                    let value = value()?;
                    let value = value
                        .strip_prefix('@')
                        .map_or(value.to_owned(), |file| format!("@{}", sorted.send(file)));
                    sorted.ansible.push(format!("--extra-vars={value}"));
                }
                _ => sorted.ansible.push(word.clone()),
            }
        }
        Ok(sorted)
    }

    /// Returns the file's name on the machine.
    fn send(&mut self, path: &str) -> String {
        let name = format!("file-{}", self.files.len());
        self.files.push((name.clone(), path.into()));
        name
    }

    /// Whether a variable, on the command line or in a file, may set this key.
    pub fn mention(&self, key: &str) -> bool {
        let files = self.files.iter().filter_map(|(_, path)| std::fs::read_to_string(path).ok());
        self.ansible.iter().cloned().chain(files).any(|text| text.contains(key))
    }
}

/// A flag, and any value in the same word.
fn split(word: &str) -> (&str, Option<&str>) {
    let parts = match word.starts_with("--") {
        true => word.split_once('='),
        false => word
            .split_at_checked(2)
            .filter(|(flag, value)| ["-e", "-u"].contains(flag) && !value.is_empty()),
    };
    parts.map_or((word, None), |(flag, value)| (flag, Some(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_flags_go_to_ssh_and_named_files_to_the_machine() {
        let line = "-K --extra-vars @a.yml -e@b.yml -e k=v --private-key=key --ssh-common-args '-J hop' -vv";
        let sorted = Arguments::sort(&shlex::split(line).unwrap()).unwrap();
        assert_eq!(sorted.ssh, ["-i", "key", "-J", "hop"]);
        assert_eq!(
            sorted.ansible,
            ["--extra-vars=@file-0", "--extra-vars=@file-1", "--extra-vars=k=v", "-vv"]
        );
        assert_eq!(sorted.files[1], ("file-1".to_owned(), "b.yml".into()));
        assert!(Arguments::sort(&["-e".to_owned()]).is_err());
    }
}
