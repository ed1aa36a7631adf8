//! `audit --export` and `verify`.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
    saved,
};
use paddock_protocol::api::ServerInfo;
use paddock_text::encoding;
use paddock_trust::chain::{MAX_LINE_BYTES, PublicKey, Verifier};
use reqwest::Method;

#[derive(Args)]
pub struct Verify {
    /// The bundle that `paddock audit --export` wrote
    file: PathBuf,
    /// The key that `paddock audit --public-key` prints, or a file with that key [default: the keys
    /// of the servers that you have exported from]
    #[arg(long, value_name = "KEY|FILE")]
    key: Option<String>,
}

fn known_keys() -> Result<PathBuf> {
    Ok(saved::folder()?.join("audit-keys"))
}

/// The bundle is kept even if it does not verify, since it is then the evidence.
pub async fn export(
    client: &Client,
    session: Option<String>,
    file: &Path,
    format: Format,
) -> Result<()> {
    let key = client.get::<ServerInfo>(&["server"]).await?.audit_key;
    client
        .download(
            client.request(Method::GET, &["events", "export"]).query(&[("session", session)]),
            file,
        )
        .await?;
    let known = fs::read_to_string(known_keys()?).unwrap_or_default();
    if !known.contains(&key) {
        saved::write_private(&known_keys()?, &format!("{known}{key}\n"))?;
    }
    Verify { file: file.to_owned(), key: Some(key) }.run(format)
}

impl Verify {
    pub fn run(self, format: Format) -> Result<()> {
        let mut verifier = Verifier::new(self.keys()?);
        let name = self.file.display();
        let mut reader =
            BufReader::new(File::open(&self.file).with_context(|| format!("cannot read {name}"))?);
        let mut line = Vec::new();
        let fails = |fault| anyhow!("{name} does not verify: {fault}");
        while reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
            verifier.feed(&line).map_err(fails)?;
            line.clear();
        }
        format.show(&verifier.finish().map_err(fails)?, |found| {
            let trail = if found.trail.is_nil() {
                "administration".to_owned()
            } else {
                format!("the session {}", found.trail)
            };
            let exported = found.exported_at.map(output::local_time).unwrap_or_default();
            output::line(&format!(
                "{name} is the trail of {trail}, unchanged since it was exported at {exported}."
            ));
            let wait = humantime::format_duration(Duration::from_secs(
                found.longest_unsigned_seconds.unsigned_abs(),
            ));
            output::table(
                [
                    ("events", found.events.to_string()),
                    ("removed by retention", found.pruned.to_string()),
                    ("gaps", found.gaps.to_string()),
                    ("recordings", found.recordings.to_string()),
                    ("longest wait for a signature", wait.to_string()),
                ]
                .map(|(label, value)| [label.to_owned(), value]),
            );
        })
    }

    fn keys(&self) -> Result<Vec<PublicKey>> {
        let text = match &self.key {
            Some(key) if !Path::new(key).exists() => key.clone(),
            Some(file) => encoding::decode(&fs::read(file)?).context("the key is not text")?,
            None => fs::read_to_string(known_keys()?).unwrap_or_default(),
        };
        ensure!(
            !text.trim().is_empty(),
            "there is no key to trust. Pass --key, with what `paddock audit --public-key` prints"
        );
        text.split_whitespace().map(|key| key.parse().map_err(|error| anyhow!("{error}"))).collect()
    }
}
