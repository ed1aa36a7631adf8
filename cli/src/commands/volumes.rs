//! `volume`.

use anyhow::Result;
use clap::Subcommand;
use paddock_client::output::{self, Format};
use paddock_protocol::{
    Mebibytes, Name,
    api::{CreateVolume, Volume},
};

use super::InTeam;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make an empty volume, for `paddock create --volume`
    Create {
        /// The new volume's name
        name: Name,
        /// The volume's size, such as 50G
        #[arg(long, default_value = "10G")]
        size: Mebibytes,
    },
    /// List volumes
    Ls,
    /// Show a volume
    Show {
        /// The volume's name
        name: Name,
    },
    /// Delete a volume and all that is on it
    Rm {
        /// The volume's name
        name: Name,
    },
}

impl InTeam<VolumeCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        let headings = ["NAME", "SIZE", "SESSION", "HOST", "CREATED"];
        let row = |volume: &Volume| {
            let session = volume.session.clone().unwrap_or("-".to_owned());
            [
                volume.name.clone(),
                volume.size_mib.to_string(),
                session,
                volume.host.clone(),
                output::local_time(volume.created_at),
            ]
        };
        match command {
            VolumeCommand::Create { name, size } => {
                let volume: Volume =
                    client.post(&["volumes"], &CreateVolume { name, size_mib: size }).await?;
                format.show(&volume, |volume| output::line(&volume.name))
            }
            VolumeCommand::Ls => format.list(&client.all(&["volumes"], &()).await?, headings, row),
            VolumeCommand::Show { name } => {
                format.one(&client.get(&["volumes", name.as_str()]).await?, headings, row)
            }
            VolumeCommand::Rm { name } => client.delete(&["volumes", name.as_str()]).await,
        }
    }
}
