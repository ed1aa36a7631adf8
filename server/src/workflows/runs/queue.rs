//! The queue of runs. The team with the fewest runs at work goes first, and within a team the oldest run.
//!
//! A run that fits may overtake a run that waits for room. Overtaking ends once the waiting run would fit but
//! for the runs that have overtaken it. From then on all runs wait for that run, so a large run gets its
//! turn. A run that has started keeps its room until it ends, also while its session is paused.

use std::collections::{HashSet, VecDeque};

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    Mebibytes, Name, RunId, SessionId, UserId,
    api::{CreateSession, Labels, RunOutcome, RunState},
    host_link::Goal,
    run::{Supervision, millionths},
};
use sqlx::PgConnection;
use uuid::Uuid;

use super::{
    locked::Locked,
    machine::Event,
    record,
    run::{self, StoredRun},
    setup_access, store,
};
use crate::{
    catalog::{run_settings, secrets::env},
    error::{ErrorKind, PlacementError, Result, Retry, RunError},
    identity::users,
    platform::{
        app::App,
        clock, requester,
        runner::{Round, failures},
    },
    sessions::{
        self,
        create::{self, create_with},
        intent, lifecycle,
        placement::{self, PlacementRequest},
    },
};

const DEFAULT_TIMEOUT_SECONDS: u32 = 8 * 3600;
const DEFAULT_STALL_SECONDS: u32 = 30 * 60;
const BEHIND: &str = "an earlier run is waiting for room, and has the next turn";

/// What the queue does after it has tried one run.
enum Next {
    /// The run has left the queue, which may have changed the order of the teams.
    Reorder,
    /// The runs behind this run may go ahead.
    Overtake,
    /// The run cannot start for a reason other than room, and is left alone for a few seconds.
    Postpone,
    /// The runs behind this run wait for it.
    Wait,
}

/// What decides where a run's session fits. Of runs with the same demand, only the first needs to be tried.
#[derive(PartialEq)]
struct Demand {
    size: (Option<u32>, Option<Mebibytes>, Option<Mebibytes>),
    host_labels: Labels,
    from: Option<String>,
    volumes: Vec<Name>,
    session: Option<SessionId>,
}

impl Demand {
    fn of(run: &StoredRun) -> Self {
        let request = &run.plan.request.session;
        Self {
            size: (request.cpus, request.memory_mib, request.disk_mib),
            host_labels: request.host_labels.clone(),
            from: request.from.clone(),
            volumes: request.volumes.iter().map(|volume| volume.name.clone()).collect(),
            session: run.session,
        }
    }
}

pub async fn admit(round: Round) -> Result<()> {
    let app = &round.app;
    let mut tried = HashSet::new();
    let mut unmet = Vec::new();
    let mut line = in_order(app).await?;
    while let Some(id) = line.pop_front() {
        if !tried.insert(id) {
            continue;
        }
        let next = try_to_start(app, id.into(), &mut unmet).await;
        if !next
            .as_ref()
            .is_err_and(|error| matches!(error.kind(), ErrorKind::Run(RunError::Changed)))
        {
            failures::record(&app.db, round.job.name, &run::subject(&id), &next).await;
        }
        match next {
            Ok(Next::Reorder) => line = in_order(app).await?,
            Ok(Next::Overtake) => {}
            Ok(Next::Wait) => {
                return note_all_behind(app, line.into_iter().filter(|id| !tried.contains(id)))
                    .await;
            }
            Ok(Next::Postpone) | Err(_) => store::postpone(&app.db, id.into()).await?,
        }
    }
    Ok(())
}

async fn note_all_behind(app: &App, runs: impl Iterator<Item = Uuid>) -> Result<()> {
    for id in runs {
        let note = async {
            let run = run::load(&app.db, id.into()).await?;
            match run.state {
                RunState::Queued => run.note_wait(&app.db, BEHIND.to_owned()).await,
                _ => Ok(()),
            }
        };
        // A run may be cancelled or purged at any moment.
        if let Err(error) = note.await {
            tracing::debug!(run = %id, "{error}");
        }
    }
    Ok(())
}

