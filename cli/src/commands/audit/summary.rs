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
        if filter.session.is_none() {
            section(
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
        section(["CHANGED, THE GUEST SAYS", "HOW", "RUNS LATER"], &summary.files, |file| {
            [file.path.clone(), file.ops.join(" "), file.runs_later.clone().unwrap_or_default()]
        });
        section(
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
            output::line("");
        }
        section(["PUSHED TO", "REF", "VERDICT", "TIMES", "LAST COMMIT"], &summary.pushes, |push| {
            [
                push.repo.clone(),
                push.name.clone(),
                event::verdict(push.verdict).to_owned(),
                push.count.to_string(),
                push.last_commit.clone(),
            ]
        });
        section(["SECRET", "USED AT", "REQUESTS"], &summary.secrets, |secret| {
            [
                secret.name.clone(),
                format!("{}{}", secret.destination, paddock_text::check_mark(secret.is_check)),
                secret.requests.to_string(),
            ]
        });
        section(["GAP", "TIMES", "LOST"], &summary.gaps, |gap| {
            [
                gap.reason.clone(),
                gap.count.to_string(),
                gap.lost.map_or("unknown".to_owned(), |lost| lost.to_string()),
            ]
        });
        if summary.truncated {
            output::note("A list stops at 1000 entries. Narrow it with --path, --to or --since.");
        }
    })
}

fn section<T, const N: usize>(headings: [&str; N], items: &[T], row: impl Fn(&T) -> [String; N]) {
    match items {
        [] => output::line(&format!("{}: none", headings[0])),
        _ => {
            output::table(std::iter::once(headings.map(String::from)).chain(items.iter().map(row)))
        }
    }
    output::line("");
}

pub async fn tree(client: &Client, filter: EventFilter, format: Format) -> Result<()> {
    let events: Vec<Event> =
        client.all(&["events"], &EventFilter { kind: Some("exec".to_owned()), ..filter }).await?;
    format.show(&process_tree::arrange(events), |branches| {
        branches.iter().for_each(|branch| output::line(&branch.to_string()))
    })
}
