//! Stopping the work of someone who has lost the use of a team: their runs, sessions and builds. Whoever has left a
//! team also loses their personal secrets there.
//!
//! A departure is a row, written together with the removal. The request that removes the person
//! carries the departure out. If that request or its server dies first, a background job does.

use std::time::Duration;

use futures_util::future::try_join_all;
use paddock_protocol::{
    RunId, SessionId, TeamId, UserId,
    api::{RunState, SessionState},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::runs;
use crate::{
    catalog::secrets,
    error::{Error, Result, UserError},
    identity::{
        authorization::{self, Action},
        users,
    },
    platform::{app::App, runner::Round},
    sessions::{self, StoredSession, lifecycle, policy::enforcement},
};

/// Clients give up on an answer after three minutes.
const WAIT_LIMIT: Duration = Duration::from_secs(150);

pub struct Departure {
    id: Uuid,
    user: UserId,
    /// `None` for all teams.
    team: Option<TeamId>,
    actor: String,
}

/// The runs and sessions that have been told to stop.
#[derive(Default)]
struct Stopping {
    runs: Vec<RunId>,
    sessions: Vec<SessionId>,
}

impl Departure {
    /// Records a departure. Call this function in the transaction that removes the user, or changes their
    /// role.
    pub async fn record(
        tx: &mut PgConnection,
        actor: &str,
        user: UserId,
        team: Option<TeamId>,
    ) -> Result<Self> {
        let id = Uuid::now_v7();
        sqlx::query!(
            "insert into departures (id, user_id, team_id, actor) values ($1, $2, $3, $4)",
            id,
            user.0,
            team.map(|team| team.0),
            actor,
        )
        .execute(tx)
        .await?;
        Ok(Self { id, user, team, actor: actor.to_owned() })
    }

    /// Returns once the runs are saved and the sessions are paused.
    pub async fn carry_out(self, app: &App) -> Result<()> {
        let Stopping { runs, sessions } = self.stop_work(&app.db).await?;
        let all_stopped = async {
            try_join_all(runs.iter().map(|run| until_ended(app, *run))).await?;
            try_join_all(sessions.iter().map(|id| until_halted(app, &self.actor, *id))).await
        };
        let unfinished =
            |why: String| Error::from(UserError::StillStopping { why: why.to_string() });
        let late = "their work is still being saved or paused. See `paddock runs` and `paddock ls`";
        let halted = tokio::time::timeout(WAIT_LIMIT, all_stopped).await;
        let halted = halted.map_err(|_| unfinished(late.to_owned()))??;
        match halted.iter().find(|stored| !is_halted(stored)) {
            None => Ok(()),
            Some(StoredSession { session, .. }) => Err(unfinished(format!(
                "the host {} has not yet paused {}. It does so as soon as it can",
                session.host, session.name
            ))),
        }
    }

    /// Tells the user's work to stop. Waits for no host, and can be repeated. If one run or session cannot be
    /// stopped, the rest still are, and the departure stays for the next try.
    async fn stop_work(&self, db: &PgPool) -> Result<Stopping> {
        let user = users::load(db, self.user).await?;
        let has_lost = |team: Uuid| {
            self.team.is_none_or(|only| only.0 == team)
                && authorization::authorize(&user, Action::Use(team.into())).is_err()
        };
        if let Some(amendment) = secrets::delete_left_behind(db, &self.actor, &user).await? {
            enforcement::commit(amendment).await?;
        }
        let mut stopping = Stopping::default();
        let mut outcome = Ok(());
        let runs = sqlx::query!(
            "select id, team_id from runs where owner_id = $1 and state <> 'ended'",
            self.user.0
        );
        for run in runs.fetch_all(db).await?.into_iter().filter(|run| has_lost(run.team_id)) {
            let cancelled = runs::cancel_and_seal(db, &self.actor, run.id.into()).await;
            outcome = outcome.and(cancelled.map_err(|it| it.about(&format!("run {}", run.id))));
            stopping.runs.push(run.id.into());
        }
        // A run pauses its own session, once its work is saved.
        let sessions = sqlx::query!(
            r#"select s.id, s.team_id, s.is_builder,
                      exists (select from runs where session_id = s.id and state <> 'ended') as "has_run!"
               from sessions s where s.owner_id = $1 and s.goal in ('running', 'paused') and s.pool_id is null"#,
            self.user.0,
        );
        for session in sessions.fetch_all(db).await?.into_iter().filter(|it| has_lost(it.team_id)) {
            // A build would wake its builder for the next step.
            let goal = if session.is_builder { Goal::Deleted } else { Goal::Paused };
            if !session.has_run {
                let halted = halt(db, &self.actor, session.id.into(), goal).await;
                outcome =
                    outcome.and(halted.map_err(|it| it.about(&sessions::subject(&session.id))));
            }
            stopping.sessions.push(session.id.into());
        }
        outcome?;
        sqlx::query!("delete from departures where id = $1", self.id).execute(db).await?;
        Ok(stopping)
    }
}

/// Carries out the departures that their own requests left unfinished.
pub async fn catch_up(round: Round) -> Result<()> {
    let db = &round.app.db;
    let left =
        sqlx::query!("select id, user_id, team_id, actor from departures").map(|row| Departure {
            id: row.id,
            user: row.user_id.into(),
            team: row.team_id.map(TeamId),
            actor: row.actor,
        });
    let stop = |departure: Departure| async move { departure.stop_work(db).await.map(drop) };
    round
        .each(left.fetch_all(db).await?, |departure| format!("user {}", departure.user), stop)
        .await
}

/// A session that has failed or been deleted meanwhile is refused, and needs nothing more.
async fn halt(db: &PgPool, actor: &str, session: SessionId, goal: Goal) -> Result<()> {
    match lifecycle::halt(db, actor, session, goal).await {
        Err(error) if error.is_refusal() => Ok(()),
        halted => halted,
    }
}

/// A run in quarantine is saved once the quarantine is lifted.
async fn until_ended(app: &App, run: RunId) -> Result<()> {
    runs::wait(app, run, WAIT_LIMIT, |run| run.state == RunState::Ended || run.is_held())
        .await
        .map(drop)
}

/// A run that has failed may have left its session running. A session that its host cannot pause is
/// powered off.
async fn until_halted(app: &App, actor: &str, session: SessionId) -> Result<StoredSession> {
    // A run in quarantine still needs the wake that it is owed.
    if sessions::load(&app.db, session).await?.quarantine.is_none() {
        halt(&app.db, actor, session, Goal::Paused).await?;
    }
    let is_final = |it: &StoredSession| is_halted(it) || !it.session.host_online;
    let has_refused = |it: &StoredSession| {
        it.session.state == SessionState::Running && it.session.detail.is_some()
    };
    let stored =
        sessions::wait(app, session, WAIT_LIMIT, |it| is_final(it) || has_refused(it)).await?;
    if !has_refused(&stored) {
        return Ok(stored);
    }
    halt(&app.db, actor, session, Goal::Stopped).await?;
    sessions::wait(app, session, WAIT_LIMIT, is_final).await
}

fn is_halted(stored: &StoredSession) -> bool {
    use SessionState::{Deleted, Failed, Paused, Stopped};
    matches!(stored.session.state, Paused | Stopped | Failed | Deleted)
}
