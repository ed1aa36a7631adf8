//! Taking a host out of service: gently, by taking away its access, or by giving it up for lost.

use paddock_protocol::{
    HostId, Name,
    api::User,
    event::{Action, Detail, Gap},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};

use crate::{
    catalog::hosts,
    error::{Error, Result},
    platform::changes::{Change, announce},
    sessions::{Phase, Stored, archive, lifecycle, placement, volumes},
    trail,
};

const MAX_LISTED_LOSSES: usize = 200;

fn missing(name: &Name) -> Error {
    Error::not_found(format!("there is no host {name}. `paddock host ls` lists them"))
}

async fn record(tx: &mut PgConnection, user: &User, action: &str, name: &Name) -> Result<()> {
    trail::administration(tx, None, Action::new(&user.name, action, Some(name.to_string()))).await
}

pub async fn drain(db: &PgPool, user: &User, name: &Name, draining: bool) -> Result<()> {
    let mut tx = db.begin().await?;
    let set = sqlx::query!(
        "update hosts set draining = $2 where name = $1 and not fenced returning id",
        name.as_str(),
        draining
    );
    set.fetch_optional(&mut *tx).await?.ok_or_else(|| missing(name))?;
    record(&mut tx, user, if draining { "host.drain" } else { "host.undrain" }, name).await?;
    Ok(tx.commit().await?)
}

/// Its sessions may well run on, so they stay where they are.
pub async fn revoke(db: &PgPool, user: &User, name: &Name) -> Result<()> {
    let mut tx = db.begin().await?;
    revoke_in(&mut tx, user, name).await?;
    Ok(tx.commit().await?)
}

async fn revoke_in(tx: &mut PgConnection, user: &User, name: &Name) -> Result<()> {
    let revoked = sqlx::query_scalar!(
        "update hosts set revoked = true, online_until = least(online_until, now()) where name = $1 and not fenced returning id",
        name.as_str()
    );
    revoked.fetch_optional(&mut *tx).await?.ok_or_else(|| missing(name))?;
    announce(tx, Change::Access).await?;
    record(tx, user, "host.revoke", name).await
}

/// The operator's word that the host is off. Only with `force` is anything given up that exists
/// nowhere else.
pub async fn fence(db: &PgPool, user: &User, name: &Name, force: bool) -> Result<()> {
    let mut tx = db.begin().await?;
    // Nothing new is placed on the host between the look at what it has and its revocation.
    placement::take_turn(&mut tx).await?;
    let host = hosts::list(&mut tx).await?.into_iter().find(|host| host.name == name.as_str());
    let host = host.ok_or_else(|| missing(name))?;
    if host.online && host.sessions > 0 {
        let detail = format!(
            "{name} is online, and has sessions. Run `paddock host drain {name}`, or power it off"
        );
        return Err(Error::conflict("in_use", detail));
    }
    if !force {
        require_no_losses(&mut tx, host.id, name).await?;
    }
    revoke_in(&mut tx, user, name).await?;
    tx.commit().await?;
    give_up_all(db, user, host.id, name).await.map_err(|error| {
        error.noting(&format!(
            "{name} is revoked, and partly fenced. `paddock host fence {name}` does the rest"
        ))
    })
}

async fn require_no_losses(tx: &mut PgConnection, host: HostId, name: &Name) -> Result<()> {
    let losses = sqlx::query_scalar!(
        r#"select loss as "loss!" from (
               select 1 as rank, format('the volume %s of team %s', v.name, t.name) as loss
               from volumes v join teams t on t.id = v.team_id where v.host_id = $1 and not v.doomed
               union all
               select 2, format('the session %s.%s, %s', s.name, t.name, coalesce((
                   select 'back to its snapshot ' || label from snapshots
                   where session_id = s.id and pack_id is not null and not doomed
                   order by expires_at is null desc, id desc limit 1
               ), 'whole'))
               from session_facts f join sessions s on s.id = f.session_id join teams t on t.id = s.team_id
               where f.host_id = $1 and f.phase <> 'archived' and s.goal <> 'deleted' and s.pool_id is null
                 and (s.archive_id is null or f.phase = 'packing')
               union all
               select 3, format('the snapshot %s.%s:%s', s.name, t.name, n.label)
               from unpacked_snapshots u join snapshots n using (id)
               join sessions s on s.id = n.session_id join teams t on t.id = s.team_id
               where u.host_id = $1 and n.layer_key is null
               union all
               select 4, format('the build of the template %s of team %s', p.name, t.name)
               from templates p join builds b on b.id = p.version_id join teams t on t.id = p.team_id
               join unpacked_snapshots u on u.id = b.layers[cardinality(b.layers)] where u.host_id = $1
           ) losses order by rank, loss"#,
        host.0
    );
    let mut losses = losses.fetch_all(tx).await?;
    if losses.is_empty() {
        return Ok(());
    }
    if losses.len() > MAX_LISTED_LOSSES {
        let more = losses.split_off(MAX_LISTED_LOSSES).len();
        losses.push(format!("and {more} more"));
    }
    Err(Error::conflict(
        "would_lose_data",
        format!(
            "fencing {name} would lose what only that host has:\n  {}\n`paddock host fence {name} --force` gives all of that up",
            losses.join("\n  ")
        ),
    ))
}

