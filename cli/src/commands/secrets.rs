//! `secret`.

use anyhow::Result;
use clap::{Args, Subcommand};
use paddock_client::{
    api::Precondition,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{ChangeAccess, KeyRotation, Secret, SetSecret},
    policy::Rule,
    secret::{Place, SecretValue},
};
use reqwest::Method;

use super::{InTeam, access, completion, input::read_secret, join_words};

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Create or replace a secret, with its value from standard input or a hidden prompt
    Set(Set),
    /// List secrets
    Ls,
    /// Show where a secret goes. Its value cannot be read
    Show {
        /// The secret's name
        name: Name,
    },
    /// Delete a secret, and revoke it from every session
    Rm {
        /// The secret's name
        name: Name,
    },
    /// Give secrets to a session that exists
    Grant(Grants),
    /// Take secrets from a session
    Revoke(Grants),
    /// Encrypt all secrets under a new key
    RotateKey,
}

#[derive(Args)]
#[command(
    after_help = "anthropic, openai, gemini, openrouter, bedrock, github, gitlab, gitea and forgejo need no options, and nor does a secret that exists. azure-openai and a forge that you host need only --to."
)]
pub struct Set {
    /// The secret's name
    name: Name,
    /// A destination that gets the real value
    #[arg(long, value_name = "RULE")]
    to: Vec<Rule>,
    /// A variable that holds the placeholder
    #[arg(long, value_name = "VAR")]
    env: Vec<String>,
    /// The header that the value goes in [default: Authorization]
    #[arg(long, group = "place")]
    header: Option<String>,
    /// The query parameter that the value goes in
    #[arg(long, group = "place", value_name = "PARAMETER")]
    query: Option<String>,
    /// The value is ACCESS_KEY_ID:SECRET_ACCESS_KEY[:SESSION_TOKEN], and requests are signed again
    /// with it
    #[arg(long, group = "place")]
    aws: bool,
    /// Refuse if the secret exists
    #[arg(long)]
    new: bool,
}

#[derive(Args)]
pub struct Grants {
    /// The session's name
    #[arg(add = completion::sessions())]
    session: String,
    /// The secrets' names
    #[arg(required = true, value_name = "SECRET")]
    secrets: Vec<Name>,
}

impl InTeam<SecretCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        let headings = ["NAME", "VARIABLES", "TO", "IN", "SET"];
        let row = |secret: &Secret| {
            [
                secret.name.clone(),
                secret.env.join(" "),
                join_words(&secret.to),
                secret.place.to_string(),
                output::local_time(secret.updated_at),
            ]
        };
        match command {
            SecretCommand::Set(Set { name, to, env, header, query, aws, new }) => {
                let place = header
                    .map(Place::Header)
                    .or(query.map(Place::Query))
                    .or(aws.then_some(Place::Aws));
                let value = SecretValue::new(read_secret(&format!("Value of {name}: "))?);
                let path = ["secrets", name.as_str()];
                let request = client.request_if(Precondition::absent_if(new), Method::PUT, &path);
                let saved =
                    client.fetch(request.json(&SetSecret { value, to, env, place })).await?;
                format.one(&saved, headings, row)
            }
            SecretCommand::Ls => format.list(&client.all(&["secrets"], &()).await?, headings, row),
            SecretCommand::Show { name } => {
                format.one(&client.get(&["secrets", name.as_str()]).await?, headings, row)
            }
            SecretCommand::Rm { name } => client.delete(&["secrets", name.as_str()]).await,
            SecretCommand::Grant(Grants { session, secrets }) => {
                access::change(
                    &session,
                    ChangeAccess { grant: secrets, ..ChangeAccess::default() },
                    format,
                )
                .await
            }
            SecretCommand::Revoke(Grants { session, secrets }) => {
                access::change(
                    &session,
                    ChangeAccess { revoke: secrets, ..ChangeAccess::default() },
                    format,
                )
                .await
            }
            SecretCommand::RotateKey => {
                let rotation: KeyRotation = client.post(&["secret-keys"], &()).await?;
                format.show(&rotation, |rotation| {
                    output::line(&format!("{} secrets are under the new key.", rotation.secrets))
                })
            }
        }
    }
}