/// `unmet` has the demands that no host has had room for in this round, each with the refusal.
async fn try_to_start(app: &App, id: RunId, unmet: &mut Vec<(Demand, String)>) -> Result<Next> {
    let run = run::load(&app.db, id).await?;
    let is_late = run.attempt.limits.until.is_some_and(|until| until < clock::now());
    if run.state != RunState::Queued || is_late {
        return Ok(Next::Overtake);
    }
    let demand = Demand::of(&run);
    if let Some((_, refusal)) = unmet.iter().find(|(unmet, _)| *unmet == demand) {
        return run.note_wait(&app.db, refusal.clone()).await.map(|()| Next::Overtake);
    }
    let requester = run.attempt.requester.clone().map(requester::Saved::restore);
    let Err(error) = requester::scope(requester, start(app, &run)).await else {
        return Ok(Next::Reorder);
    };
    match error.retry() {
        Retry::WhenUnblocked | Retry::WhenHostIsBack => {
            run.note_wait(&app.db, error.to_string()).await?;
            if !matches!(error.kind(), ErrorKind::Placement(PlacementError::NoRoom { .. })) {
                return Ok(Next::Postpone);
            }
            unmet.push((demand, error.to_string()));
            Ok(if fits_but_for_overtakers(app, &run).await? { Next::Wait } else { Next::Overtake })
        }
        // The owner has lost the team, and the departure is about to cancel the run.
        Retry::Never if is_departing(app, run.owner).await? => Ok(Next::Postpone),
        Retry::Never => {
            let verdict = (RunOutcome::Failed, format!("its session cannot be made: {error}"));
            run.store(app, Event::Aborted { verdict, save_error: None }).await?;
            Ok(Next::Reorder)
        }
        Retry::Soon | Retry::WhenStoreIsMended | Retry::WhenFaultIsMended => Err(error),
    }
}

/// Whether a run that has found no room would have found some, had no later run started.
async fn fits_but_for_overtakers(app: &App, run: &StoredRun) -> Result<bool> {
    let request = match run.session {
        Some(session) => lifecycle::placement_to_wake(&sessions::load(&app.db, session).await?),
        None => {
            let owner = users::load(&app.db, run.owner).await?;
            create::draft(app, &owner, &session_request(app, run)?).await?.0.placement()
        }
    };
    let overtakers = sqlx::query_scalar!(
        r#"with later as (select * from runs where queued_at > (select queued_at from runs where id = $1))
           select session_id as "id!" from later where session_id is not null
           union select (a.progress ->> 'helper')::uuid from later join run_attempts a on a.run_id = later.id
           where later.state = 'checking' and a.progress ->> 'helper' is not null"#,
        run.id.0
    );
    // The hosts' usage and the overtakers' shares must be of one instant. An overtaker that let go between the
    // two reads would count as used and not be taken off, and the next run would take the room.
    let mut db = app.db.begin_with("begin isolation level repeatable read, read only").await?;
    let overtakers = overtakers.fetch_all(&mut *db).await?;
    let request = PlacementRequest { is_from_queue: true, ..request };
    placement::fits_without(&mut db, &request, &overtakers).await
}

/// Waking a session checks only for free room, some of which may be reserved for other runs.
async fn require_room_to_continue(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    let stored = intent::lock(tx, session).await?;
    if stored.holds_memory {
        return Ok(());
    }
    placement::lock(tx).await?;
    placement::check_quota_from_queue(tx, stored.team, 0, stored.room_to_wake()).await?;
    let request = PlacementRequest { is_from_queue: true, ..lifecycle::placement_to_wake(&stored) };
    placement::choose(tx, &request).await.map(drop)
}

async fn is_departing(app: &App, user: UserId) -> Result<bool> {
    let departure = sqlx::query!("select id from departures where user_id = $1 limit 1", user.0);
    Ok(departure.fetch_optional(&app.db).await?.is_some())
}

