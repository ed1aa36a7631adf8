//! `artifacts`.

use std::{fs::File, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use paddock_client::output::{self, Format};
use paddock_protocol::{api::RunState, copied::Copied};
use reqwest::Method;

use super::find;
use crate::commands::{completion, cp::unpack::unpack};

#[derive(Args)]
pub struct Artifacts {
    /// The run's name
    #[arg(add = completion::runs())]
    name: String,
    /// Copy the files to this folder, under their paths in the repository [default: only list them]
    folder: Option<PathBuf>,
}

impl Artifacts {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, run) = find(&self.name).await?;
        for warning in run.warnings.iter().filter(|warning| warning.code == "artifacts_missing") {
            output::note(&format!("paddock: {}", warning.text));
        }
        let Some(folder) = self.folder else {
            if run.artifacts.is_empty() && !format.json {
                let hint = match run.state {
                    RunState::Ended => "`paddock run --artifact GLOB` keeps files.",
                    _ => "Files are kept once the agent has ended.",
                };
                output::note(&format!("{} has no artifacts. {hint}", run.name));
                return Ok(());
            }
            return format.list(&run.artifacts, ["PATH", "BYTES", "FROM"], |file| {
                let from = if file.is_from_check { "the check" } else { "the run" };
                [file.path.clone(), file.bytes.to_string(), from.to_owned()]
            });
        };
        let scratch = tempfile::tempdir()?;
        let archive = scratch.path().join("artifacts.tar");
        client
            .download(
                client.request(Method::GET, &["runs", &run.id.to_string(), "artifacts"]),
                &archive,
            )
            .await?;
        let cannot_write = || format!("cannot write to {}", folder.display());
        std::fs::create_dir_all(&folder).with_context(cannot_write)?;
        unpack(File::open(archive)?, &folder, 0o755, &mut Copied::default(), Default::default())
            .with_context(cannot_write)?;
        format.show(&run.artifacts, |files| {
            files.iter().for_each(|file| output::line(&folder.join(&file.path).to_string_lossy()))
        })
    }
}
