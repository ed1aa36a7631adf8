//! `server-key`.

use anyhow::Result;
use clap::Subcommand;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_flags::values::parse_variant;
use paddock_protocol::api::{RotatedKey, ServerKey, wire_name};

#[derive(Subcommand)]
pub enum ServerKeyCommand {
    /// Replace a key at once, with no restart
    Rotate {
        /// The key: audit, jwt or ssh
        #[arg(value_parser = parse_variant::<ServerKey>)]
        key: ServerKey,
    },
}

impl ServerKeyCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let Self::Rotate { key } = self;
        let path = ["server-keys", &wire_name(&key), "rotate"];
        let rotated: RotatedKey = Client::logged_in()?.post(&path, &()).await?;
        format.show(&rotated, |RotatedKey { file, other_servers }| {
            output::line(match key {
                ServerKey::Audit => "The audit key is replaced. Keep what `paddock audit --public-key` prints now, which also checks old trails.",
                ServerKey::Jwt => "The JWT key is replaced. Short-lived tokens, links to previews and E2B's access tokens have ended.",
                ServerKey::Ssh => "The SSH host key is replaced. Each user runs `paddock ssh-config`, or takes the line that `paddock key host` prints.",
            });
            for server in other_servers {
                output::line(&format!("Now copy {file} to the server {server}."));
            }
        })
    }
}
