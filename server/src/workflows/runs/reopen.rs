//! Saving an ended run's session again, because a person may have worked in it since.

use paddock_protocol::{
    api::{RunState, SessionState},
    host_link::Goal,
};
use sqlx::PgConnection;

use super::{locked::Locked, machine::Event, run::StoredRun};
use crate::{
    error::Result,
    sessions::{self, StoredSession},
};

/// What the caller is about to do with the run.
#[derive(Clone, Copy, PartialEq)]
pub enum Before {
    Deletion,
    PullRequest,
}

/// The run's session, if the session still has a disk on which the run's agent has worked.
pub async fn session_with_work(
    db: &mut PgConnection,
    run: &StoredRun,
) -> Result<Option<StoredSession>> {
    let Some(session) = run.session.filter(|_| run.progress.base_commit.is_some()) else {
        return Ok(None);
    };
    let stored = sessions::load(db, session).await?;
    Ok((stored.goal != Goal::Deleted && !stored.is_lost()).then_some(stored))
}

/// Whether the session has been awake since its final save.
pub fn has_woken(run: &StoredRun, session: &StoredSession) -> bool {
    run.progress.saved_wake != Some(session.wake)
}

impl Locked {
    /// Reopens a run that has ended. The run is saved again, and checked again if its result has changed.
    pub async fn reopen(
        &mut self,
        actor: &str,
        session: &StoredSession,
        before: Before,
    ) -> Result<()> {
        debug_assert_eq!(self.run.state, RunState::Ended);
        let leaves_awake =
            before == Before::PullRequest && session.session.state == SessionState::Running;
        self.apply(Event::Reopened { leaves_awake }).await?;
        self.record(actor, "run.save", "since its session may have changed".to_owned()).await
    }
}
