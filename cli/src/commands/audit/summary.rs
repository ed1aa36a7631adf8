//! The trail, summed up.

use anyhow::Result;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    api::{EventFilter, Summary},
    event::Event,
};
use paddock_text::{event, process_tree};
use reqwest::Method;

pub async fn show(client: &Client, filter: &EventFilter, format: Format) -> Result<()> {
    let request =
        client.request(Method::GET, &["events", "summary"]).query(filter).query(&[("limit", 1000)]);

    format.show(&client.fetch::<Summary>(request).await?, |summary| {
        let sections = Sections { is_filtered: picks_events(filter) };
        if filter.session.is_none() && summary.sessions.is_empty() {
            return output::note("No session that you may see has a matching event. Mind the spelling of names in filters. Without --summary, events of administration are listed too.");
        }
        if filter.session.is_none() {
            sections.print(
                ["SESSION", "TEAM", "OWNER", "EVENTS", "WENT THROUGH", "DENIED", "FIRST", "LAST"],
                &summary.sessions,
                |it| {
                    [
                        it.name.clone(),
                        it.team.clone(),
                        it.owner.clone(),
                        it.events.to_string(),
                        it.passed.to_string(),
                        it.denied.to_string(),
                        output::local_time(it.first_at),
                        output::local_time(it.last_at),
                    ]
                },
            );
        }
        sections.print(
            ["CONTACTED", "VERDICT", "TIMES", "BYTES OUT", "IN"],
            &summary.destinations,
            |visited| {
                let [times, out, received] =
                    [visited.connections, visited.bytes_sent, visited.bytes_received]
                        .map(|count| count.to_string());
                [
                    format!(
                        "{}:{}{}",
                        visited.destination,
                        visited.port,
                        paddock_text::check_mark(visited.is_check)
                    ),
                    event::verdict(visited.verdict).to_owned(),
                    times,
                    out,
                    received,
                ]
            },
        );
        if !summary.destinations.is_empty() {
            output::line(&format!("BYTES OUT IN ALL: {}", summary.bytes_sent));
            if summary.open_connections > 0 {
                output::line(&format!(
                    "NOT YET COUNTED: {} open connections. Their bytes count once they end",
                    summary.open_connections
                ));
            }
            output::line("");
        }
        sections.print(
            ["PUSHED TO", "REF", "VERDICT", "TIMES", "LAST COMMIT"],
            &summary.pushes,
            |push| {
                [
                    push.repo.clone(),
                    push.name.clone(),
                    event::verdict(push.verdict).to_owned(),
                    push.count.to_string(),
                    push.last_commit.clone(),
                ]
            },
        );
        sections.print(["SECRET", "USED AT", "REQUESTS"], &summary.secrets, |secret| {
            [
                secret.name.clone(),
                format!("{}{}", secret.destination, paddock_text::check_mark(secret.is_check)),
                secret.requests.to_string(),
            ]
        });
        sections.print(["GAP", "TIMES", "LOST"], &summary.gaps, |gap| {
            [
                gap.reason.clone(),
                gap.count.to_string(),
                gap.lost.map_or("unknown".to_owned(), |lost| lost.to_string()),
            ]
        });
        sections.print(["CREDENTIAL FILE READ, THE GUEST SAYS", "TIMES"], &summary.reads, |read| {
            [read.path.clone(), read.count.to_string()]
        });
        sections.print(["CHANGED, THE GUEST SAYS", "HOW", "RUNS LATER"], &summary.files, |file| {
            [file.path.clone(), file.ops.join(" "), file.runs_later.clone().unwrap_or_default()]
        });
        if summary.truncated {
            output::note("A list stops at 1000 entries. Narrow it with --path, --to or --since.");
        }
    })
}

struct Sections {
    /// Under a filter, an empty section does not mean that nothing of the kind happened.
    is_filtered: bool,
}

impl Sections {
    fn print<T, const N: usize>(
        &self,
        headings: [&str; N],
        items: &[T],
        row: impl Fn(&T) -> [String; N],
    ) {
        match items {
            [] if self.is_filtered => return,
            [] => output::line(&format!("{}: none", headings[0])),
            _ => output::table(
                std::iter::once(headings.map(String::from)).chain(items.iter().map(row)),
            ),
        }
        output::line("");
    }
}

/// Whether the filter picks among the events of one session and time.
fn picks_events(filter: &EventFilter) -> bool {
    let EventFilter { kind, source, to, path, verdict, text, secret, actor, key_id, .. } = filter;
    [kind, path, text, actor].iter().any(|it| it.is_some())
        || source.is_some()
        || to.is_some()
        || verdict.is_some()
        || secret.is_some()
        || key_id.is_some()
}

pub async fn tree(client: &Client, filter: EventFilter, format: Format) -> Result<()> {
    let events: Vec<Event> =
        client.all(&["events"], &EventFilter { kind: Some("exec".to_owned()), ..filter }).await?;
    format.show(&process_tree::arrange(events), |branches| {
        branches.iter().for_each(|branch| output::line(&branch.to_string()))
    })
}
