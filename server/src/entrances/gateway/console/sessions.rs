//! The gateway's commands on sessions.

use clap::{Args, Subcommand};
use paddock_flags::{Create, ListSessions, Size};
use paddock_protocol::{
    SessionId,
    api::{CreateSession, PolicyChoice, SessionState},
    host_link::Goal,
};
use paddock_text::tables;

use super::{Call, MAX_LISTED, utc};
use crate::{
    error::{Error, Result},
    identity::authorization::Action,
    sessions::{self, StoredSession, create, lifecycle, settling},
    workflows::runs,
};

#[derive(Subcommand)]
pub enum Command {
    /// List sessions
    Ls(ListSessions),
    /// Show a session
    Show(Named),
    /// Create a session, and return when it runs
    Create(Box<Create>),
    /// Save a session's memory to disk, and free the host's. A login wakes it
    Pause(Named),
    /// Have a paused session run again
    Resume(Named),
    /// Power a session off, keeping its disk
    Stop(Named),
    /// Boot a stopped or failed session, at another size if need be
    Start {
        #[command(flatten)]
        session: Named,
        #[command(flatten)]
        size: Size,
    },
    /// Delete sessions and their disks
    Rm {
        /// The sessions' names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Do not wait for a run's work to be saved
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct Named {
    /// The session's name, `name.team`, or its id
    name: String,
}

pub fn request(flags: Create) -> Result<CreateSession> {
    flags.request(|name| {
        let unusable = |_| {
            Error::invalid("here --policy names one of the team's policies, and cannot be a file")
        };
        name.parse().map(PolicyChoice::Named).map_err(unusable)
    })
}

impl Command {
    pub(super) async fn run(self, call: &Call<'_>) -> Result<u8> {
        let Call { app, user, .. } = call;
        let db = &app.db;
        let find =
            async |Named { name }: Named, action| sessions::find(db, user, &name, action).await;
        let (stored, wanted) = match self {
            Self::Ls(ListSessions { all, filter }) => {
                let found =
                    sessions::list(db, user, &filter.request(), all, None, MAX_LISTED + 1).await?;
                let found = Vec::from_iter(
                    call.cut(found).await.into_iter().map(|it| it.shown_to(app, user)),
                );
                return call
                    .show(&found[..], |found| tables::sessions(found, utc))
                    .await
                    .map(|()| 0);
            }
            Self::Show(named) => {
                let session = find(named, |it| Action::View(it.team)).await?.shown_to(app, user);
                let mut lines = tables::sessions(std::slice::from_ref(&session), utc);
                lines.extend(session.detail.clone());
                return call.show(&session, |_| lines).await.map(|()| 0);
            }
            Self::Create(flags) => {
                let id = create::create(app, user, request(*flags)?, None).await?;
                settling::until_started(app, user, id).await?;
                return print_name(call, id).await;
            }
            Self::Rm { names, force } => return remove_all(call, &names, force).await,
            Self::Pause(named) => {
                let stored = find(named, StoredSession::control).await?;
                lifecycle::halt(db, &user.name, stored.session.id, Goal::Paused).await?;
                (stored, SessionState::Paused)
            }
            Self::Stop(named) => {
                let stored = find(named, StoredSession::control).await?;
                lifecycle::halt(db, &user.name, stored.session.id, Goal::Stopped).await?;
                (stored, SessionState::Stopped)
            }
            Self::Resume(named) => {
                let stored = find(named, |it| Action::Use(it.team)).await?;
                lifecycle::resume(db, &user.name, stored.session.id).await?;
                (stored, SessionState::Running)
            }
            Self::Start { session, size } => {
                let stored = find(session, StoredSession::control).await?;
                lifecycle::run(db, &user.name, stored.session.id, size.into()).await?;
                (stored, SessionState::Running)
            }
        };
        settling::settle_from(app, &stored, wanted).await?;
        print_name(call, stored.session.id).await
    }
}

async fn print_name(call: &Call<'_>, id: SessionId) -> Result<u8> {
    let session = sessions::load(&call.app.db, id).await?.shown_to(call.app, &call.user);
    call.show(&session, |session| vec![session.name.clone()]).await.map(|()| 0)
}

/// One name that is wrong does not keep the others from being removed.
async fn remove_all(call: &Call<'_>, names: &[String], is_forced: bool) -> Result<u8> {
    let Call { app, user, console, .. } = call;
    let mut removed = Vec::new();
    for name in names {
        let remove = async {
            let id = sessions::find(&app.db, user, name, StoredSession::control).await?.session.id;
            runs::delete_session(app, &user.name, id, is_forced).await?;
            sessions::wait(app, id, settling::DELETE_WAIT, settling::is_gone).await
        };
        match remove.await {
            Ok(stored) => {
                if stored.session.state != SessionState::Deleted {
                    console.note(&format!("paddock: {}", settling::host_is_away(&stored))).await;
                }
                removed.push(stored.shown_to(app, user));
            }
            Err(error) => console.report(&error).await,
        }
    }
    call.show(&removed, |all| all.iter().map(|session| session.name.clone()).collect()).await?;
    Ok((removed.len() < names.len()).into())
}
