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
use paddock_protocol::{
    KeyId, Name, TokenId,
    api::{CreateToken, Scope, SshKey, Token, wire_name},
};

use super::arguments::{parse_duration, parse_variant, whole_seconds};

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Let a key log in as you
    Add {
        /// The public key, such as ~/.ssh/id_ed25519.pub
        file: PathBuf,
    },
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
        let headings = ["ID", "FINGERPRINT", "COMMENT", "ADDED", "EXPIRES"];
        let row = |key: &SshKey| {
            [
                key.id.to_string(),
                key.fingerprint.clone(),
                key.comment.clone(),
                local_time(key.created_at),
                expiry(key.expires_at),
            ]
        };
        match self {
            Self::Add { file } => {
                format.show(&add_key(&client, &file).await?, |key| output::line(&key.fingerprint))
            }
            Self::Ls { user } => format.list(&list(user).await?, headings, row),
            Self::Show { id, user } => {
                format.find("key", &id.to_string(), &list(user).await?, headings, row)
            }
            Self::Rm { id } => client.delete(&["keys", &id.to_string()]).await,
        }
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
        /// What the key may do: read, use (sessions and runs) or full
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
        let headings = ["ID", "NAME", "SCOPE", "CREATED", "EXPIRES"];
        let row = |token: &Token| {
            [
                token.id.to_string(),
                token.name.clone(),
                wire_name(&token.scope),
                local_time(token.created_at),
                expiry(token.expires_at),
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
