//! `key` and `token`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use chrono::{DateTime, Utc};
use clap::Subcommand;
use paddock_client::{
    api::Client,
    output::{self, Format, local_time},
    ssh::add_key,
};
use paddock_flags::values::{parse_duration, parse_variant, whole_seconds};
use paddock_protocol::{
    KeyId, Name, TokenId,
    api::{CreateToken, Scope, ServerInfo, SshKey, Token, wire_name},
};

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Let a key log in as you, or as another user
    Add {
        /// The public key, such as ~/.ssh/id_ed25519.pub
        file: PathBuf,
        /// An admin may add someone else's key, which is all that they need for SSH
        #[arg(long)]
        user: Option<Name>,
    },
    /// Print the gateway's host key, as a line for ~/.ssh/known_hosts
    Host,
    /// List keys
    Ls {
        /// An admin may name someone else
        #[arg(long)]
        user: Option<Name>,
    },
    /// Show a key
    Show {
        /// The key, from `paddock key ls`
        id: KeyId,
        /// An admin may name someone else
        #[arg(long)]
        user: Option<Name>,
    },
    /// Remove a key
    Rm {
        /// The key, from `paddock key ls`
        id: KeyId,
    },
}

impl KeyCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let list = async |user| client.all::<SshKey>(&["keys"], &[("user", user)]).await;
        let headings = ["ID", "FINGERPRINT", "COMMENT", "ADDED", "EXPIRES", "LAST USED"];
        let row = |key: &SshKey| {
            [
                key.id.to_string(),
                key.fingerprint.clone(),
                key.comment.clone(),
                local_time(key.created_at),
                expiry(key.expires_at),
                last_use(key.last_used_at, key.last_used_from.as_deref()),
            ]
        };
        match self {
            Self::Add { file, user } => {
                let key = add_key(&client, &file, user.clone()).await?;
                if let Some(user) = user {
                    let Gateway { host, port, known_host } = Gateway::of(&client).await?;
                    output::note(&format!(
                        "{user} can now run: ssh -p {port} paddock@{host} help\nThis line in their ~/.ssh/known_hosts identifies the gateway:\n{known_host}"
                    ));
                }
                format.show(&key, |key| output::line(&key.fingerprint))
            }
            Self::Host => {
                format.show(&Gateway::of(&client).await?.known_host, |line| output::line(line))
            }
            Self::Ls { user } => format.list(&list(user).await?, headings, row),
            Self::Show { id, user } => {
                format.find("key", &id.to_string(), &list(user).await?, headings, row)
            }
            Self::Rm { id } => client.delete(&["keys", &id.to_string()]).await,
        }
    }
}

/// The gateway, for someone who has only OpenSSH.
struct Gateway {
    host: String,
    port: u16,
    known_host: String,
}

impl Gateway {
    async fn of(client: &Client) -> Result<Self> {
        let ServerInfo { ssh_port: port, ssh_host_key, public_url, .. } =
            client.get(&["server"]).await?;
        let url = public_url.map_or_else(|| Ok(client.login.url.clone()), |url| url.parse())?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let pattern = if port == 22 { host.clone() } else { format!("[{host}]:{port}") };
        Ok(Self { host, port, known_host: format!("{pattern} {}", ssh_host_key.trim()) })
    }
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make an API key, and print it once
    Create {
        /// What the key is for
        name: Name,
        /// An admin may make a key for someone else
        #[arg(long)]
        user: Option<Name>,
        /// End the key after this long, such as 30d [default: never]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        expires: Option<Duration>,
        /// What the key may do: metrics, own (only the sessions and runs that it makes), read, use (any sessions and
        /// runs) or full
        #[arg(long, default_value = "full", value_parser = parse_variant::<Scope>)]
        scope: Scope,
    },
    /// List API keys
    Ls {
        /// An admin may name someone else
        #[arg(long)]
        user: Option<Name>,
    },
    /// Show an API key
    Show {
        /// The key, from `paddock token ls`
        id: TokenId,
        /// An admin may name someone else
        #[arg(long)]
        user: Option<Name>,
    },
    /// Revoke an API key
    Rm {
        /// The key, from `paddock token ls`
        id: TokenId,
    },
}

impl TokenCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let list = async |user| client.all::<Token>(&["tokens"], &[("user", user)]).await;
        let headings = ["ID", "NAME", "SCOPE", "CREATED", "EXPIRES", "LAST USED"];
        let row = |token: &Token| {
            [
                token.id.to_string(),
                token.name.clone(),
                wire_name(&token.scope),
                local_time(token.created_at),
                expiry(token.expires_at),
                last_use(token.last_used_at, token.last_used_from.as_deref()),
            ]
        };
        match self {
            Self::Create { name, user, expires, scope } => {
                let request = CreateToken {
                    name,
                    user,
                    scope,
                    approve: None,
                    expires_in_seconds: expires.map(whole_seconds),
                };
                let token: Token = client.post(&["tokens"], &request).await?;
                format
                    .show(&token, |token| output::line(token.secret.as_deref().unwrap_or_default()))
            }
            Self::Ls { user } => format.list(&list(user).await?, headings, row),
            Self::Show { id, user } => {
                format.find("token", &id.to_string(), &list(user).await?, headings, row)
            }
            Self::Rm { id } => client.delete(&["tokens", &id.to_string()]).await,
        }
    }
}

fn expiry(time: Option<DateTime<Utc>>) -> String {
    time.map_or("never".to_owned(), local_time)
}

fn last_use(time: Option<DateTime<Utc>>, address: Option<&str>) -> String {
    time.zip(address).map_or("never".to_owned(), |(time, address)| {
        format!("{} from {address}", local_time(time))
    })
}
