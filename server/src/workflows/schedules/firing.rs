//! Starting a schedule's runs. A run is written in the transaction that moves its schedule on, so each turn starts
//! one run at most, however many servers there are and wherever one dies. The next turn is counted from the
//! present, so any number of missed turns come to one.

use chrono::{DateTime, Utc};
use paddock_protocol::{RunId, api::User};
use uuid::Uuid;

use super::{
    record,
    store::{self, StoredSchedule},
    timetable::Timetable,
};
use crate::{
    catalog::secrets::env,
    error::{AccessError, Error, ErrorKind, Result, RunError},
    identity::{
        authorization::{self, Action},
        caller::Caller,
    },
    platform::{app::App, clock, requester, runner::Round},
    trail,
    workflows::runs::{rerun::free_name, start, store::Origin},
};

/// Takes the schedules that are due, and those whose owners may have lost their access.
pub async fn fire_due(round: Round) -> Result<()> {
    let app = &round.app;
    let due = sqlx::query_scalar!(
        "select s.id from schedules s where next_at <= now() or next_at is not null and not exists (
             select from api_keys k join users u on u.id = k.user_id
             left join memberships m on (m.user_id, m.team_id) = (u.id, s.team_id)
             where k.id = s.key_id and coalesce(k.expires_at > now(), true) and not u.is_suspended
               and (u.admin or m.role <> 'auditor'))
         order by next_at"
    );
    let subject = |id: &Uuid| format!("schedule {id}");
    round.each(due.fetch_all(&app.db).await?, subject, |id| take_turn(app, id)).await
}

async fn take_turn(app: &App, id: Uuid) -> Result<()> {
    let Some(schedule) = store::load(&app.db, id).await? else { return Ok(()) };
    let Some(due) = schedule.next_at else { return Ok(()) };
    let owner = match owner(app, &schedule).await {
        // After a restore, the schedule waits until an admin has vouched for the keys.
        Err(error) if *error.kind() == ErrorKind::Access(AccessError::AwaitsAdoption) => {
            return Ok(());
        }
        Err(error) if error.is_refusal() => {
            let why = "it has stopped, since its owner or the key that set it has lost access. Set it again";
            return note_problem(app, &schedule, None, why.to_owned()).await;
        }
        owner => owner?,
    };
    let now = clock::now();
    if due > now {
        return Ok(());
    }
    let next_at = Some(Timetable::parse(&schedule.cron, &schedule.time_zone)?.next_after(now)?);
    match start_run(app, &owner, &schedule, trail::TIMER, due, next_at).await {
        Err(error) if *error.kind() == ErrorKind::Run(RunError::Changed) => Ok(()),
        Err(error) if error.is_refusal() => {
            let why = format!("its turn of {} UTC started no run: {error}", due.format("%F %R"));
            note_problem(app, &schedule, next_at, why).await
        }
        started => started.map(drop),
    }
}

/// Starts a run now, and leaves the schedule's turns as they are.
pub async fn fire(app: &App, actor: &str, schedule: &StoredSchedule) -> Result<RunId> {
    let stopped =
        || Error::invalid(format!("the schedule {} has stopped. Set it again", schedule.name));
    schedule.next_at.ok_or_else(stopped)?;
    // The owner's refusal is not the caller's, whose own key is good.
    let owner = owner(app, schedule)
        .await
        .map_err(|error| if error.is_refusal() { stopped() } else { error })?;
    start_run(app, &owner, schedule, actor, clock::now(), schedule.next_at).await
}

/// The schedule's owner, with the scope of the key that set the schedule.
async fn owner(app: &App, schedule: &StoredSchedule) -> Result<User> {
    // Whoever fires the schedule is not using its key, so their address must not be noted as that key's.
    let owner = requester::scope(None, Caller::with_key(&app.db, schedule.key)).await?.user;
    let has_left = || Error::invalid("the schedule's owner has left its team");
    authorization::require(&owner, Action::Create(schedule.team), has_left).map(|()| owner)
}

async fn start_run(
    app: &App,
    owner: &User,
    schedule: &StoredSchedule,
    actor: &str,
    due: DateTime<Utc>,
    next_at: Option<DateTime<Utc>>,
) -> Result<RunId> {
    let (name, last_number) =
        free_name(&app.db, schedule.team, &schedule.name, schedule.last_number + 1).await?;
    let timetable = Timetable::parse(&schedule.cron, &schedule.time_zone)?;
    let mut request = schedule.request.clone();
    request.session.name = Some(name.clone());
    request.session.env = env::open(&app.vault, schedule.team, &request.session.env)?;
    request.limits.until =
        schedule.until.map(|until| timetable.deadline(until, due, clock::now())).transpose()?;
    let prepared = start::prepare(app, owner, request).await?;

    let mut tx = app.db.begin().await?;
    if !store::lock_unchanged(&mut tx, schedule).await? {
        return Err(RunError::Changed.into());
    }
    let at_work = sqlx::query_scalar!(
        "select name from runs where schedule_id = $1 and state <> 'ended'",
        schedule.id
    );
    if let Some(run) = at_work.fetch_optional(&mut *tx).await? {
        return Err(RunError::ScheduleBusy { run }.into());
    }
    let origin = Origin { schedule: Some(schedule.id), ..Origin::default() };
    let id = start::accept(&mut tx, owner, prepared, origin).await?;
    store::save(
        &mut tx,
        &StoredSchedule { next_at, last_number, problem: None, ..schedule.clone() },
    )
    .await?;
    record(&mut tx, actor, schedule, "schedule.fire", name.as_str()).await?;
    tx.commit().await?;
    Ok(id)
}

/// Does nothing if another server has taken the turn meanwhile.
async fn note_problem(
    app: &App,
    schedule: &StoredSchedule,
    next_at: Option<DateTime<Utc>>,
    why: String,
) -> Result<()> {
    let mut tx = app.db.begin().await?;
    if store::lock_unchanged(&mut tx, schedule).await? {
        let action = if next_at.is_some() { "schedule.skip" } else { "schedule.stop" };
        store::save(
            &mut tx,
            &StoredSchedule { next_at, problem: Some(why.clone()), ..schedule.clone() },
        )
        .await?;
        record(&mut tx, trail::TIMER, schedule, action, &why).await?;
    }
    Ok(tx.commit().await?)
}
