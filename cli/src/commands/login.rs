//! `login` and `dashboard`.

use std::{
    io::IsTerminal,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Format, Progress},
    saved,
};
use paddock_protocol::api::{ProblemCode, User};
use paddock_trust::tls::Fingerprint;
use sha2::{Digest, Sha256};
use url::Url;
use uuid::Uuid;

use super::input::read_secret;

const APPROVAL_LIMIT: Duration = Duration::from_secs(600);
const APPROVAL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(
    after_help = "An API key in PADDOCK_TOKEN or on standard input is used instead of the browser."
)]
pub struct Login {
    /// The server's address, such as https://paddock.example.com:7420
    #[arg(value_parser = saved::parse_url)]
    url: Url,
    /// Trust this certificate and no other. For a server without one from a public CA
    #[arg(long, env = "PADDOCK_FINGERPRINT")]
    fingerprint: Option<Fingerprint>,
    /// Use the browser even without a terminal
    #[arg(long, conflicts_with = "key")]
    browser: bool,
    /// Ask for an API key at a hidden prompt
    #[arg(long)]
    key: bool,
}

impl Login {
    pub async fn run(self) -> Result<()> {
        let connect = |token| {
            Client::new(saved::Login {
                url: self.url.clone(),
                token,
                fingerprint: self.fingerprint,
            })
        };
        let client = match saved::variable("PADDOCK_TOKEN").filter(|_| !self.browser && !self.key) {
            Some(token) => connect(token)?,
            None if self.browser || (!self.key && std::io::stdin().is_terminal()) => {
                wait_for_approval(connect(format!(
                    "pdk_{}{}",
                    Uuid::new_v4().simple(),
                    Uuid::new_v4().simple()
                ))?)
                .await?
            }
            None => connect(
                read_secret("API key: ")
                    .context("`paddock token create` makes an API key, and --browser needs none")?,
            )?,
        };
        let user: User = client.get(&["me"]).await?;
        client.login.save()?;
        output::note(&format!(
            "Logged in to {} as {}. Run `paddock ssh-config` to set up SSH.",
            self.url, user.name
        ));
        Ok(())
    }
}

/// The key is made here, and only its hash goes through the browser.
async fn wait_for_approval(client: Client) -> Result<Client> {
    let hash = hex::encode(Sha256::digest(&client.login.token));
    let approval = async {
        loop {
            match client.get::<User>(&["me"]).await {
                Err(error) if problem_code(&error) == Some(ProblemCode::Unauthenticated) => {
                    tokio::time::sleep(APPROVAL_INTERVAL).await
                }
                answer => return answer,
            }
        }
    };
    client.get::<serde_json::Value>(&["openapi.json"]).await?;
    let link = client.login.url.join(&format!("/approve/{hash}"))?;
    output::note(&format!("Open {link}\nand check that it shows the code {}.", &hash[..8]));
    open(&link);
    let in_time = async {
        tokio::time::timeout(APPROVAL_LIMIT, approval)
            .await
            .context("nobody approved it in ten minutes")?
    };
    Progress::around("Waiting for your approval", in_time).await?;
    Ok(client)
}

pub async fn dashboard(format: Format) -> Result<()> {
    let link = Client::logged_in()?.sign_in_link().await?;
    open(&link);
    format.show(&link, |link| output::line(link.as_str()))
}

/// The link is printed too, so a browser that fails to open does no harm.
fn open(link: &Url) {
    if std::io::stdout().is_terminal() && ["http", "https"].contains(&link.scheme()) {
        let mut opener = Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
        let _ = opener
            .arg(link.as_str())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
    }
}