fn session_request(app: &App, run: &StoredRun) -> Result<CreateSession> {
    let request = &run.plan.request.session;
    Ok(CreateSession {
        template: run.progress.environment.template.clone().or(request.template.clone()),
        env: env::open(&app.vault, run.team, &request.env)?,
        ..request.clone()
    })
}

async fn in_order(app: &App) -> Result<VecDeque<Uuid>> {
    let line = sqlx::query_scalar!(
        "select id from runs r where state = 'queued' and retry_at <= now()
         order by (select count(*) from runs where team_id = r.team_id and state not in ('installing', 'queued', 'ended')), queued_at
        "
    );
    Ok(line.fetch_all(&app.db).await?.into())
}

/// Ends the queued runs whose deadline has passed. The times are compared here, since a time that Postgres
/// cannot read would fail the query for every run.
pub async fn end_late(round: Round) -> Result<()> {
    let db = &round.app.db;
    let queued = sqlx::query!(
        "select distinct on (r.id) r.id, a.progress #>> '{limits,until}' as until
         from runs r join run_attempts a on a.run_id = r.id where r.state = 'queued' order by r.id, a.number desc"
    );
    let has_passed = |until: &str| until.parse::<DateTime<Utc>>().is_ok_and(|it| it < clock::now());
    let mut late = queued.fetch_all(db).await?;
    late.retain(|row| row.until.as_deref().is_some_and(has_passed));
    let end = |id: Uuid| async move {
        let mut locked = Locked::take(db, id.into()).await?;
        if locked.run.state == RunState::Queued {
            let reason = "its deadline passed while it waited for room".to_owned();
            locked.stop((RunOutcome::TimedOut, reason)).await?;
        }
        locked.commit().await
    };
    round.each(late.into_iter().map(|row| row.id).collect(), run::subject, end).await
}

async fn start(app: &App, run: &StoredRun) -> Result<()> {
    let now = clock::now();
    let limits = run.attempt.limits;
    let timeout =
        limits.timeout_seconds.or(limits.until.is_none().then_some(DEFAULT_TIMEOUT_SECONDS));
    let deadline = timeout
        .map(|seconds| now + TimeDelta::seconds(seconds.into()))
        .into_iter()
        .chain(limits.until)
        .min();
    let supervision = Supervision {
        jobs: run.job_prefix(),
        deadline,
        stall_seconds: Some(limits.stall_seconds.unwrap_or(DEFAULT_STALL_SECONDS)),
        budget: limits.budget_usd.map(millionths),
        prices: run_settings::prices(&app.db, run.team).await?,
        is_sealed: false,
        until: limits.until,
        calls_home: run.profile().map(|profile| profile.calls_home.clone()).unwrap_or_default(),
    };
    let setup = match run.session {
        Some(_) => Default::default(),
        None => setup_access::of(&app.db, run.team, run.owner, &run.plan.request).await?,
    };
    // The lock keeps a cancellation from leaving a session behind.
    let mut locked = run.lock(&app.db).await?;
    let session = if let Some(session) = run.session {
        require_room_to_continue(&mut locked.tx, session).await?;
        locked.supervise(session, Some(Goal::Running), |old| *old = supervision).await?;
        session
    } else {
        let owner = users::load(&app.db, run.owner).await?;
        let key = format!("run {}", run.id);
        let request = session_request(app, run)?;
        let created = create_with(app, &owner, request, Some(&key), |settings| {
            settings.run = Some(supervision);
            settings.is_from_queue = true;
            settings.key = run.key;
            settings.access.repository = run.cloned_repo();
            settings.access.origin =
                run.plan.request.repo.as_ref().and_then(|repo| repo.parse().ok());
            settings.access.setup = setup;
        });
        created.await?
    };
    locked.apply(Event::Admitted { session, at: now, deadline }).await?;
    record::task(&mut locked).await?;
    locked.commit().await
}
