//! `orphan`.

use anyhow::Result;
use clap::Subcommand;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::{self, Format},
};
use paddock_protocol::api::{Orphans, RemoveOrphans};
use paddock_text::rounded_size;
use reqwest::Method;

#[derive(Subcommand)]
pub enum OrphanCommand {
    /// List the objects, snapshots and volumes that the database does not know
    Ls,
    /// Delete orphans for good
    Rm {
        /// Their names, as `ls` gives them
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl OrphanCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        match self {
            Self::Ls => {
                let request = client.request(Method::GET, &["orphans"]).timeout(WAIT_LIMIT);
                let Orphans { items, count, silent_hosts, .. } = client.fetch(request).await?;
                if count > items.len() as u64 {
                    output::note(&format!("These are the oldest {} of {count}.", items.len()));
                }
                for host in silent_hosts {
                    output::note(&format!("The host {host} did not answer, and may have more."));
                }
                format.list(&items, ["NAME", "SIZE", "WRITTEN"], |orphan| {
                    [
                        orphan.name.clone(),
                        rounded_size(orphan.bytes),
                        output::local_time(orphan.modified_at),
                    ]
                })
            }
            Self::Rm { names } => {
                let request =
                    client.request(Method::POST, &["orphans", "remove"]).timeout(WAIT_LIMIT);
                client.send(request.json(&RemoveOrphans { names })).await.map(drop)
            }
        }
    }
}
