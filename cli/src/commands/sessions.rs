//! Creating, listing, pausing, stopping and deleting sessions.

use std::time::Duration;

use anyhow::Result;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::{self, Format},
};
use paddock_flags::{Create, ListSessions, Size};
use paddock_protocol::api::{Resize, Session, SessionState, Sharing};
use paddock_text::tables;
use reqwest::Method;

use super::{access, note_if_overtaken, policies};

pub async fn create(flags: Create, format: Format) -> Result<()> {
    let session = Client::logged_in()?.create_session(&flags.request(policies::choose)?).await?;
    note_if_overtaken(&session, SessionState::Running);
    format.show(&session, |session| output::line(&session.name))
}

pub async fn list(ListSessions { all, filter }: ListSessions, format: Format) -> Result<()> {
    let filter = filter.request();
    let mut query = filter.to_query();
    query.push(("all", all.to_string()));
    let sessions: Vec<Session> = Client::logged_in()?.all(&["sessions"], &query).await?;
    format.show(&sessions, |sessions| match &sessions[..] {
        [] if filter.is_empty() => {
            output::note("There are no sessions. Start one with `paddock create`.")
        }
        [] => output::note("No session matches."),
        _ => output::lines(tables::sessions(sessions, output::local_time)),
    })
}

pub async fn show(name: &str, format: Format) -> Result<()> {
    let session: Session = Client::logged_in()?.get(&["sessions", name]).await?;
    format.show(&session, |session| {
        let labels = session.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let span = |seconds: Option<u32>| {
            seconds.map_or(String::new(), |seconds| {
                humantime::format_duration(Duration::from_secs(seconds.into())).to_string()
            })
        };
        let volumes = session.volumes.iter().map(|mount| {
            format!(
                "{}{}:{}",
                if mount.volume.is_some() { "" } else { "a copy of " },
                mount.name,
                mount.path
            )
        });
        let rows = [
            ("name", session.name.clone()),
            ("id", session.id.to_string()),
            ("state", tables::session_state(session)),
            ("detail", session.detail.clone().unwrap_or_default()),
            ("team", session.team.clone()),
            ("owner", session.owner.clone() + if session.private { " (private)" } else { "" }),
            ("template", session.template.clone()),
            ("size", session.size.to_string()),
            ("volumes", volumes.collect::<Vec<_>>().join(", ")),
            ("policy", session.policy_name.clone().unwrap_or_default()),
        ];
        let later_rows = [
            ("secrets", session.secrets.join(" ")),
            ("budget", session.budget_usd.map(paddock_text::money).unwrap_or_default()),
            ("env", session.env.keys().cloned().collect::<Vec<_>>().join(" ")),
            ("labels", labels.collect::<Vec<_>>().join(" ")),
            ("pauses after", span(session.idle_seconds)),
            ("checkpoints every", span(session.checkpoint_seconds)),
            ("expires", session.expires_at.map(output::local_time).unwrap_or_default()),
            (if session.archived { "last host" } else { "host" }, session.host.clone()),
            ("only on", session.host_labels.to_string()),
            ("created", output::local_time(session.created_at)),
        ];
        let filled = rows.into_iter().chain(access::describe(&session.policy)).chain(later_rows);
        let filled = filled.filter(|(_, value)| !value.is_empty());
        output::table(filled.map(|(label, value)| [label.to_owned(), value]));
    })
}

/// A change of a session's state.
#[derive(Clone, Copy, PartialEq)]
pub enum Transition {
    Pause,
    Resume,
    Stop,
    Start,
}

pub async fn change(name: &str, transition: Transition, size: Size, format: Format) -> Result<()> {
    let (route, doing) = match transition {
        Transition::Pause => ("pause", "Pausing"),
        Transition::Resume => ("resume", "Resuming"),
        Transition::Stop => ("stop", "Stopping"),
        Transition::Start => ("start", "Starting"),
    };
    let resize = Resize::from(size);
    let session: Session = Client::logged_in()?
        .post_and_wait(format!("{doing} {name}"), &["sessions", name, route], &resize)
        .await?;
    // The other changes fail when a later request overtakes them.
    if transition == Transition::Stop {
        note_if_overtaken(&session, SessionState::Stopped);
    }
    format.show(&session, |session| output::line(&session.name))
}

pub async fn set_private(name: &str, private: bool, format: Format) -> Result<()> {
    format.show(
        &Client::logged_in()?
            .put::<Session>(&["sessions", name, "sharing"], &Sharing { private })
            .await?,
        |_| {},
    )
}

pub async fn delete(client: &Client, name: &str, force: bool) -> Result<Session> {
    client
        .fetch(
            client
                .request(Method::DELETE, &["sessions", name])
                .query(&[("wait", true), ("force", force)])
                .timeout(WAIT_LIMIT),
        )
        .await
}
