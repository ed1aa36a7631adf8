//! The machine to install on, over one SSH connection, so that any password is asked for once.

use std::{
    io::{self, IsTerminal},
    net::Ipv6Addr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use chrono::Utc;
use paddock_client::ssh::NO_OPENSSH;
use paddock_protocol::text::shell_word;
use tempfile::TempDir;

/// Makes a folder, and prints it with the time and the count of default routes for IPv4. The mark sets that
/// line apart from whatever the login's start-up files print.
const SURVEY: &str = r#"folder=$(mktemp -d /var/tmp/paddock-install.XXXXXX) &&
    echo paddock-survey "$folder" "$(date +%s)" "$(cut -f 2 /proc/net/route | grep -cx 00000000)""#;

/// `[USER@]HOST`, where the host is a name, an alias in `~/.ssh/config`, or an address of either family.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    user: Option<String>,
    pub host: String,
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (user, host) =
            text.rsplit_once('@').map_or((None, text), |(user, host)| (Some(user), host));
        let host = host.trim_matches(['[', ']']);
        if !(user.is_none_or(is_plain) && (is_plain(host) || host.parse::<Ipv6Addr>().is_ok())) {
            return Err(
                "write it as root@203.0.113.7, root@2001:db8::2 or with a name. A port goes in ~/.ssh/config",
            );
        }
        Ok(Self { user: user.map(String::from), host: host.to_owned() })
    }
}

pub fn is_plain(word: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !word.starts_with('-') && !word.is_empty() && word.bytes().all(is_allowed)
}

pub struct Machine {
    destination: Destination,
    options: Vec<String>,
    /// Holds the connection's socket.
    control: TempDir,
    /// On the machine. It is removed at the end.
    pub folder: String,
    /// How far the machine's clock is ahead of ours, in seconds.
    pub clock_offset: i64,
    pub has_ipv4: bool,
}

impl Machine {
    pub fn connect(destination: Destination, options: Vec<String>) -> Result<Self> {
        // A socket's path is short, and a Mac's own temporary folder is long.
        let control = tempfile::tempdir_in("/tmp")?;
        let mut machine = Self {
            destination,
            options,
            control,
            folder: String::new(),
            clock_offset: 0,
            has_ipv4: true,
        };
        let printed = machine
            .read(SURVEY)
            .with_context(|| format!("cannot log in. `ssh {}` must work", machine.login()))?;
        let survey = printed.lines().find_map(|line| line.split_once("paddock-survey "));
        let [folder, time, routes] =
            Vec::from_iter(survey.unwrap_or_default().1.split_whitespace())[..]
        else {
            bail!("the machine's shell answered {printed:?}");
        };
        machine.folder = folder.to_owned();
        machine.clock_offset = time.parse::<i64>()? - Utc::now().timestamp();
        machine.has_ipv4 = routes != "0";
        Ok(machine)
    }

    fn login(&self) -> String {
        let Destination { user, host } = &self.destination;
        user.as_ref().map_or_else(|| host.clone(), |user| format!("{user}@{host}"))
    }

    fn ssh(&self, flags: &[&str]) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(&self.options).args(flags).arg("-S").arg(self.control.path().join("ssh"));
        ssh.args(["-oControlMaster=auto", "-oControlPersist=600", "-oServerAliveInterval=60"]);
        ssh.args(["-oRemoteCommand=none", "-oLogLevel=ERROR", "--", &self.login()]);
        ssh
    }

    /// The user's own shell may be of any kind.
    fn script(&self, flags: &[&str], script: &str) -> Command {
        let mut ssh = self.ssh(flags);
        ssh.arg(format!("sh -c {}", shell_word(script)));
        ssh
    }

    pub fn read(&self, script: &str) -> Result<String> {
        let output =
            self.script(&["-T"], script).stderr(Stdio::inherit()).output().context(NO_OPENSSH)?;
        ensure!(output.status.success(), "ssh ended with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// The name or address that an alias stands for.
    pub fn address(&self) -> Result<String> {
        let settings = String::from_utf8(self.ssh(&["-G"]).output()?.stdout)?;
        let address = settings.lines().find_map(|line| line.strip_prefix("hostname "));
        Ok(address.unwrap_or(&self.destination.host).to_owned())
    }

    /// Copies files into the machine's folder, each under its name.
    pub fn send(&self, files: &[(String, PathBuf)]) -> Result<()> {
        let unpack = format!("tar --no-same-owner -xC {}", shell_word(&self.folder));
        let mut ssh = self.script(&["-T"], &unpack).stdin(Stdio::piped()).spawn()?;
        let mut tar = tar::Builder::new(ssh.stdin.take().context("ssh has no input")?);
        tar.sparse(false);
        let add = |(name, path): &(String, PathBuf)| {
            tar.append_path_with_name(path, Path::new(name))
                .with_context(|| format!("cannot send {}", path.display()))
        };
        let sent = files.iter().try_for_each(add).and_then(|()| Ok(tar.finish()?));
        drop(tar);
        let status = ssh.wait()?;
        sent?;
        ensure!(status.success(), "cannot unpack the files on the machine");
        Ok(())
    }

    /// Runs a script of the machine's folder, with its output as our progress. On a terminal, sudo can ask
    /// for its password.
    pub fn run(&self, name: &str) -> Result<bool> {
        let terminal = if io::stdin().is_terminal() { "-t" } else { "-T" };
        let script = format!("sh {}/{name}", shell_word(&self.folder));
        Ok(self.script(&[terminal], &script).stdout(io::stderr()).status()?.success())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if !self.folder.is_empty() {
            let _ = self.read(&format!("rm -rf {}", shell_word(&self.folder)));
        }
        let _ = self.ssh(&["-O", "exit"]).output();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_a_name_or_an_address_and_never_an_option() {
        let host = |text: &str| text.parse::<Destination>().ok().map(|it| it.host);
        assert_eq!(host(" root@203.0.113.7 ").unwrap(), "203.0.113.7");
        assert_eq!(host("rented").unwrap(), "rented");
        for text in ["root@2001:db8::2", "root@[2001:db8::2]"] {
            assert_eq!(host(text).unwrap(), "2001:db8::2");
        }
        for text in ["-oProxyCommand=x", "root@host:22", "a b@host", "root@"] {
            assert_eq!(host(text), None, "{text}");
        }
    }
}
