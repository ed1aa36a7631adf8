//! `ssh`, `ssh-config` and `code`.

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap::Args;
use paddock_client::{
    api::Client,
    output, saved,
    ssh::{DEFAULT_ALIAS, Gateway, NO_OPENSSH},
};
use paddock_protocol::{
    Name,
    api::{CONSOLE_LOGIN, Session},
};

use super::completion;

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
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// Return to the terminal of this name, or start it
    #[arg(long)]
    terminal: Option<Name>,
    /// A command for the session's shell [default: an interactive shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

impl Connect {
    pub async fn run(self) -> Result<()> {
        let client = Client::logged_in()?;
        let gateway = Gateway::prepare(&client, None).await?;
        let mut login = self.name;
        // By itself, that name leads to the gateway's own commands.
        if login.trim().eq_ignore_ascii_case(CONSOLE_LOGIN) {
            login = client.get::<Session>(&["sessions", &login]).await?.id.to_string();
        }
        login.extend(self.terminal.map(|terminal| format!("+{terminal}")));
        Err(gateway.ssh(&login).args(self.command).exec()).context(NO_OPENSSH)
    }
}

#[derive(Args)]
pub struct Code {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// The session's folder to open
    #[arg(default_value = "/workspace")]
    folder: String,
    /// The editor's program, such as code-insiders or cursor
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
        let remote = format!("ssh-remote+{name}.{team}@{alias}");
        let folder = Path::new("/workspace").join(self.folder);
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
