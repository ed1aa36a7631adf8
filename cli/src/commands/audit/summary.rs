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
        section(["CHANGED, THE GUEST SAYS", "HOW", "RUNS LATER"], &summary.files, |it| {
            [it.path.clone(), it.ops.join(" "), it.runs_later.clone().unwrap_or_default()]
        });
        section(
            ["CONTACTED", "VERDICT", "TIMES", "BYTES OUT", "IN"],
            &summary.destinations,
            |it| {
                let [times, out, received] = [it.connections, it.bytes_sent, it.bytes_received]
                    .map(|count| count.to_string());
                [
                    format!("{}:{}", it.destination, it.port),
                    event::verdict(it.verdict).to_owned(),
                    times,
                    out,
                    received,
                ]
            },
        );
        section(["SECRET", "USED AT", "REQUESTS"], &summary.secrets, |it| {
            [it.name.clone(), it.destination.clone(), it.requests.to_string()]
        });
        section(["GAP", "TIMES", "LOST"], &summary.gaps, |it| {
            [
                it.reason.clone(),
                it.count.to_string(),
                it.lost.map_or("unknown".to_owned(), |lost| lost.to_string()),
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
