//! Removing the environments that nobody has asked for lately.

use std::time::Duration;

use paddock_protocol::{TeamId, event};
use sqlx::PgPool;
use uuid::Uuid;

use super::recipe::PREFIX;
use crate::{
    catalog::templates, error::Result, identity::principal::SYSTEM, platform::runner::Round, trail,
    workflows::builds::layers,
};

const LIFETIME: Duration = Duration::from_hours(14 * 24);
/// A Dockerfile that copies every file gives a new environment for each commit. So beyond a team's newest
/// templates, a shorter time applies.
const NEWEST: i64 = 20;
const SHORT_LIFETIME: Duration = Duration::from_hours(6);

/// An environment that a waiting run or a warm pool needs is kept.
pub async fn remove_unused(round: Round) -> Result<()> {
    let db = &round.app.db;
    let unused = sqlx::query!(
        r#"select id as "id!", team_id as "team!", name as "name!"
           from (select *, row_number() over (partition by team_id order by used_at desc) as place
                 from templates where owner_id = $1 and starts_with(name, $2)) t
           where used_at < now() - make_interval(secs => case when place <= $3 then $4::float8 else $5 end)
             and not exists (select from pools where team_id = t.team_id and template = t.name)
             and not exists (select from runs where team_id = t.team_id and state in ('installing', 'queued')
                                 and progress #>> '{environment,template}' = t.name)"#,
        SYSTEM.0,
        PREFIX,
        NEWEST,
        LIFETIME.as_secs_f64(),
        SHORT_LIFETIME.as_secs_f64(),
    );
    for row in unused.fetch_all(db).await? {
        remove(db, row.team.into(), row.id, row.name).await?;
    }
    Ok(())
}

async fn remove(db: &PgPool, team: TeamId, id: Uuid, name: String) -> Result<()> {
    let mut tx = db.begin().await?;
    layers::lock(&mut tx, team).await?;
    // A run may have asked for the environment since it was listed.
    if templates::remove_if_unused_for(&mut tx, id, SHORT_LIFETIME).await? {
        layers::drop_unused(&mut tx, team).await?;
        let action = event::Action::new(trail::TIMER, "template.delete", Some(name));
        trail::administration(&mut tx, Some(team), action).await?;
    }
    Ok(tx.commit().await?)
}
