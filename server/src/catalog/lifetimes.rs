//! A team's default and greatest `--idle` and `--ttl`. They apply as a session is made.

use paddock_protocol::{
    TeamId,
    api::{Lifetimes, User},
    duration::check_seconds,
    event::Action,
};
use sqlx::{PgExecutor, PgPool};

use crate::{
    error::{Error, Result},
    identity::teams,
    trail,
};

pub async fn load(db: impl PgExecutor<'_>, team: TeamId) -> Result<Lifetimes> {
    let stored = sqlx::query_scalar!("select lifetimes from teams where id = $1", team.0);
    Ok(serde_json::from_value(stored.fetch_one(db).await?)?)
}

pub async fn set(db: &PgPool, user: &User, team: TeamId, lifetimes: Lifetimes) -> Result<()> {
    let Lifetimes { idle_seconds, max_idle_seconds, ttl_seconds, max_ttl_seconds } = lifetimes;
    for (field, seconds) in [
        ("idle_seconds", idle_seconds),
        ("max_idle_seconds", max_idle_seconds),
        ("ttl_seconds", ttl_seconds),
        ("max_ttl_seconds", max_ttl_seconds),
    ] {
        if seconds == Some(0) {
            return Err(Error::invalid("a time cannot be 0. Leave it out to have no limit"));
        }
        check_seconds(field, seconds).map_err(Error::invalid)?;
    }
    apply(lifetimes, None, None)?;
    let mut tx = db.begin().await?;
    teams::save_lifetimes(&mut tx, team, lifetimes).await?;
    let action =
        Action::new(&user.name, "team.lifetimes", Some(serde_json::to_string(&lifetimes)?));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}

/// The seconds of idleness and of life that a new session gets, if it asks for these.
pub fn apply(
    team: Lifetimes,
    idle: Option<u32>,
    ttl: Option<u32>,
) -> Result<(Option<u32>, Option<u32>)> {
    Ok((
        within("--idle", idle.or(team.idle_seconds), team.max_idle_seconds)?,
        within("--ttl", ttl.or(team.ttl_seconds), team.max_ttl_seconds)?,
    ))
}

fn within(flag: &str, asked: Option<u32>, greatest: Option<u32>) -> Result<Option<u32>> {
    match asked.zip(greatest) {
        Some((asked, greatest)) if asked > greatest => {
            let [asked, greatest] = [asked, greatest].map(paddock_text::duration);
            Err(Error::invalid(format!(
                "{flag} {asked} is more than the team's greatest, which is {greatest}. Ask for that or less"
            )))
        }
        _ => Ok(asked.or(greatest)),
    }
}
