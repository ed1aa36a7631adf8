//! `rm`, of sessions and of runs.

use anyhow::Result;
use clap::Args;
use futures_util::future::join_all;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    error::unless_missing,
    output::{self, Format, Progress},
};
use paddock_protocol::api::{Run, Session, SessionState};
use reqwest::Method;
use serde::Serialize;

use super::{completion, sessions};

const AT_ONCE: usize = 16;

#[derive(Args)]
pub struct Remove {
    /// The sessions or runs to delete
    #[arg(required = true, value_name = "NAME", add = completion::sessions_and_runs())]
    names: Vec<String>,
    /// Do not wait for a run's work to be saved
    #[arg(long)]
    force: bool,
    /// Also remove the run of this name for good: its report, its log and all its saved work
    #[arg(long)]
    purge: bool,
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
        let remove_one = async |name: &String| match self.purge {
            true => purge(&client, name).await,
            false => delete(&client, name, self.force).await,
        };
        let mut removed = Vec::new();
        let mut status = 0;
        for names in self.names.chunks(AT_ONCE) {
            let progress = Progress::spinner(format!("Deleting {}", names.join(", ")));
            let results = join_all(names.iter().map(&remove_one)).await;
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
