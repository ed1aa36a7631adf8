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
use paddock_protocol::api::{ExportFilter, ServerInfo};
use paddock_text::{encoding, otlp};
use paddock_trust::{
    bundle::Reader,
    chain::{Anchors, MAX_LINE_BYTES, PublicKey, Selection, Verified},
};
use reqwest::Method;

#[derive(Args)]
pub struct Verify {
    /// The bundle that `paddock audit --export` wrote
    file: PathBuf,
    /// The key that `paddock audit --public-key` prints, or a file with that key [default: the keys
    /// of the servers that you have exported from]
    #[arg(long, value_name = "KEY|FILE")]
    key: Option<String>,
    /// Also compare with the signed heads that a sink was sent. FILE has OTLP's JSON, one request on each line
    #[arg(long, value_name = "FILE")]
    heads: Option<PathBuf>,
}

/// The server's audit key and its retired ones, a line each.
pub async fn public_keys(client: &Client) -> Result<String> {
    let server: ServerInfo = client.get(&["server"]).await?;
    Ok([vec![server.audit_key], server.retired_audit_keys].concat().join("\n"))
}

fn known_keys() -> Result<PathBuf> {
    Ok(saved::folder()?.join("audit-keys"))
}

/// The bundle is kept even if it does not verify, since it is then the evidence.
pub async fn export(
    client: &Client,
    filter: &ExportFilter,
    file: &Path,
    format: Format,
) -> Result<()> {
    let keys = public_keys(client).await?;
    client.download(client.request(Method::GET, &["events", "export"]).query(filter), file).await?;
    let known = fs::read_to_string(known_keys()?).unwrap_or_default();
    let new = String::from_iter(
        keys.lines().filter(|key| !known.contains(key)).map(|key| format!("{key}\n")),
    );
    if !new.is_empty() {
        saved::write_private(&known_keys()?, &(known + &new))?;
    }
    Verify { file: file.to_owned(), key: Some(keys), heads: None }.run(format)
}

fn for_each_line(file: &Path, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let opened = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
    let mut reader = BufReader::new(opened);
    let mut line = Vec::new();
    while reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
        take(&line)?;
        line.clear();
    }
    Ok(())
}

fn add_heads(anchors: &mut Anchors, file: &Path) -> Result<()> {
    let added = for_each_line(file, |line| {
        let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii();
        if line.is_empty() {
            return Ok(());
        }
        let request = serde_json::from_slice(line).context("a line is not JSON")?;
        otlp::heads_in(&request).try_for_each(|head| {
            anchors.add_head(serde_json::from_value(head)?).map_err(anyhow::Error::msg)
        })
    });
    added.with_context(|| format!("cannot use the heads in {}", file.display()))
}

fn contents(found: &Verified) -> String {
    let trail_of = |id: uuid::Uuid| match id.is_nil() {
        true => "the trail of administration".to_owned(),
        false => format!("the trail of the session {id}"),
    };
    let Some(Selection { team, session, since, until }) = &found.collection else {
        return trail_of(found.trail.unwrap_or_default());
    };
    let whose =
        team.as_ref().map(|team| format!("the trail of the team {team}")).or(session.map(trail_of));
    let bound = |word, time: &Option<_>| {
        time.map_or(String::new(), |time| format!(" {word} {}", output::local_time(time)))
    };
    format!(
        "{}{}{}",
        whose.as_deref().unwrap_or("every trail"),
        bound("from", since),
        bound("until", until)
    )
}

impl Verify {
    pub fn run(self, format: Format) -> Result<()> {
        let mut anchors = Anchors::new(self.keys()?);
        self.heads.iter().try_for_each(|file| add_heads(&mut anchors, file))?;
        let mut reader = Reader::new(anchors);
        let name = self.file.display();
        let fails = |fault| anyhow!("{name} does not verify: {fault}");
        for_each_line(&self.file, |line| reader.feed(line).map_err(fails))?;
        let found = reader.finish().map_err(fails)?;
        ensure!(
            self.heads.is_none() || found.heads > 0,
            "none of the heads is of an event in {name}, so there is nothing to compare"
        );
        format.show(&found, |found| {
            let contents = contents(found);
            let exported = found.exported_at.map(output::local_time).unwrap_or_default();
            output::line(&format!(
                "{name} is {contents}, unchanged since it was exported at {exported}."
            ));
            let wait = humantime::format_duration(Duration::from_secs(
                found.longest_unsigned_seconds.unsigned_abs(),
            ));
            output::table(
                [
                    ("trails", found.trails.to_string()),
                    ("events", found.events.to_string()),
                    ("removed by retention", found.pruned.to_string()),
                    ("gaps", found.gaps.to_string()),
                    ("recordings", found.recordings.to_string()),
                    ("longest wait for a signature", wait.to_string()),
                    ("heads compared", found.heads.to_string()),
                    ("signed by", found.signed_by.clone()),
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
