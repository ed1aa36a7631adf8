//! Schedules: runs that start by themselves, with the rights of whoever set them.
//!
//! A schedule keeps its run's request as it was given, and that request is checked afresh at each turn.

pub mod firing;
pub mod store;
mod timetable;

use paddock_protocol::{
    Name, TeamId,
    api::{Schedule, SetSchedule, User},
    event,
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use self::{store::StoredSchedule, timetable::Timetable};
use super::runs::start;
use crate::{
    catalog::secrets::env,
    error::{Error, Result, RunError},
    identity::{
        authorization::{self, Action},
        caller::Caller,
    },
    platform::{app::App, clock},
    trail,
};

const MAX_SCHEDULES: usize = 200;
/// Leaves the names of its runs room for a hyphen and a number.
const MAX_NAME_BYTES: usize = 50;

/// The caller may create runs in `team`. A schedule that is replaced becomes the caller's.
pub async fn set(
    app: &App,
    caller: &Caller,
    team: TeamId,
    name: &Name,
    request: SetSchedule,
) -> Result<Schedule> {
    let user = &caller.user;
    let SetSchedule { cron, time_zone, until, mut run } = request;
    let timetable = Timetable::parse(&cron, time_zone.as_deref().unwrap_or("UTC"))?;
    let next_at = timetable.next_after(clock::now())?;
    let fault = if name.as_str().len() > MAX_NAME_BYTES {
        Some("a schedule's name has at most 50 characters")
    } else if run.upload.is_some() || run.lfs_upload.is_some() {
        Some(
            "a schedule clones its repository each time, so it needs the repository's address and no upload",
        )
    } else if run.session.name.is_some() {
        Some("a schedule's runs are named after the schedule. Leave the session's name out")
    } else if run.limits.until.is_some() {
        Some("give a schedule's `until` as a time of day, beside `cron`")
    } else {
        None
    };
    fault.map_or(Ok(()), |fault| Err(Error::invalid(fault)))?;
    let team_name = sqlx::query_scalar!("select name from teams where id = $1", team.0);
    let team_name = team_name.fetch_one(&app.db).await?;
    if run.session.team.as_ref().is_some_and(|named| named.as_str() != team_name) {
        return Err(Error::invalid("the run's team is not the schedule's"));
    }
    run.session.team = team_name.parse().ok();
    let mut trial = run.clone();
    trial.session.name = format!("{name}-1").parse().ok();
    run.session.private = start::prepare(app, user, trial).await?.is_private();
    run.session.env = env::seal(&app.vault, team, run.session.env)?;

    let mut tx = app.db.begin().await?;
    store::lock_team(&mut tx, team).await?;
    let existing = store::of_team(&mut *tx, team).await?;
    let replaced = existing.iter().find(|it| it.name == name.as_str());
    match replaced {
        Some(replaced) => authorization::require(user, replaced.control(), || missing(name))?,
        None if existing.len() >= MAX_SCHEDULES => {
            return Err(Error::invalid(format!("a team has at most {MAX_SCHEDULES} schedules")));
        }
        None => {}
    }
    let schedule = StoredSchedule {
        id: replaced.map_or_else(Uuid::now_v7, |it| it.id),
        team,
        name: name.to_string(),
        owner: user.id,
        key: caller.key,
        cron: timetable.cron(),
        time_zone: timetable.time_zone(),
        until,
        request: run,
        next_at: Some(next_at),
        last_number: replaced.map_or(0, |it| it.last_number),
        last_run: replaced.and_then(|it| it.last_run.clone()),
        problem: None,
    };
    store::save(&mut tx, &schedule).await?;
    record(&mut tx, &user.name, &schedule, "schedule.set", &timetable.to_string()).await?;
    tx.commit().await?;
    describe(&app.db, schedule).await
}

/// The schedules of the teams that the user can see, or of one of those teams.
pub async fn list(db: &PgPool, user: &User, team: Option<TeamId>) -> Result<Vec<Schedule>> {
    let teams = team
        .map_or_else(|| Vec::from_iter(user.teams.iter().map(|it| it.team_id)), |team| vec![team]);
    let mut described = Vec::new();
    for team in teams {
        for schedule in
            store::of_team(db, team).await?.into_iter().filter(|it| it.is_visible_to(user))
        {
            described.push(describe(db, schedule).await?);
        }
    }
    Ok(described)
}

pub async fn find(db: &PgPool, user: &User, team: TeamId, name: &Name) -> Result<StoredSchedule> {
    let mut all = store::of_team(db, team).await?.into_iter();
    all.find(|it| it.name == name.as_str() && it.is_visible_to(user)).ok_or_else(|| missing(name))
}

/// Like [`find`], for someone who may change the schedule.
pub async fn find_controlled(
    db: &PgPool,
    user: &User,
    team: TeamId,
    name: &Name,
) -> Result<StoredSchedule> {
    let schedule = find(db, user, team, name).await?;
    authorization::require(user, schedule.control(), || missing(name)).map(|()| schedule)
}

/// The schedule's runs stay.
pub async fn delete(db: &PgPool, actor: &str, schedule: &StoredSchedule) -> Result<()> {
    let mut tx = db.begin().await?;
    store::remove(&mut tx, schedule.id).await?;
    record(&mut tx, actor, schedule, "schedule.delete", "its runs stay").await?;
    Ok(tx.commit().await?)
}

pub async fn describe(db: &PgPool, schedule: StoredSchedule) -> Result<Schedule> {
    let StoredSchedule {
        name,
        cron,
        time_zone,
        until,
        request: mut run,
        next_at,
        last_run,
        problem,
        ..
    } = schedule;
    let names = sqlx::query!(
        r#"select (select name from teams where id = $1) as "team!", (select name from users where id = $2) as "owner!""#,
        schedule.team.0,
        schedule.owner.0,
    );
    let names = names.fetch_one(db).await?;
    run.session.env.values_mut().for_each(String::clear);

    Ok(Schedule {
        name,
        team: names.team,
        owner: names.owner,
        cron,
        time_zone,
        until,
        run,
        next_at,
        last_run,
        problem,
    })
}

impl StoredSchedule {
    fn control(&self) -> Action {
        Action::Control { team: self.team, owner: self.owner }
    }

    fn is_visible_to(&self, user: &User) -> bool {
        let action = match self.request.session.private {
            true => Action::ViewPrivate { team: self.team, owner: self.owner },
            false => Action::View(self.team),
        };
        authorization::authorize(user, action).is_ok()
    }
}

fn missing(name: &Name) -> Error {
    RunError::ScheduleNotFound { name: name.to_string() }.into()
}

async fn record(
    tx: &mut PgConnection,
    actor: &str,
    schedule: &StoredSchedule,
    action: &str,
    detail: &str,
) -> Result<()> {
    let action = event::Action::new(actor, action, Some(format!("{}, {detail}", schedule.name)));
    trail::administration(tx, Some(schedule.team), action).await
}
