//! `paddock rm --purge`.

use anyhow::Result;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    error::problem_code,
    output::{self, Format},
};
use paddock_protocol::api::{ProblemCode, Run, Session};
use reqwest::Method;
use serde::Serialize;

use crate::commands::sessions;

#[derive(Serialize)]
#[serde(untagged)]
enum Removed {
    Run(Box<Run>),
    /// A session that no run was in.
    Session(Box<Session>),
}

/// One name that is wrong does not keep the others from being purged.
pub async fn purge(names: &[String], format: Format) -> Result<u8> {
    let client = Client::logged_in()?;
    let mut removed = Vec::new();
    let mut status = 0;
    for name in names {
        match purge_one(&client, name).await {
            Ok(one) => removed.push(one),
            Err(error) => {
                output::print_error(&error);
                status = 1;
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

async fn purge_one(client: &Client, name: &str) -> Result<Removed> {
    let request = client.request(Method::DELETE, &["runs", name]).timeout(WAIT_LIMIT);
    match client.fetch(request).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => {
            let session = sessions::delete(client, name, false).await?;
            output::note(&format!(
                "There is no run {}, so only its session is deleted.",
                session.name
            ));
            Ok(Removed::Session(session.into()))
        }
        purged => {
            let purged: Box<Run> = purged?;
            let same_name = format!("{}.{}", purged.name, purged.team);
            if let Ok(Run { id, name, .. }) = client.get(&["runs", &same_name]).await {
                output::note(&format!(
                    "Another run is also called {name}, and stays. `paddock rm --purge {id}` removes that run."
                ));
            }
            Ok(Removed::Run(purged))
        }
    }
}
