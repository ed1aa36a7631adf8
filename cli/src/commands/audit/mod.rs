//! `audit`.

pub mod bundle;
mod otlp;
pub mod recordings;
mod summary;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use chrono::{DateTime, Local, NaiveDate, NaiveTime, TimeDelta, Utc};
use clap::Args;
use paddock_client::{
    api::{Client, is_temporary},
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{EventFilter, ServerInfo, Session, wire_name},
    event::{Event, Source, words},
    policy::{Rule, Verdict},
};
use serde_json::Value;
use url::Url;

use super::parse_word;

const RECONNECT_PAUSE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Audit {
    /// Without it, all that you may see
    name: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Keep printing events as they arrive
    #[arg(long, short, conflicts_with = "other_view")]
    follow: bool,
    /// Write OpenTelemetry logs as JSON, or with =URL send them to a collector's OTLP/HTTP port
    #[arg(long, value_name = "URL", require_equals = true, conflicts_with = "other_view")]
    otlp: Option<Option<Url>>,
    /// Sum up files changed, destinations contacted, secrets used and gaps
    #[arg(long, group = "other_view")]
    summary: bool,
    /// Show commands under those that started them
    #[arg(long, group = "other_view", requires = "name", conflicts_with = "kind")]
    tree: bool,
    /// Write the whole trail as a signed bundle, for `paddock verify`. Without NAME, that of administration
    #[arg(long, value_name = "FILE", group = "other_view", conflicts_with = "Filter")]
    export: Option<PathBuf>,
    /// Print the key that checks this server's bundles
    #[arg(long, group = "other_view")]
    public_key: bool,
}

#[derive(Args)]
struct Filter {
    /// exec, file, socket, system, dns, connect, disconnect, http, git, model, ssh, api, lifecycle, recording or gap
    #[arg(long)]
    kind: Vec<String>,
    /// Who saw it: server, host or guest
    #[arg(long, value_parser = parse_word::<Source>)]
    source: Option<Source>,
    /// Such as 2h, 18:00, 2026-03-01, or a time in RFC 3339
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<DateTime<Utc>>,
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    until: Option<DateTime<Utc>>,
    /// Only what concerns a destination that this rule covers
    #[arg(long, value_name = "RULE")]
    to: Option<Rule>,
    /// Only files and requests at or under this path. * stands for anything
    #[arg(long)]
    path: Option<String>,
    /// allowed, denied or would_deny
    #[arg(long, value_parser = parse_word::<Verdict>)]
    verdict: Option<Verdict>,
    /// Only events with this text in them, in any case
    #[arg(long, visible_alias = "grep", allow_hyphen_values = true)]
    text: Option<String>,
    /// Only this team's
    #[arg(long)]
    team: Option<Name>,
    /// Leave out what a fork's parents did before it
    #[arg(long)]
    own: bool,
}

impl Audit {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        if self.public_key {
            let server: ServerInfo = client.get(&["server"]).await?;
            return format.show(&server.audit_key, |key| output::line(key));
        }
        // By id from here on, so that a new session of the same name does not take over.
        let session = match &self.name {
            Some(name) => Some(client.get::<Session>(&["sessions", name]).await?.id.to_string()),
            None => None,
        };
        if let Some(file) = &self.export {
            return bundle::export(&client, session, file, format).await;
        }
        let Filter { kind, source, since, until, to, path, verdict, text, team, own } = self.filter;
        let kind = Some(kind.join(",")).filter(|kinds| !kinds.is_empty());
        let (own, follow) = (Some(own), Some(self.follow));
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
            follow,
            cursor: None,
            limit: None,
        };
        if self.summary {
            return summary::show(&client, &filter, format).await;
        } else if self.tree {
            return summary::tree(&client, filter, format).await;
        }

        let (mut cursor, mut is_away) = (None, false);
        loop {
            let page = match client.page::<Value>(&["events"], &filter, cursor.as_deref()).await {
                Err(error) if self.follow && cursor.is_some() && is_temporary(&error) => {
                    if !std::mem::replace(&mut is_away, true) {
                        output::note("paddock: the server is away. Waiting for it");
                    }
                    tokio::time::sleep(RECONNECT_PAUSE).await;
                    continue;
                }
                page => page?,
            };
            match &self.otlp {
                Some(collector) => {
                    otlp::export(&page.items, collector.as_ref(), self.follow).await?
                }
                None => page.items.iter().for_each(|event| print(event, &filter, format)),
            }
            (cursor, is_away) = (page.next_cursor, false);
            if cursor.is_none() {
                return Ok(());
            }
        }
    }
}

fn print(event: &Value, filter: &EventFilter, format: Format) {
    let is_anothers =
        filter.session.is_none() || event["session"].as_str() != filter.session.as_deref();
    // A newer server may have kinds that this client cannot put into words.
    match serde_json::from_value(event.clone()) {
        Ok(event) if !format.json => output::line(&line(&event, is_anothers)),
        _ => output::json_line(&event.to_string()),
    }
}

fn line(event: &Event, with_session: bool) -> String {
    let session = match with_session {
        true => format!("{:12}  ", event.session_name.as_deref().unwrap_or("-")),
        false => String::new(),
    };
    let (kind, what) = words::describe(event);
    format!(
        "{}  {session}{:6}  {kind:10}  {what}",
        output::local_time(event.time),
        wire_name(&event.source)
    )
}

/// A time of day is the last one that has passed, in the client's time zone.
pub fn parse_since(text: &str) -> Result<DateTime<Utc>, String> {
    let (text, now) = (text.trim(), Local::now());
    let ago =
        || now.checked_sub_signed(TimeDelta::from_std(humantime::parse_duration(text).ok()?).ok()?);
    let local = |date: NaiveDate, time| date.and_time(time).and_local_timezone(Local).earliest();
    let clock = || {
        let time = text.parse::<NaiveTime>().ok()?;
        local(if time > now.time() { now.date_naive().pred_opt()? } else { now.date_naive() }, time)
    };
    let since = ago()
        .or_else(clock)
        .or_else(|| local(text.parse().ok()?, NaiveTime::MIN))
        .or_else(|| text.parse().ok());
    let since = since
        .ok_or("write a duration such as 2h, a time such as 18:00, or a date such as 2026-03-01")?;
    Ok(since.to_utc().max(DateTime::UNIX_EPOCH))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_is_always_in_the_past_or_refused() {
        let ago = |text| parse_since(text).map(|since| Utc::now() - since).unwrap();
        assert_eq!(ago("2h").num_minutes(), 120);
        assert!(["00:00", "23:59"].map(ago).iter().all(|ago| (0..25).contains(&ago.num_hours())));
        assert_eq!(parse_since("2020-01-02T03:04:05Z").unwrap().timestamp(), 1_577_934_245);
        assert!(parse_since("01/02/2024").is_err());
    }
}
