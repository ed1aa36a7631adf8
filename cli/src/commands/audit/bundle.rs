//! `audit --export` and `verify`.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::api::ExportFilter;
use paddock_text::otlp;
use paddock_trust::{
    bundle::Reader,
    chain::{Anchors, MAX_LINE_BYTES, Selection, Verified},
};
use reqwest::Method;

use super::{keys, receipt};

#[derive(Args)]
pub struct Verify {
    /// What `paddock audit --export` or `paddock receipt` wrote
    file: PathBuf,
    /// The key that `paddock audit --public-key` prints, or a file with that key [default: the keys
    /// of the servers that you have had a bundle or a receipt from]
    #[arg(long, value_name = "KEY|FILE")]
    key: Option<String>,
    /// Fail unless the receipt is for this commit, given by its whole id
    #[arg(long, value_name = "ID")]
    commit: Option<String>,
    /// Also compare with the signed heads that a sink was sent. FILE has OTLP's JSON, one request on each line
    #[arg(long, value_name = "FILE")]
    heads: Option<PathBuf>,
}

/// The bundle is kept even if it does not verify, since it is then the evidence.
pub async fn export(
    client: &Client,
    filter: &ExportFilter,
    file: &Path,
    format: Format,
) -> Result<()> {
    let keys = keys::of_server(client).await?;
    client.download(client.request(Method::GET, &["events", "export"]).query(filter), file).await?;
    keys::remember(&keys)?;
    Verify { file: file.to_owned(), key: Some(keys), commit: None, heads: None }.run(format)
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
        let keys = keys::trusted(self.key.as_deref())?;
        // A pipe can be read only once, and is taken for a bundle.
        if let Some(receipt) =
            self.file.is_file().then(|| receipt::read(&self.file)).transpose()?.flatten()
        {
            ensure!(
                self.heads.is_none(),
                "`--heads` is for an exported trail, and this is a receipt"
            );
            return receipt::verify(&self.file, &receipt, &keys, self.commit.as_deref(), format);
        }
        ensure!(
            self.commit.is_none(),
            "{} is not a receipt, which `--commit` is for",
            self.file.display()
        );
        let mut anchors = Anchors::new(keys);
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
}
