//! `pool`.

use anyhow::{Result, ensure};
use clap::Subcommand;
use paddock_client::output::Format;
use paddock_flags::Size;
use paddock_protocol::{
    Name,
    api::{Pool, Resize, SetPool},
};

use super::InTeam;

#[derive(Subcommand)]
pub enum PoolCommand {
    /// Keep this many sessions of a template and size running, for `create` to take
    Set {
        /// The template's name
        template: Name,
        /// How many sessions to keep ready. With 0, the pool is removed
        count: u32,
        #[command(flatten)]
        size: Size,
    },
    /// List pools
    Ls,
    /// Show a template's pools
    Show {
        /// The template's name
        template: Name,
    },
    /// Remove a template's pools, of every size
    Rm {
        /// The template's name
        template: Name,
    },
}

impl InTeam<PoolCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        let set = async |template: &Name, count, Resize { cpus, memory_mib, disk_mib }| {
            let request = SetPool { template: template.clone(), count, cpus, memory_mib, disk_mib };
            client.replace(&["pools"], &request).await
        };
        let mut pools: Vec<Pool> = client.all(&["pools"], &()).await?;
        if let PoolCommand::Show { template } | PoolCommand::Rm { template } = &command {
            pools.retain(|pool| pool.template == template.as_str());
            ensure!(!pools.is_empty(), "{template} has no pool. `paddock pool ls` lists yours");
        }
        match command {
            PoolCommand::Set { template, count, size } => set(&template, count, size.into()).await,
            PoolCommand::Ls | PoolCommand::Show { .. } => {
                format.list(&pools, ["TEMPLATE", "SIZE", "READY", "PROBLEM"], |pool| {
                    let ready = format!("{}/{}", pool.ready, pool.count);
                    [
                        pool.template.clone(),
                        pool.size.to_string(),
                        ready,
                        pool.error.clone().unwrap_or_default(),
                    ]
                })
            }
            PoolCommand::Rm { template } => {
                for pool in pools {
                    set(&template, 0, pool.size.into()).await?;
                }
                Ok(())
            }
        }
    }
}
