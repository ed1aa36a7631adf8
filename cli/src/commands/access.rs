//! `allow`, `deny` and `denied`.

use anyhow::Result;
use chrono::{DateTime, Utc};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_flags::{Allowance, Denial, values::parse_since};
use paddock_protocol::{
    api::{ChangeAccess, Contact, Session},
    policy::{Rule, Verdict},
};
use serde_json::Value;

use super::completion;

#[derive(Args)]
pub struct Allow {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    #[command(flatten)]
    wanted: Allowance,
}

impl Allow {
    pub async fn run(self, format: Format) -> Result<()> {
        change(&self.name, self.wanted.request(), format).await
    }
}

#[derive(Args)]
pub struct Deny {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    #[command(flatten)]
    wanted: Denial,
}

impl Deny {
    pub async fn run(self, format: Format) -> Result<()> {
        change(&self.name, self.wanted.request(), format).await
    }
}

/// A session's policy, as rows for `paddock show`. The policy stays JSON, as a newer server may
/// have more keys.
pub fn describe(policy: &Value) -> Vec<(&'static str, String)> {
    let entries = |key: &str| policy.pointer(key).and_then(Value::as_array).into_iter().flatten();
    let words = |list: &Value| {
        list.as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let each_if = |keys: &[&str], head: &str, lists: &[(&str, &str)], asks: bool| {
        let spell = |entry: &Value| {
            let lists = lists.iter().map(|(key, label)| (label, words(&entry[key])));
            let lists = lists
                .filter(|(_, list)| !list.is_empty())
                .map(|(label, list)| format!(" {label}{list}"));
            entry[head].as_str().unwrap_or_default().to_owned() + &lists.collect::<String>()
        };
        keys.iter()
            .flat_map(|key| entries(key))
            .filter(|entry| (entry["ask"] == true) == asks)
            .map(spell)
            .collect::<Vec<_>>()
            .join(", ")
    };
    let each =
        |keys: &[&str], head: &str, lists: &[(&str, &str)]| each_if(keys, head, lists, false);
    let requests = [("methods", ""), ("paths", "")];
    let mode = match (policy["mode"] == "observe", policy["ceiling"].is_object()) {
        (false, _) => "",
        (true, false) => {
            "observe: open. Traffic needs no rule, and is delivered unless `deny` names it"
        }
        (true, true) => {
            "observe: open within the team's ceiling. Traffic needs no rule, and is delivered unless `deny` names it"
        }
    };
    vec![
        ("mode", mode.to_owned()),
        ("allow", words(&policy["allow"])),
        ("ask", words(&policy["ask"])),
        ("passthrough", words(&policy["passthrough"])),
        ("presets", each(&["/grants/presets"], "name", &[("to", "at ")])),
        ("only some requests to", each_if(&["/http"], "destination", &requests, false)),
        ("ask about requests to", each_if(&["/http"], "destination", &requests, true)),
        ("also requests to", each(&["/grants/http"], "destination", &requests)),
        (
            "git",
            each(
                &["/git", "/grants/git"],
                "repo",
                &[("push", "push "), ("delete", "delete "), ("ask", "ask ")],
            ),
        ),
        ("mcp", each(&["/mcp"], "url", &[("tools", "tools "), ("ask", "ask "), ("deny", "deny ")])),
        ("also tools", words(&policy["grants"]["tools"])),
        ("own credentials at", words(&policy["grants"]["foreign_credentials"])),
        ("provider's tools", words(&policy["provider_tools"])),
        ("deny", words(&policy["deny"])),
    ]
}

pub async fn change(name: &str, change: ChangeAccess, format: Format) -> Result<()> {
    let session: Session =
        Client::logged_in()?.post(&["sessions", name, "access"], &change).await?;
    format.show(&session, super::note_state)
}

#[derive(Args)]
pub struct Denied {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// Count only from this time, such as 2h, 18:00 or 2026-03-01
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<DateTime<Utc>>,
}

impl Denied {
    pub async fn run(self, format: Format) -> Result<()> {
        let mut not_allowed = contacts(&Client::logged_in()?, &self.name, self.since).await?;
        not_allowed.retain(|contact| contact.verdict != Verdict::Allowed);
        format.show(&not_allowed, |not_allowed| {
            let (observed, denied): (Vec<_>, Vec<_>) =
                not_allowed.iter().partition(|contact| contact.verdict.went_through());
            if denied.is_empty() {
                output::note("Nothing has been denied.")
            } else {
                print_table(&denied, "WHY", |denial| why(denial, &self.name))
            }
            if !observed.is_empty() {
                output::line("");
                output::line("The session was open, in observe mode, so these needed no rule:");
                print_table(&observed, "OUTCOME", |contact| outcome(contact, &self.name));
            }
        })
    }
}

fn print_table(contacts: &[&Contact], heading: &str, explain: impl Fn(&Contact) -> String) {
    let headings = ["COUNT", "DESTINATION", "WHAT", "LAST", heading].map(String::from);
    let rows = contacts.iter().map(|contact| {
        let last = output::local_time(contact.last_at);
        let by = paddock_text::check_mark(contact.is_check);
        [
            contact.count.to_string(),
            address(contact),
            format!("{}{by}", contact.what),
            last,
            explain(contact),
        ]
    });
    output::table(std::iter::once(headings).chain(rows));
}

/// Says what became of a contact that observe mode let through. Such a connection has a reason only
/// if it failed.
fn outcome(contact: &Contact, session: &str) -> String {
    match &contact.reason {
        Some(reason) if contact.kind == "connect" => format!("let through, but failed: {reason}"),
        _ => format!("delivered; {}", why(contact, session)),
    }
}

fn why(denial: &Contact, session: &str) -> String {
    let Contact { reason, rule, remedy, kind, .. } = denial;
    // A policy that only observes puts no remedy in the event, since nothing was stopped.
    let unlisted = || {
        let rule = Rule::for_connection(&denial.destination, denial.port?).ok()?;
        Some(format!("paddock allow {session} {rule}"))
    };
    let (cause, remedy) = match (reason, rule, kind.as_str()) {
        (Some(reason), ..) => (reason.clone(), remedy.clone()),
        (_, Some(rule), "connect" | "http") => (format!("deny = {rule}"), None),
        (_, _, "git") => ("another ref of its push was refused".to_owned(), None),
        _ => ("no rule".to_owned(), remedy.clone().or_else(unlisted)),
    };
    remedy.map_or(cause.clone(), |remedy| format!("{cause}: {remedy}"))
}

pub async fn contacts(
    client: &Client,
    session: &str,
    since: Option<DateTime<Utc>>,
) -> Result<Vec<Contact>> {
    client.all(&["sessions", session, "contacts"], &[("since", since)]).await
}

pub fn address(contact: &Contact) -> String {
    contact
        .port
        .map_or(contact.destination.clone(), |port| format!("{}:{port}", contact.destination))
}
