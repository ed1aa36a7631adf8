//! `ssh`, `ssh-config` and `code`.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_protocol::{
    Name,
    api::{ServerInfo, Session, User},
};

use super::credentials::add_key;
use crate::{client::Client, output, saved};

const DEFAULT_ALIAS: &str = "gateway";
/// For someone whose own configuration already has a `gateway`.
const OTHER_ALIAS: &str = "paddock";
const NO_OPENSSH: &str = "cannot run OpenSSH. Install it; on Debian it is openssh-client";

#[derive(Args)]
pub struct Configure {
    /// What follows the @
    #[arg(long, default_value = DEFAULT_ALIAS)]
    alias: Name,
    /// Use this private key, instead of one made for Paddock
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Print the configuration, and leave ~/.ssh/config alone
    #[arg(long)]
    print: bool,
}

impl Configure {
    pub async fn run(self) -> Result<()> {
        let gateway = Gateway::prepare(&Client::logged_in()?, self.identity).await?;
        if self.print {
            gateway.config(self.alias.as_str()).lines().for_each(output::line);
        } else {
            gateway.install(self.alias.as_str())?;
            output::note(&format!("`ssh NAME@{}` now reaches your sessions.", self.alias));
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Connect {
    name: String,
    /// Return to the terminal of this name, or start it
    #[arg(long)]
    terminal: Option<Name>,
    /// For the session's shell. Without it, the shell is interactive
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

impl Connect {
    pub async fn run(self) -> Result<()> {
        let gateway = Gateway::prepare(&Client::logged_in()?, None).await?;
        let login =
            self.terminal.map_or(self.name.clone(), |terminal| format!("{}+{terminal}", self.name));
        Err(gateway.ssh(&login).args(self.command).exec()).context(NO_OPENSSH)
    }
}

#[derive(Args)]
pub struct Code {
    name: String,
    #[arg(default_value = "/workspace")]
    folder: String,
    /// Such as code-insiders or cursor
    #[arg(long, value_name = "PROGRAM", default_value = "code")]
    editor: String,
}

const EDITOR_WARNING: &str = "Warning: VS Code trusts the machine that it connects to. Whatever runs in a \
    session can attack the editor, and run commands on this computer through it. Open only sessions whose \
    code you would run here. This is said once.";

impl Code {
    pub async fn run(self) -> Result<()> {
        let client = Client::logged_in()?;
        let Session { name, team, .. } = client.get(&["sessions", &self.name]).await?;
        let alias = Gateway::prepare(&client, None).await?.install_anywhere()?;
        let warned = saved::folder()?.join("editor-warning-shown");
        if !warned.exists() {
            output::note(EDITOR_WARNING);
            saved::write_private(&warned, "")?;
        }
        let (remote, folder) = (
            format!("ssh-remote+{name}.{team}@{alias}"),
            Path::new("/workspace").join(self.folder),
        );
        Err(Command::new(&self.editor).arg("--remote").arg(remote).arg(folder).exec()).with_context(
            || {
                format!(
                    "cannot run {}. Install VS Code's shell command and its Remote - SSH extension",
                    self.editor
                )
            },
        )
    }
}

/// How OpenSSH reaches one server.
pub struct Gateway {
    options: Vec<(&'static str, String)>,
}

impl Gateway {
    /// Registers a key, and saves the server's host key. That arrives over the API's own TLS, so
    /// nobody is ever asked to trust it on first use.
    pub async fn prepare(client: &Client, identity: Option<PathBuf>) -> Result<Self> {
        let (server, user): (ServerInfo, User) =
            tokio::try_join!(client.get(&["server"]), client.get(&["me"]))?;
        // A user's id is unique to their server, so logins never share files.
        let folder = saved::folder()?.join("ssh").join(user.id.to_string());
        let known_hosts = folder.join("known_hosts");
        let host_key = server.ssh_host_key.lines().next().unwrap_or_default();
        saved::write_private(&known_hosts, &format!("paddock {host_key}\n"))?;
        let identity = match identity {
            Some(own) => std::path::absolute(own)?,
            None => make_key(&folder.join("id_ed25519"), &user)?,
        };
        add_key(client, &identity.with_added_extension("pub")).await?;

        let host = client.login.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let options = vec![
            ("HostName", host.to_owned()),
            ("Port", server.ssh_port.to_string()),
            ("IdentityFile", quote(&identity)?.replace('%', "%%")),
            ("IdentitiesOnly", "yes".to_owned()),
            ("HostKeyAlias", "paddock".to_owned()),
            ("UserKnownHostsFile", quote(&known_hosts)?.replace('%', "%%")),
            ("StrictHostKeyChecking", "yes".to_owned()),
            // The gateway moves about 40% more with this than with OpenSSH's first choice.
            ("Ciphers", "^aes128-gcm@openssh.com".to_owned()),
        ];
        Ok(Self { options })
    }

    /// OpenSSH, logging in to a session whatever the user's own configuration says.
    pub fn ssh(&self, session: &str) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "/dev/null", "-l", session]);
        ssh.args(self.options.iter().map(|(name, value)| format!("-o{name}={value}")));
        ssh.args(["--", DEFAULT_ALIAS]);
        ssh
    }

    fn config(&self, alias: &str) -> String {
        let lines: String =
            self.options.iter().map(|(name, value)| format!("    {name} {value}\n")).collect();
        format!("# Written by `paddock ssh-config`.\nHost {alias}\n{lines}")
    }

    /// Installs under whichever of our aliases is free, and returns that.
    pub fn install_anywhere(&self) -> Result<&'static str> {
        let alias = if is_taken(DEFAULT_ALIAS)? { OTHER_ALIAS } else { DEFAULT_ALIAS };
        self.install(alias).map(|()| alias)
    }

    /// Adds one `Include` line to `~/.ssh/config`, and changes nothing else in it.
    fn install(&self, alias: &str) -> Result<()> {
        ensure!(
            !is_taken(alias)?,
            "~/.ssh/config already has a Host {alias}. Choose another name with --alias"
        );
        let ours = saved::folder()?.join("ssh").join(format!("{alias}.conf"));
        saved::write_private(&ours, &self.config(alias))?;
        let include = format!("Include {}", quote(&ours)?);
        let (theirs, existing) = read_users_config()?;
        if !existing.lines().any(|line| line.trim() == include) {
            // At the top, because anywhere else it would belong to the `Host` before it.
            let existing = existing.trim_start_matches('\u{feff}');
            saved::write_private(&theirs, &format!("{include}\n\n{existing}"))?;
            output::note(&format!("Added an Include line to {}.", theirs.display()));
        }
        Ok(())
    }
}

fn read_users_config() -> Result<(PathBuf, String)> {
    let path = saved::home()?.join(".ssh/config");
    // It may be a link into a repository of dotfiles, which must stay a link.
    let Ok(path) = fs::canonicalize(&path) else { return Ok((path, String::new())) };
    let text =
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((path, text))
}

/// Whether the user has a host of this name, which ours would hide.
fn is_taken(alias: &str) -> Result<bool> {
    Ok(read_users_config()?.1.lines().any(|line| {
        let mut words = line.split([' ', '\t', '=', '\u{feff}']).filter(|word| !word.is_empty());
        words.next().is_some_and(|key| key.eq_ignore_ascii_case("host"))
            && words.any(|name| name.eq_ignore_ascii_case(alias))
    }))
}

fn make_key(path: &Path, user: &User) -> Result<PathBuf> {
    if !path.exists() {
        let mut keygen = Command::new("ssh-keygen");
        keygen.args([
            "-q",
            "-t",
            "ed25519",
            "-N",
            "",
            "-C",
            &format!("{} (paddock)", user.name),
            "-f",
        ]);
        ensure!(keygen.arg(path).status().context(NO_OPENSSH)?.success(), "ssh-keygen failed");
    }
    Ok(path.to_owned())
}

fn quote(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(['"', '\\', '\n']));
    Ok(format!(
        "\"{}\"",
        text.with_context(|| format!("OpenSSH cannot name the file {}", path.display()))?
    ))
}
