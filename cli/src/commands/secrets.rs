//! `secret`.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use paddock_client::{
    api::Precondition,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{ChangeAccess, Issuer, KeyRotation, Secret, SecretDetails, SetGrantors, SetSecret},
    policy::Rule,
    secret::{Place, SecretValue},
};
use reqwest::Method;

use super::{
    InTeam, access, completion,
    input::{can_ask, read_secret},
    join_words,
};

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Create or replace a secret, with its value from standard input or a hidden prompt
    Set(Set),
    /// List secrets
    Ls,
    /// Show where a secret goes, who made it, and which sessions hold it. Its value cannot be read
    Show {
        /// The secret's name
        name: Name,
        /// Show the team's secret, though you have a personal one of that name
        #[arg(long)]
        shared: bool,
    },
    /// Delete a secret, and revoke it from every session
    Rm {
        /// The secret's name
        name: Name,
        /// Delete the team's secret, though you have a personal one of that name
        #[arg(long)]
        shared: bool,
    },
    /// Let only these users, and the team's owners, grant one of the team's secrets
    Limit {
        /// The secret's name
        name: Name,
        /// The users [default: none but the owners]
        #[arg(value_name = "USER")]
        users: Vec<Name>,
    },
    /// Let every member grant a secret again
    Unlimit {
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
    /// The value is this GitHub App's private key. Sessions get its installation tokens, narrowed to their repositories
    #[arg(long, value_name = "ID", conflicts_with_all = ["oauth", "aws"])]
    github_app: Option<String>,
    /// The value is an OAuth client's secret. Sessions get tokens from this endpoint, by client credentials
    #[arg(long, value_name = "TOKEN-URL", requires = "client_id", conflicts_with = "aws")]
    oauth: Option<String>,
    /// The OAuth client's id
    #[arg(long, value_name = "ID", requires = "oauth")]
    client_id: Option<String>,
    /// The scopes to ask the token endpoint for, separated by spaces
    #[arg(long, requires = "oauth")]
    scope: Option<String>,
    /// Refuse if the secret exists
    #[arg(long)]
    new: bool,
    /// Keep the secret to yourself. A session that gets it becomes private, and the secret goes when you leave
    #[arg(long)]
    personal: bool,
    /// Set the team's secret, though you have a personal one of that name
    #[arg(long, conflicts_with = "personal")]
    shared: bool,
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
        let headings = ["NAME", "VARIABLES", "TO", "IN", "SET", "CREATOR", "GRANTED BY"];
        let row = |secret: &Secret| {
            [
                secret.name.clone(),
                secret.env.join(" "),
                join_words(&secret.to),
                secret.place.to_string(),
                output::local_time(secret.updated_at),
                secret.creator.clone(),
                paddock_text::grantors(secret),
            ]
        };
        match command {
            SecretCommand::Set(Set {
                name,
                to,
                env,
                header,
                query,
                aws,
                new,
                github_app,
                oauth,
                client_id,
                scope,
                personal,
                shared,
            }) => {
                let personal = (personal || shared).then_some(personal);
                let place = header
                    .map(Place::Header)
                    .or(query.map(Place::Query))
                    .or(aws.then_some(Place::Aws));
                ensure!(
                    github_app.is_none() || !can_ask(),
                    "a private key has several lines. Give it on standard input, with `< KEY.pem`"
                );
                let client_credentials = oauth.zip(client_id).map(|(url, id)| Issuer::Oauth {
                    token_url: url.trim().to_owned(),
                    client_id: id.trim().to_owned(),
                    scope,
                });
                let issuer = github_app
                    .map(|id| Issuer::GithubApp { id: id.trim().to_owned() })
                    .or(client_credentials);
                let value = SecretValue::new(read_secret(&format!("Value of {name}: "))?);
                let path = ["secrets", name.as_str()];
                let request = client.request_if(Precondition::absent_if(new), Method::PUT, &path);
                let saved = client
                    .fetch(request.json(&SetSecret { value, to, env, place, personal, issuer }))
                    .await?;
                renewal_error(&saved).iter().for_each(|error| output::note(error));
                format.one(&saved, headings, row)
            }
            SecretCommand::Ls => {
                let all: Vec<Secret> = client.all(&["secrets"], &()).await?;
                all.iter().filter_map(renewal_error).for_each(|error| output::note(&error));
                format.list(&all, headings, row)
            }
            SecretCommand::Show { name, shared } => {
                let request = client.request(Method::GET, &["secrets", name.as_str()]);
                let details =
                    client.fetch(request.query(&[("personal", shared.then_some(false))])).await?;
                format.show(&details, |details: &SecretDetails| {
                    output::table([headings.map(String::from), row(&details.secret)]);
                    print_issuer(&details.secret);
                    print_holders(details);
                })
            }
            SecretCommand::Rm { name, shared } => {
                let request = client.request(Method::DELETE, &["secrets", name.as_str()]);
                client.send(request.query(&[("personal", shared.then_some(false))])).await.map(drop)
            }
            SecretCommand::Limit { name, users } => {
                let request = SetGrantors { users: Some(users) };
                format.one(
                    &client.put(&["secrets", name.as_str(), "grantors"], &request).await?,
                    headings,
                    row,
                )
            }
            SecretCommand::Unlimit { name } => {
                let request = SetGrantors { users: None };
                format.one(
                    &client.put(&["secrets", name.as_str(), "grantors"], &request).await?,
                    headings,
                    row,
                )
            }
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

fn print_issuer(secret: &Secret) {
    let source = match &secret.issuer {
        Some(Issuer::GithubApp { id }) => format!("the GitHub App {id}"),
        Some(Issuer::Oauth { token_url, client_id, scope }) => {
            let scope = scope.as_ref().map(|scope| format!(", with the scope {scope}"));
            format!("{token_url}, as the client {client_id}{}", scope.unwrap_or_default())
        }
        None => return,
    };
    output::line("");
    output::line(&format!("The server keeps the key, and renews tokens from {source}"));
    renewal_error(secret).iter().for_each(|error| output::line(error));
}

fn renewal_error(secret: &Secret) -> Option<String> {
    Some(format!(
        "The last try to get a token for {} failed: {}",
        secret.name,
        secret.renewal_error.as_ref()?
    ))
}

fn print_holders(SecretDetails { holders, hidden_holders, .. }: &SecretDetails) {
    output::line("");
    if holders.is_empty() && *hidden_holders == 0 {
        return output::line("No session holds the secret.");
    }
    let rows = holders.iter().map(|holder| [holder.name.clone(), holder.owner.clone()]);
    output::table(std::iter::once(["HELD BY", "OWNER"].map(String::from)).chain(rows));
    if *hidden_holders > 0 {
        output::line(&format!("Sessions that hold it and are hidden from you: {hidden_holders}"));
    }
}
