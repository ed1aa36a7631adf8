//! Fencing: giving a host up for lost, and falling back on what the object store has of its sessions.

use paddock_protocol::{
    HostId, Name,
    api::User,
    event::{Detail, Gap},
    host_link::Goal,
};
use sqlx::{PgConnection, PgPool};

use crate::{
    catalog::hosts::{self, record_change, revoke_in},
    error::{HostError, Result},
    sessions::{
        Phase, StoredSession, archive, intent, placement,
        store::{copies, restores, rows, snapshots},
        volumes,
    },
    trail,
};

const MAX_LISTED_LOSSES: usize = 200;

/// Fences a host, on the operator's word that the host is off. Only with `force` is anything given up that
/// exists nowhere else.
pub async fn fence(db: &PgPool, user: &User, name: &Name, force: bool) -> Result<()> {
    let mut tx = db.begin().await?;
    // Nothing new is placed on the host between the look at what it has and its revocation.
    placement::lock(&mut tx).await?;
    let host = hosts::list(&mut tx).await?.into_iter().find(|host| host.name == name.as_str());
    let host = host.ok_or_else(|| hosts::missing(name))?;
    if host.online && host.sessions > 0 {
        return Err(HostError::InUse { name: name.to_string() }.into());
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
               from volumes v join teams t on t.id = v.team_id where v.host_id = $1 and not v.is_garbage
               union all
               select 2, format('the session %s.%s, %s', s.name, t.name, coalesce((
                   select 'back to its snapshot ' || label from snapshots
                   where session_id = s.id and pack_id is not null and not is_garbage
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
    Err(HostError::WouldLoseData { name: name.to_string(), losses: losses.join("\n  ") }.into())
}

/// Each step can be repeated, and the host's name is free after the last.
async fn give_up_all(db: &PgPool, user: &User, host: HostId, name: &Name) -> Result<()> {
    let sessions = sqlx::query_scalar!(
        "select session_id from session_facts where host_id = $1 and state <> 'deleted' and phase <> 'archived'",
        host.0
    );
    for session in sessions.fetch_all(db).await? {
        let mut tx = db.begin().await?;
        let stored = intent::lock(&mut tx, session.into()).await?;
        give_up(&mut tx, &user.name, &stored).await?;
        tx.commit().await?;
    }
    let mut tx = db.begin().await?;
    copies::remove_all_on(&mut tx, host).await?;
    volumes::forget_all_on(&mut tx, host).await?;
    snapshots::discard_unpacked_on(&mut tx, host).await?;
    hosts::mark_fenced(&mut tx, host).await?;
    record_change(&mut tx, user, "host.fence", name).await?;
    Ok(tx.commit().await?)
}

/// A session that goes back to a snapshot is left stopped, so that nobody works on in an older state
/// unawares.
async fn give_up(tx: &mut PgConnection, actor: &str, stored: &StoredSession) -> Result<()> {
    let id = stored.session.id;
    let error = Some("its host was fenced");
    snapshots::finish(tx, id, None, error).await?;
    restores::finish(tx, id, None, error).await?;
    volumes::release(tx, id).await?;
    if stored.goal == Goal::Deleted || (stored.archive.is_some() && stored.phase != Phase::Packing)
    {
        return archive::mark_archived(tx, id, None).await;
    }
    let newest = sqlx::query!(
        "select id, label, created_at from snapshots where session_id = $1 and pack_id is not null and not is_garbage
         -- What a restore replaced is a state that its user has turned away from.
         order by expires_at is null desc, id desc limit 1 for share",
        id.0,
    );
    let detail = match newest.fetch_optional(&mut *tx).await? {
        Some(newest) => {
            let archive = snapshots::insert_archive_of(tx, newest.id.into()).await?;
            rows::fall_back_to(tx, id, archive).await?;
            format!(
                "its host was fenced. Its disk is that of the snapshot {}, from {}",
                newest.label,
                newest.created_at.format("%F %R UTC")
            )
        }
        None => "its host was fenced, and it had no snapshot in the object store".to_owned(),
    };
    intent::revise(tx, stored, Goal::Stopped, false).await?;
    archive::mark_archived(tx, id, Some(&detail)).await?;
    intent::record(tx, actor, id, "session.fence", Some(detail)).await?;
    let reason = "its host was fenced, with any events that it had not shipped".to_owned();
    trail::record(tx, id, Detail::Gap(Gap { reason, lost: None })).await
}
