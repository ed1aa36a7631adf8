//! Taking a host out of service: gently, by taking away its access, or by giving it up for lost.

use paddock_protocol::{
    HostId, Name,
    api::User,
    event::{Action, Detail, Gap},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};

use crate::{
    changes::{Change, announce},
    error::{Error, Result},
    events,
    sessions::{Phase, Stored, archive, lifecycle},
    volumes,
};

fn missing(name: &Name) -> Error {
    Error::not_found(format!("there is no host {name}. `paddock host ls` lists them"))
}

async fn record(tx: &mut PgConnection, user: &User, action: &str, name: &Name) -> Result<()> {
    events::administration(tx, None, Action::new(&user.name, action, Some(name.to_string()))).await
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
pub async fn revoke(db: &PgPool, user: &User, name: &Name) -> Result<HostId> {
    let mut tx = db.begin().await?;
    let revoked = sqlx::query_scalar!(
        "update hosts set revoked = true, online_until = least(online_until, now()) where name = $1 and not fenced returning id",
        name.as_str()
    );
    let host = revoked.fetch_optional(&mut *tx).await?.ok_or_else(|| missing(name))?;
    announce(&mut tx, Change::Access).await?;
    record(&mut tx, user, "host.revoke", name).await?;
    tx.commit().await?;
    Ok(host.into())
}

/// The operator's word that the host is off. Each step can be repeated, and its name is free after the last.
pub async fn fence(db: &PgPool, user: &User, name: &Name) -> Result<()> {
    let hosts = super::list(&mut *db.acquire().await?).await?;
    if hosts.iter().any(|host| host.name == name.as_str() && host.online && host.sessions > 0) {
        let detail = format!(
            "{name} is online, and has sessions. Run `paddock host drain {name}`, or power it off"
        );
        return Err(Error::conflict("in_use", detail));
    }
    let host = revoke(db, user, name).await?;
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
               select * from snapshots where session_id = $1 and pack_id is not null and not doomed order by id desc limit 1 for share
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
    events::record(tx, id, Detail::Gap(Gap { reason, lost: None })).await
}
