//! `audit`.

pub mod bundle;
pub mod collector;
mod keys;
pub mod receipt;
pub mod recordings;
mod summary;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
    retry,
};
use paddock_flags::values::{parse_since, parse_variant};
use paddock_protocol::{
    Name,
    api::{EventFilter, ExportFilter, Session, wire_name},
    event::{Event, Source},
    policy::{Rule, Verdict},
};
use paddock_text::{event, otlp};
use paddock_trust::chain::PublicKey;
use serde_json::Value;
use url::Url;
use uuid::Uuid;

use self::collector::Collector;
use crate::commands::completion;

/// A name that is misspelt must not pass for an all-clear.
const NO_MATCH: &str =
    "No event that you may see matches. Names in filters are not checked, so mind their spelling.";
/// Collectors refuse large requests.
const EVENTS_PER_REQUEST: usize = 100;

#[derive(Args)]
pub struct Audit {
    /// The session [default: all that you may see]
    #[arg(add = completion::sessions())]
    name: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Keep printing events as they arrive
    #[arg(long, short, conflicts_with = "other_view")]
    follow: bool,
    /// Write OpenTelemetry logs as JSON, or with =URL send them to a collector's OTLP/HTTP port
    #[arg(long, value_name = "URL", require_equals = true, conflicts_with = "other_view")]
    otlp: Option<Option<Url>>,
    /// Sum up the sessions concerned, files changed, bytes sent, pushes, secrets used and gaps
    #[arg(long, group = "other_view")]
    summary: bool,
    /// Show commands under those that started them
    #[arg(long, group = "other_view", requires = "name", conflicts_with = "kind")]
    tree: bool,
    /// Write a signed bundle for `paddock verify`, of NAME or --team, and of --since and --until if given. With none
    /// of those, of administration
    #[arg(long, value_name = "FILE", group = "other_view")]
    #[arg(conflicts_with_all = ["kind", "source", "to", "path", "verdict", "text", "secret", "actor", "owner", "key_id", "own"])]
    export: Option<PathBuf>,
    /// Print the key that checks this server's bundles and receipts, and then any retired keys
    #[arg(long, group = "other_view")]
    public_key: bool,
    /// Print those keys as PEM, for tools such as cosign
    #[arg(long, requires = "public_key")]
    pem: bool,
}

#[derive(Args)]
struct Filter {
    /// Only events of this kind: exec, file, socket, system, dns, connect, disconnect, http, git,
    /// model, ssh, api, lifecycle, recording or gap
    #[arg(long)]
    kind: Vec<String>,
    /// Who saw the event: server, host or guest
    #[arg(long, value_parser = parse_variant::<Source>)]
    source: Option<Source>,
    /// Only events from this time on, such as 2h, 18:00, 2026-03-01, or a time in RFC 3339
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<DateTime<Utc>>,
    /// Only events before this time, which is written as for --since
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    until: Option<DateTime<Utc>>,
    /// Only what concerns a destination that this rule covers
    #[arg(long, value_name = "RULE")]
    to: Option<Rule>,
    /// Only files and requests at or under this path. * stands for anything
    #[arg(long)]
    path: Option<String>,
    /// Only events with this verdict: allowed, denied or would_deny
    #[arg(long, value_parser = parse_variant::<Verdict>)]
    verdict: Option<Verdict>,
    /// Only events with this text in them, in any case
    #[arg(long, visible_alias = "grep", allow_hyphen_values = true)]
    text: Option<String>,
    /// Only this team's events
    #[arg(long)]
    team: Option<Name>,
    /// Only the events of this user's sessions
    #[arg(long, value_name = "USER")]
    owner: Option<Name>,
    /// Only what used this secret
    #[arg(long, value_name = "NAME")]
    secret: Option<Name>,
    /// Only what this user did or tried through the API or SSH
    #[arg(long, value_name = "USER")]
    actor: Option<String>,
    /// Only what was done or tried with this key, from `paddock token ls` or `paddock key ls`
    #[arg(long, value_name = "ID")]
    key_id: Option<Uuid>,
    /// Leave out what a fork's parents did before it
    #[arg(long)]
    own: bool,
}

