//! `profile`, `prices` and `webhook`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{Document, SetDocument, SetWebhook, Webhook, WebhookFormat, wire_name},
    secret::SecretValue,
};

use crate::commands::{
    InTeam,
    input::{read_secret, read_text},
};

#[derive(Subcommand)]
pub enum ProfileCommand {
    /// List the agents that runs can use
    Ls,
    /// Print a profile, to edit it
    Show {
        /// The profile's name, such as claude
        name: Name,
    },
    /// Add or replace a profile
    Set {
        /// The profile's name, which `--agent` takes
        name: Name,
        /// The TOML file to read
        file: PathBuf,
    },
    /// Delete a profile, or go back to the one that is built in
    Rm {
        /// The profile's name
        name: Name,
    },
}

#[derive(Subcommand)]
pub enum PricesCommand {
    /// Print the price table, to edit it
    Show,
    /// Replace the price table, for runs that start from now on
    Set {
        /// The TOML file to read
        file: PathBuf,
    },
    /// Go back to the one that is built in
    Rm,
    /// Show or set the price of models that the table lacks. A report says when that price was used
    Fallback {
        /// Dollars for a million tokens of input, cached or not
        #[arg(long, value_name = "USD", requires = "output")]
        input: Option<f64>,
        /// Dollars for a million tokens of output
        #[arg(long, value_name = "USD", requires = "input")]
        output: Option<f64>,
        /// Refuse such models under a budget again
        #[arg(long, conflicts_with_all = ["input", "output"])]
        remove: bool,
    },
}

#[derive(Subcommand)]
pub enum WebhookCommand {
    /// Add or replace a webhook, and print the secret that signs it
    Set {
        /// The webhook's name
        name: Name,
        /// Where deliveries go [default: from standard input or a hidden prompt]
        url: Option<String>,
        /// Send what Slack's incoming webhooks take
        #[arg(long)]
        slack: bool,
    },
    /// List webhooks, and how their deliveries are going
    Ls,
    /// Show a webhook
    Show {
        /// The webhook's name
        name: Name,
    },
    /// Delete a webhook
    Rm {
        /// The webhook's name
        name: Name,
    },
}

async fn show(client: &Client, path: &[&str], format: Format) -> Result<()> {
    format.show(&client.get::<Document>(path).await?, |document| {
        document.source.lines().for_each(output::code_line)
    })
}

impl InTeam<ProfileCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        match command {
            ProfileCommand::Ls => format.list(
                &client.all(&["profiles"], &()).await?,
                ["NAME", "FROM"],
                |profile: &Document| {
                    [
                        profile.name.clone(),
                        if profile.built_in { "Paddock" } else { "the team" }.to_owned(),
                    ]
                },
            ),
            ProfileCommand::Show { name } => {
                show(&client, &["profiles", name.as_str()], format).await
            }
            ProfileCommand::Set { name, file } => {
                client
                    .replace(
                        &["profiles", name.as_str()],
                        &SetDocument { source: read_text(&file)? },
                    )
                    .await
            }
            ProfileCommand::Rm { name } => client.delete(&["profiles", name.as_str()]).await,
        }
    }
}

impl InTeam<PricesCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        match command {
            PricesCommand::Show => show(&client, &["prices"], format).await,
            PricesCommand::Set { file } => {
                client.replace(&["prices"], &SetDocument { source: read_text(&file)? }).await
            }
            PricesCommand::Rm => client.delete(&["prices"]).await,
            PricesCommand::Fallback { input, output, remove } => {
                let path = ["prices", "fallback"];
                match input.zip(output) {
                    Some((input, output)) => {
                        let source = format!("input = {input}\noutput = {output}\n");
                        client.replace(&path, &SetDocument { source }).await
                    }
                    None if remove => client.delete(&path).await,
                    None => show(&client, &path, format).await,
                }
            }
        }
    }
}

impl InTeam<WebhookCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        let list = async || client.all::<Webhook>(&["webhooks"], &()).await;
        let headings = ["NAME", "TO", "FORMAT", "PENDING", "LAST ERROR"];
        let row = |webhook: &Webhook| {
            [
                webhook.name.clone(),
                webhook.destination.clone(),
                wire_name(&webhook.format),
                webhook.pending.to_string(),
                webhook.error.clone().unwrap_or_default(),
            ]
        };
        match command {
            WebhookCommand::Set { name, url, slack } => {
                let url = SecretValue::new(url.map_or_else(|| read_secret("URL: "), Ok)?);
                let request = SetWebhook {
                    url,
                    format: if slack { WebhookFormat::Slack } else { WebhookFormat::Json },
                };
                let webhook: Webhook = client.put(&["webhooks", name.as_str()], &request).await?;
                format.show(&webhook, |webhook| {
                    output::line(webhook.signing_secret.as_deref().unwrap_or_default())
                })
            }
            WebhookCommand::Ls => format.list(&list().await?, headings, row),
            WebhookCommand::Show { name } => {
                format.find("webhook", name.as_str(), &list().await?, headings, row)
            }
            WebhookCommand::Rm { name } => client.delete(&["webhooks", name.as_str()]).await,
        }
    }
}
