//! Warm pools. A pool's members are ordinary sessions that nobody can see, with no egress, until a
//! create takes one and gives that member a name. A session never goes back to a pool.

use std::sync::Arc;

use paddock_protocol::{
    Name, SessionId, TeamId,
    api::{Pool, Resize, SessionState, SetPool, User},
    event,
    guest::{Command, Process, Target},
    host_link::{Capabilities, Goal, Image},
};
use sqlx::{PgConnection, PgPool, Postgres, Transaction};
use uuid::Uuid;

use crate::{
    catalog::templates,
    error::{Error, Result, SessionError},
    platform::{app::App, database::resources, leases::Fence, runner::Round},
    sessions::{
        self, admission, archive,
        draft::{Draft, SessionKind, Settings},
        guest::Attachment,
        intent,
        names::generate_name,
        settling::SETTLE_LIMIT,
        wait,
    },
    trail::{self, TIMER},
};

const MAX_COUNT: u32 = 100;
/// How long a pool waits after a failure, so that a broken template is not booted over and over.
const RETRY_SECONDS: f64 = 30.0;
/// The warm-up is audited like any other command, so its text explains it.
const WARM_UP: [&str; 3] = ["sh", "-c", ": Paddock warms up a member of its pool"];

pub async fn set(app: &App, user: &User, team: TeamId, request: SetPool) -> Result<()> {
    let SetPool { template, count, cpus, memory_mib, disk_mib } = request;
    if count > MAX_COUNT {
        return Err(Error::invalid(format!("a pool holds at most {MAX_COUNT} sessions")));
    }
    let (_, size) =
        templates::resolve(app, team, template.as_str(), Resize { cpus, memory_mib, disk_mib })
            .await?;
    let mut tx = app.db.begin().await?;
    sqlx::query!(
        "insert into pools (id, team_id, owner_id, template, cpus, memory_mib, disk_mib, count)
         values ($1, $2, $3, $4, $5, $6, $7, $8)
         on conflict (team_id, template, cpus, memory_mib, disk_mib) do update set count = $8, retry_at = now()",
        Uuid::now_v7(),
        team.0,
        user.id.0,
        template.as_str(),
        i64::from(size.cpus),
        i64::from(size.memory.0),
        i64::from(size.disk.0),
        i64::from(count),
    )
    .execute(&mut *tx)
    .await?;
    sqlx::query!("delete from pools where count = 0").execute(&mut *tx).await?;
    let action =
        event::Action::new(&user.name, "pool.set", Some(format!("{count} of {template}, {size}")));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}

pub async fn list(db: &PgPool, team: TeamId) -> Result<Vec<Pool>> {
    let rows = sqlx::query!(
        r#"select t.name as team, p.template, p.cpus, p.memory_mib, p.disk_mib, p.count, p.error,
                  (select count(*) from sessions s join session_facts f on f.session_id = s.id
                   where s.pool_id = p.id and s.goal <> 'deleted' and f.state = 'running') as "ready!"
           from pools p join teams t on t.id = p.team_id where t.id = $1 order by p.id"#,
        team.0
    );
    let pools = rows.fetch_all(db).await?.into_iter().map(|row| Pool {
        team: row.team,
        template: row.template,
        size: resources(row.cpus, row.memory_mib, row.disk_mib),
        count: row.count,
        ready: row.ready,
        error: row.error,
    });
    Ok(pools.collect())
}

/// Deletes the members of pools that are gone.
pub async fn discard_orphans(round: Round) -> Result<()> {
    let db = &round.app.db;
    let orphans = sqlx::query_scalar!(
        "select id from sessions where pool_id is not null and goal <> 'deleted' and pool_id not in (select id from pools)"
    );
    let discard = |id| async move { discard(db.begin().await?, id).await };
    round.each(orphans.fetch_all(db).await?, sessions::subject, discard).await
}

pub async fn fill_all(round: Round) -> Result<()> {
    let pools = sqlx::query!(
        "select p.id, p.template, t.name as team from pools p join teams t on t.id = p.team_id"
    );
    let pools = pools.map(|pool| {
        (pool.id, format!("pool {}, of {} in team {}", pool.id, pool.template, pool.team))
    });
    let pools = pools.fetch_all(&round.app.db).await?;
    round.spawn_each(pools, |(_, subject)| subject.clone(), fill_if_due).await
}

