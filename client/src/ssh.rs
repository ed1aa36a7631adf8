//! Setting up OpenSSH to reach a server's gateway.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::{
    Name,
    api::{AddSshKey, ServerInfo, SshKey, User},
    guest::SFTP_AT_HOME,
};
use paddock_text::encoding;

use crate::{api::Client, output, saved};

pub const DEFAULT_ALIAS: &str = "gateway";
/// For someone whose own configuration already has a `gateway`.
const OTHER_ALIAS: &str = "paddock";
pub const NO_OPENSSH: &str = "cannot run OpenSSH. Install it; on Debian it is openssh-client";
const MAX_KEY_BYTES: u64 = 64 * 1024;

/// How OpenSSH reaches one server.
pub struct Gateway {
    options: Vec<(&'static str, String)>,
}

impl Gateway {
    /// Registers a key, and saves the server's host key. The host key arrives over the API's own
    /// TLS, so nobody is ever asked to trust it on first use.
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
        add_key(client, &identity.with_added_extension("pub"), None).await?;

        let host = client.login.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let options = vec![
            ("HostName", host.to_owned()),
            ("Port", server.ssh_port.to_string()),
            ("IdentityFile", quote(&identity)?.replace('%', "%%")),
            ("IdentitiesOnly", "yes".to_owned()),
            ("HostKeyAlias", "paddock".to_owned()),
            ("UserKnownHostsFile", quote(&known_hosts)?.replace('%', "%%")),
            ("StrictHostKeyChecking", "yes".to_owned()),
            // The gateway moves about 40% more with this cipher than with OpenSSH's first choice.
            ("Ciphers", "^aes128-gcm@openssh.com".to_owned()),
            ("SendEnv", "COLORTERM LANG LC_*".to_owned()),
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

    pub fn config(&self, alias: &str) -> String {
        let lines: String =
            self.options.iter().map(|(name, value)| format!("    {name} {value}\n")).collect();
        format!("# Written by `paddock ssh-config`.\nHost {alias}\n{lines}{}", scp_to_home(alias))
    }

    /// Installs under whichever of our aliases is free, and returns that alias.
    pub fn install_anywhere(&self) -> Result<&'static str> {
        let alias = if is_taken(DEFAULT_ALIAS)? { OTHER_ALIAS } else { DEFAULT_ALIAS };
        self.install(alias).map(|()| alias)
    }

    /// Adds one `Include` line to `~/.ssh/config`, and changes nothing else in it.
    pub fn install(&self, alias: &str) -> Result<()> {
        ensure!(
            !is_taken(alias)?,
            "~/.ssh/config already has a Host {alias}. Choose another name with --alias"
        );
        let ours = saved::folder()?.join("ssh").join(format!("{alias}.conf"));
        saved::write_private(&ours, &self.config(alias))?;
        let include = format!("Include {}", quote(&ours)?);
        let (theirs, existing) = read_users_config()?;
        if !existing.lines().any(|line| line.trim() == include) {
            // The line goes at the top, because anywhere else it would belong to the `Host` before
            // it.
            let existing = existing.trim_start_matches('\u{feff}');
            saved::write_private(&theirs, &format!("{include}\n\n{existing}"))?;
            output::note(&format!("Added an Include line to {}.", theirs.display()));
        }
        Ok(())
    }
}

/// scp sends `~/file` as `file`, since scp assumes that SFTP starts at home. Only scp's own command line
/// still tells the two apart, so ssh looks at the arguments of its parent.
fn scp_to_home(alias: &str) -> String {
    // Every login waits for this, and Linux's ps takes over 10 ms.
    let read = match cfg!(target_os = "linux") {
        true => "read -r _ _ _ parent _ </proc/$PPID/stat; read -r words </proc/$parent/cmdline",
        false => "words=$(ps -ww -o args= -p $(ps -o ppid= -p $PPID))",
    };
    let test =
        format!("exec 2>/dev/null; {read}; case $words in *{alias}[:/]~*) ;; *) exit 1;; esac");
    format!(
        "# Lets scp reach the home folder as `~`. Other relative paths start in the workspace.\n\
         Match originalhost {alias} exec \"exec sh -c '{test}'\"\n    SetEnv {SFTP_AT_HOME}=1\n"
    )
}

fn read_users_config() -> Result<(PathBuf, String)> {
    let path = saved::home()?.join(".ssh/config");
    // The file may be a link into a repository of dotfiles, which must stay a link.
    let Ok(path) = fs::canonicalize(&path) else { return Ok((path, String::new())) };
    let text =
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((path, text))
}

/// Whether the user has a host of this name, which our alias would hide.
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

pub async fn add_key(client: &Client, file: &Path, user: Option<Name>) -> Result<SshKey> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(file)?.take(MAX_KEY_BYTES).read_to_end(&mut bytes)?;
        let text = encoding::decode(&bytes).context("it is not text")?;
        // The server would refuse a private key too, but by then the key has left this machine.
        ensure!(
            !text.contains("PRIVATE KEY"),
            "it is a private key. Give the file that ends in .pub"
        );
        Ok(text)
    };
    let public_key = read().with_context(|| format!("cannot use {}", file.display()))?;
    client.post(&["keys"], &AddSshKey { public_key, user }).await
}