/// Each step can be repeated, and the host's name is free after the last.
async fn give_up_all(db: &PgPool, user: &User, host: HostId, name: &Name) -> Result<()> {
    let sessions = sqlx::query_scalar!(
        "select session_id from session_facts where host_id = $1 and state <> 'deleted' and phase <> 'archived'",
        host.0
    );
    for session in sessions.fetch_all(db).await? {
        let mut tx = db.begin().await?;
        let stored = lifecycle::lock(&mut tx, session.into()).await?;
        give_up(&mut tx, &user.name, &stored).await?;
        tx.commit().await?;
    }
    let mut tx = db.begin().await?;
    sqlx::query!(
        "with copies as (delete from snapshot_copies where host_id = $1), volumes as (delete from volumes where host_id = $1),
              lost as (update snapshots set doomed = true where host_id = $1 and pack_id is null)
         update hosts set fenced = true where id = $1",
        host.0
    )
    .execute(&mut *tx)
    .await?;
    record(&mut tx, user, "host.fence", name).await?;
    Ok(tx.commit().await?)
}

/// A session that goes back to a snapshot is left stopped, so that nobody works on in an older state unawares.
async fn give_up(tx: &mut PgConnection, actor: &str, stored: &Stored) -> Result<()> {
    let id = stored.session.id;
    sqlx::query!(
        "with snapshots as (
             update snapshots set state = 'failed', error = $2, doomed = true where session_id = $1 and state = 'pending'
         ) update restores set state = 'failed', error = $2 where session_id = $1 and state = 'pending'",
        id.0,
        "its host was fenced",
    )
    .execute(&mut *tx)
    .await?;
    volumes::release(tx, id).await?;
    if stored.goal == Goal::Deleted || (stored.archive.is_some() && stored.phase != Phase::Packing)
    {
        return archive::mark_archived(tx, id, None).await;
    }
    let newest = sqlx::query!(
        r#"with newest as (
               select * from snapshots where session_id = $1 and pack_id is not null and not doomed
               -- What a restore replaced is a state that its user has turned away from.
               order by expires_at is null desc, id desc limit 1 for share
           ), archive as (
               insert into snapshots (id, session_id, owner_id, host_id, label, is_checkpoint, doomed, with_memory, is_archive,
                                      cpus, memory_mib, disk_mib, pack_id, state, finished_at)
               select $2, session_id, owner_id, host_id, $2::uuid::text, false, false, false, true, cpus, memory_mib, disk_mib,
                      pack_id, 'done', finished_at from newest
           ), session as (
               update sessions set archive_id = $2, volumes = (
                   select coalesce(jsonb_agg(mount || '{"volume": null}'), '[]') from jsonb_array_elements(volumes) as mount
               ) from newest where sessions.id = $1
           ) select label, created_at from newest"#,
        id.0,
        uuid::Uuid::now_v7(),
    );
    let detail = match newest.fetch_optional(&mut *tx).await? {
        Some(it) => format!(
            "its host was fenced. Its disk is that of the snapshot {}, from {}",
            it.label,
            it.created_at.format("%F %R UTC")
        ),
        None => "its host was fenced, and it had no snapshot in the object store".to_owned(),
    };
    lifecycle::revise(tx, stored, Goal::Stopped, false).await?;
    archive::mark_archived(tx, id, Some(&detail)).await?;
    lifecycle::record(tx, actor, id, "session.fence", Some(detail)).await?;
    let reason = "its host was fenced, with any events that it had not shipped".to_owned();
    trail::record(tx, id, Detail::Gap(Gap { reason, lost: None })).await
}
