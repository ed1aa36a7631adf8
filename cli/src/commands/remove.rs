//! `rm`, of sessions and of runs.

use anyhow::{Result, bail};
use clap::Args;
use futures_util::future::join_all;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    error::unless_missing,
    output::{self, Format, Progress},
};
use paddock_flags::Filter;
use paddock_protocol::api::{ListFilter, Run, Session, SessionState};
use paddock_text::tables;
use reqwest::Method;
use serde::Serialize;

use super::{
    completion,
    input::{can_ask, confirm},
    sessions,
};

const AT_ONCE: usize = 16;

#[derive(Args)]
pub struct Remove {
    /// The sessions or runs to delete
    #[arg(required_unless_present = "Filter", conflicts_with = "Filter", value_name = "NAME", add = completion::sessions_and_runs())]
    names: Vec<String>,
    /// Do not wait for a run's work to be saved
    #[arg(long)]
    force: bool,
    /// Also remove the run of this name for good: its report, its log and all its saved work
    #[arg(long)]
    purge: bool,
    /// Delete what the filters match without asking
    #[arg(long, short)]
    yes: bool,
    #[command(
        flatten,
        next_help_heading = "In place of names, the sessions that match, or with --purge the runs"
    )]
    filter: Filter,
}

/// A session or a run that is to be removed.
struct Chosen {
    name: String,
    reference: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Removed {
    /// A run that was purged, or taken out of the queue.
    Run(Box<Run>),
    Session(Box<Session>),
}

impl Remove {
    /// One name that is wrong does not keep the others from being removed.
    pub async fn run(self, format: Format) -> Result<u8> {
        let client = Client::logged_in()?;
        let chosen = match self.names.is_empty() {
            true => choose(&client, &self.filter.request(), self.purge, self.yes).await?,
            false => Vec::from_iter(
                self.names.into_iter().map(|name| Chosen { reference: name.clone(), name }),
            ),
        };
        let remove_one = async |Chosen { reference, .. }: &Chosen| match self.purge {
            true => purge(&client, reference).await,
            false => delete(&client, reference, self.force).await,
        };
        let mut removed = Vec::new();
        let mut status = 0;
        for batch in chosen.chunks(AT_ONCE) {
            let names = Vec::from_iter(batch.iter().map(|it| it.name.as_str()));
            let progress = Progress::spinner(format!("Deleting {}", names.join(", ")));
            let results = join_all(batch.iter().map(&remove_one)).await;
            drop(progress);
            for result in results {
                match result {
                    Ok(one) => removed.push(one),
                    Err(error) => {
                        output::print_error(&error);
                        status = 1;
                    }
                }
            }
        }
        format.show(&removed, |removed| {
            for one in removed {
                output::line(match one {
                    Removed::Run(run) => &run.name,
                    Removed::Session(session) => &session.name,
                });
            }
        })?;
        Ok(status)
    }
}

/// Shows what matches, and asks. Exactly what was shown is then removed, by id.
async fn choose(
    client: &Client,
    filter: &ListFilter,
    are_runs: bool,
    is_confirmed: bool,
) -> Result<Vec<Chosen>> {
    let choice =
        |name: &String, id: &dyn ToString| Chosen { name: name.clone(), reference: id.to_string() };
    let (chosen, table, noun) = if are_runs {
        let runs: Vec<Run> = client.all(&["runs"], &filter.to_query()).await?;
        (
            Vec::from_iter(runs.iter().map(|it| choice(&it.name, &it.id))),
            tables::runs(&runs, output::local_time),
            "runs, with their saved work",
        )
    } else {
        let sessions: Vec<Session> = client.all(&["sessions"], &filter.to_query()).await?;
        (
            Vec::from_iter(sessions.iter().map(|it| choice(&it.name, &it.id))),
            tables::sessions(&sessions, output::local_time),
            "sessions, with their disks",
        )
    };
    if chosen.is_empty() {
        output::note("Nothing matches.");
        return Ok(chosen);
    }
    output::note(&table.join("\n"));
    match (is_confirmed, can_ask()) {
        (true, _) => Ok(chosen),
        (false, true) if confirm(&format!("Delete these {} {noun}?", chosen.len()))? => Ok(chosen),
        (false, true) => bail!("nothing was deleted"),
        (false, false) => bail!("nothing was deleted. To delete all of these, add --yes"),
    }
}

/// A run has no session until the run leaves the queue, though its name may be that of a deleted session.
async fn delete(client: &Client, name: &str, force: bool) -> Result<Removed> {
    let Some(run) = unless_missing(client.get::<Run>(&["runs", name]).await)? else {
        return delete_session(client, name, force).await;
    };
    if run.session.is_some() || has_live_session(client, name).await? {
        return delete_session(client, name, force).await;
    }
    let id = run.id.to_string();
    let run: Run = client.post(&["runs", &id, "cancel"], &serde_json::json!({})).await?;
    match run.session {
        // The run has left the queue meanwhile.
        Some(session) => delete_session(client, &session.to_string(), force).await,
        None => {
            output::note(&format!(
                "{} never left the queue, and will not start. `paddock rm --purge {id}` removes its report too.",
                run.name
            ));
            Ok(Removed::Run(run.into()))
        }
    }
}

async fn has_live_session(client: &Client, name: &str) -> Result<bool> {
    let session = unless_missing(client.get::<Session>(&["sessions", name]).await)?;
    Ok(session
        .is_some_and(|it| !matches!(it.state, SessionState::Deleting | SessionState::Deleted)))
}

async fn delete_session(client: &Client, name: &str, force: bool) -> Result<Removed> {
    let session = sessions::delete(client, name, force).await?;
    if session.state != SessionState::Deleted {
        output::note(&format!(
            "The host {} has not confirmed yet. It will delete {} as soon as it can.",
            session.host, session.name
        ));
    }
    Ok(Removed::Session(session.into()))
}

async fn purge(client: &Client, name: &str) -> Result<Removed> {
    let request = client.request(Method::DELETE, &["runs", name]).timeout(WAIT_LIMIT);
    let Some(purged) = unless_missing(client.fetch::<Run>(request).await)? else {
        let removed = delete_session(client, name, false).await?;
        output::note(&format!("There is no run {name}, so only its session is deleted."));
        return Ok(removed);
    };
    let same_name = format!("{}.{}", purged.name, purged.team);
    if let Ok(Run { id, name, owner, .. }) = client.get(&["runs", &same_name]).await {
        output::note(&format!(
            "Another run is also called {name}, and stays. It belongs to {owner}, and has the id {id}."
        ));
    }
    Ok(Removed::Run(purged.into()))
}