/// A pool that waits for its next try still counts as failing.
async fn fill_if_due(app: Arc<App>, (id, _): (Uuid, String), fence: Fence) -> Result<()> {
    let waiting =
        sqlx::query_scalar!("select error from pools where id = $1 and retry_at > now()", id);
    if let Some(error) = waiting.fetch_optional(&app.db).await?.flatten() {
        return Err(SessionError::PoolFailed(error).into());
    }
    let filled = fill(&app, id, fence).await;
    let mut tx = fence.begin(&app.db).await?;
    sqlx::query!(
        "update pools set error = $2,
             retry_at = now() + make_interval(secs => case when $2::text is null then 0 else $3::float8 end)
         where id = $1 and coalesce(error, $2) is not null",
        id,
        filled.as_ref().err().map(Error::to_string),
        RETRY_SECONDS,
    )
    .execute(&mut *tx)
    .await?;
    tx.commit().await?;
    filled
}

pub async fn remove_for_template(
    tx: &mut PgConnection,
    team: TeamId,
    template: &Name,
) -> Result<()> {
    sqlx::query!(
        "delete from pools where team_id = $1 and template = $2",
        team.0,
        template.as_str(),
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Leaves the session alone if someone has taken it in the meantime.
async fn discard(mut tx: Transaction<'static, Postgres>, id: Uuid) -> Result<()> {
    let stored = intent::lock(&mut tx, id.into()).await?;
    // After a restore, someone may have taken the session without the database knowing.
    let is_unconfirmed = sqlx::query_scalar!(
        r#"select exists (select from restored_sessions where session_id = $1 and hold is null) as "it!""#,
        id
    );
    if stored.is_pooled && !is_unconfirmed.fetch_one(&mut *tx).await? {
        intent::revise(&mut tx, &stored, Goal::Deleted, false).await?;
        archive::note_halt(&mut tx, &stored, Goal::Deleted).await?;
        intent::record(
            &mut tx,
            TIMER,
            id.into(),
            "session.delete",
            Some("unused, from a warm pool".to_owned()),
        )
        .await?;
    }
    Ok(tx.commit().await?)
}

async fn fill(app: &Arc<App>, id: Uuid, fence: Fence) -> Result<()> {
    let pool = sqlx::query!(
        "select team_id, owner_id, template, cpus, memory_mib, disk_mib, count from pools where id = $1",
        id
    );
    let Some(pool) = pool.fetch_optional(&app.db).await? else { return Ok(()) };
    let team = pool.team_id.into();
    let size = resources(pool.cpus, pool.memory_mib, pool.disk_mib);
    let (origin, _) = templates::resolve(app, team, &pool.template, size.into()).await?;
    let layer = if let Image::Layer(layer) = origin.image { Some(layer.0) } else { None };
    let members = sqlx::query!(
        "select s.id, s.layer_id, f.state = 'failed' as \"has_failed!\", f.detail, h.draining or h.revoked or not h.capabilities @> $2
                or exists (select from restored_sessions where session_id = s.id and hold is not null) as \"is_retired!\"
         from sessions s join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
         where s.pool_id = $1 and s.goal <> 'deleted' order by s.id",
        id,
        serde_json::to_value(Capabilities::current())?,
    );
    let mut kept = 0;
    let mut failure = None;
    for member in members.fetch_all(&app.db).await? {
        if member.has_failed {
            failure = Some(member.detail.unwrap_or_else(|| "a member failed".to_owned()));
        } else if member.layer_id == layer && !member.is_retired && kept < pool.count {
            kept += 1;
            continue;
        }
        discard(fence.begin(&app.db).await?, member.id).await?;
    }
    if let Some(reason) = failure {
        return Err(SessionError::PoolFailed(reason).into());
    }
    for _ in kept..pool.count {
        let owner = pool.owner_id.into();
        let name = generate_name("pool");
        let origin = origin.clone();
        let draft = Draft {
            team,
            owner,
            name,
            origin,
            size,
            kind: SessionKind::Pooled(id),
            settings: Settings::default(),
        };
        let mut tx = fence.begin(&app.db).await?;
        let member = admission::admit(&mut tx, &draft).await?;
        tx.commit().await?;
        // A member that misses its warm-up is only slower.
        tokio::spawn(warm_up(app.clone(), member));
    }
    Ok(())
}

/// A restored VM loads each page of its memory at the first touch. Loading is most of the time that the VM's
/// first command takes, and nobody is waiting yet.
async fn warm_up(app: Arc<App>, member: SessionId) -> Result<()> {
    let stored =
        wait(&app, member, SETTLE_LIMIT, |it| it.session.state != SessionState::Starting).await?;
    if !stored.is_pooled || stored.session.state != SessionState::Running {
        return Ok(());
    }
    let command = Command::Argv(WARM_UP.map(String::from).into());
    let target = Target::Process(Process { command, ..Process::default() });
    Attachment::unattended(app, TIMER.to_owned(), stored, target).answer().await
}