impl Audit {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        if self.public_key {
            let mut keys = keys::of_server(&client).await?;
            if self.pem {
                let parsed = PublicKey::parse_all(&keys).map_err(anyhow::Error::msg)?;
                keys = parsed.iter().map(PublicKey::to_pem).collect();
            }
            return format.show(&keys, |keys| keys.lines().for_each(output::line));
        }
        // Requests name the session by its id from here on, so that a new session of the same name
        // does not take over.
        let session = match &self.name {
            Some(name) => Some(client.get::<Session>(&["sessions", name]).await?.id.to_string()),
            None => None,
        };
        let Filter {
            kind,
            source,
            since,
            until,
            to,
            path,
            verdict,
            text,
            team,
            owner,
            secret,
            actor,
            key_id,
            own,
        } = self.filter;
        ensure!(
            since.zip(until).is_none_or(|(since, until)| since < until),
            "--since is not before --until, so nothing can match"
        );
        if let Some(file) = &self.export {
            return bundle::export(
                &client,
                &ExportFilter { session, team, since, until },
                file,
                format,
            )
            .await;
        }
        let kind = Some(kind.join(",")).filter(|kinds| !kinds.is_empty());
        let own = Some(own);
        let follow = Some(self.follow);
        let filter = EventFilter {
            session,
            own,
            team,
            kind,
            source,
            since,
            until,
            to,
            path,
            verdict,
            text,
            owner,
            secret,
            actor,
            key_id,
            follow,
            cursor: None,
            limit: None,
        };
        if self.summary {
            return summary::show(&client, &filter, format).await;
        } else if self.tree {
            return summary::tree(&client, filter, format).await;
        }

        let collector = self.otlp.clone().flatten().map(|url| Collector::new(url, self.follow));
        let mut collector = collector.transpose()?;
        let mut cursor = None;
        loop {
            let next_page = || client.page::<Value>(&["events"], &filter, cursor.as_deref());
            // If the first request fails, the address or the login is more likely wrong.
            let page = if self.follow && cursor.is_some() {
                retry::while_server_is_away(next_page).await?
            } else {
                next_page().await?
            };
            if page.items.is_empty() && cursor.is_none() && !self.follow && !format.json {
                output::note(NO_MATCH);
            }
            match &self.otlp {
                Some(_) => export_logs(&page.items, collector.as_mut()).await?,
                None => page.items.iter().for_each(|event| print(event, &filter, format)),
            }
            cursor = page.next_cursor;
            if cursor.is_none() {
                return collector.map_or(Ok(()), Collector::finish);
            }
        }
    }
}

/// Prints the events, unless there is a collector to send them to.
async fn export_logs(events: &[Value], mut collector: Option<&mut Collector>) -> Result<()> {
    for batch in events.chunks(EVENTS_PER_REQUEST) {
        let request = otlp::request(batch.iter().map(otlp::event_record).collect());
        match &mut collector {
            None => output::json_line(&request.to_string()),
            Some(collector) => collector.send(&request, batch.len() as u64).await?,
        }
    }
    Ok(())
}

fn print(event: &Value, filter: &EventFilter, format: Format) {
    let is_of_other_session =
        filter.session.is_none() || event["session"].as_str() != filter.session.as_deref();
    // A newer server may have kinds that this client cannot put into words.
    match serde_json::from_value(event.clone()) {
        Ok(event) if !format.json => output::line(&line(&event, is_of_other_session)),
        _ => output::json_line(&event.to_string()),
    }
}

fn line(event: &Event, with_session: bool) -> String {
    let session = if with_session {
        let names = [&event.session_name, &event.team, &event.owner];
        let [session, team, owner] = names.map(|name| name.as_deref().unwrap_or("-"));
        format!("{session:12}  {team:8}  {owner:8}  ")
    } else {
        String::new()
    };
    let (kind, what) = event::describe(event);
    format!(
        "{}  {session}{:6}  {kind:10}  {what}",
        output::local_time(event.time),
        wire_name(&event.source)
    )
}
