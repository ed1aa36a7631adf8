//! Disks that outlive sessions. A volume stays on one host, and has one session at a time.

use paddock_protocol::{
    HostId, Mebibytes, Name, Resources, SessionId, TeamId, UserId, VolumeId,
    api::{AttachVolume, CreateVolume, User, Volume, VolumeMount},
    event, template,
    text::quoted,
};
use sqlx::{PgConnection, PgExecutor, PgPool};

use super::placement;
use crate::{
    catalog::quotas,
    error::{ContainmentError, Error, Result, VolumeError, if_taken},
    identity::authorization::{self, Action},
    platform::changes::{Change, announce},
    trail,
};

/// Firecracker has few interrupts for devices.
const MAX_PER_SESSION: usize = 4;
/// The guest's agent needs these top-level folders as they are.
const RESERVED: &[&str] = &["dev", "etc", "proc", "run", "sys"];

pub struct StoredVolume {
    pub volume: Volume,
    owner: UserId,
    pub host: HostId,
    /// The notice of a quarantine that covers the volume's owner or team.
    quarantine: Option<String>,
}

pub async fn list(
    db: impl PgExecutor<'_>,
    team: TeamId,
    name: Option<&Name>,
) -> Result<Vec<StoredVolume>> {
    let rows = sqlx::query!(
        r#"select v.id, v.name, v.size_mib, v.created_at, v.owner_id, v.host_id, t.name as team,
                  h.name as host, s.name as "session?", quarantine_of_owner(v.team_id, v.owner_id) as quarantine
           from volumes v join teams t on t.id = v.team_id join hosts h on h.id = v.host_id
           left join sessions s on s.id = v.session_id
           where not v.is_garbage and v.team_id = $1 and ($2::text is null or v.name = $2) order by v.id"#,
        team.0,
        name.map(Name::as_str),
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| StoredVolume {
        volume: Volume {
            id: row.id.into(),
            name: row.name,
            team: row.team,
            size_mib: Mebibytes(row.size_mib as u32),
            host: row.host,
            session: row.session,
            created_at: row.created_at,
        },
        owner: row.owner_id.into(),
        host: row.host_id.into(),
        quarantine: row.quarantine,
    });
    Ok(stored.collect())
}

pub async fn find(db: impl PgExecutor<'_>, team: TeamId, name: &Name) -> Result<StoredVolume> {
    list(db, team, Some(name)).await?.pop().ok_or_else(|| missing(name))
}

fn missing(name: &Name) -> Error {
    VolumeError::NotFound { name: name.to_string() }.into()
}

fn in_use(volume: &Volume) -> Error {
    let name = &volume.name;
    let session = volume.session.as_deref().unwrap_or("another session");
    VolumeError::InUse { name: name.to_string(), session: session.to_string() }.into()
}

pub async fn create(
    db: &PgPool,
    user: &User,
    team: TeamId,
    request: CreateVolume,
) -> Result<Volume> {
    let CreateVolume { name, size_mib: disk } = request;
    Resources { disk, ..Resources::SMALLEST }.check().map_err(Error::invalid)?;
    let mut tx = db.begin().await?;
    let size = Resources { cpus: 0, memory: Mebibytes(0), disk };
    let host = placement::place(&mut tx, &placement::PlacementRequest::on(None, size)).await?;
    quotas::check(&mut tx, team, 0, size).await?;
    sqlx::query!(
        "insert into volumes (id, team_id, owner_id, host_id, name, size_mib) values ($1, $2, $3, $4, $5, $6)",
        VolumeId::generate().0,
        team.0,
        user.id.0,
        host.0,
        name.as_str(),
        i64::from(disk.0),
    )
    .execute(&mut *tx)
    .await
    .map_err(if_taken(VolumeError::NameTaken { name: name.to_string() }))?;
    let volume = find(&mut *tx, team, &name).await?.volume;
    let action = event::Action::new(&user.name, "volume.create", Some(format!("{name}, {disk}")));
    trail::administration(&mut tx, Some(team), action).await?;
    tx.commit().await?;
    Ok(volume)
}

pub async fn delete(db: &PgPool, user: &User, team: TeamId, name: &Name) -> Result<()> {
    let StoredVolume { volume, owner, quarantine, .. } = find(db, team, name).await?;
    authorization::require(user, Action::Control { team, owner }, || missing(name))?;
    ContainmentError::unless_free(quarantine.as_deref())?;
    let mut tx = db.begin().await?;
    let discard = sqlx::query!(
        "update volumes set is_garbage = true where id = $1 and session_id is null",
        volume.id.0
    );
    if discard.execute(&mut *tx).await?.rows_affected() == 0 {
        return Err(in_use(&volume));
    }
    announce(&mut tx, Change::Garbage).await?;
    let action = event::Action::new(&user.name, "volume.delete", Some(volume.name));
    trail::administration(&mut tx, Some(team), action).await?;
    Ok(tx.commit().await?)
}

/// Checks a request's volumes, and returns them each with its host.
pub async fn resolve(
    db: &PgPool,
    team: TeamId,
    wanted: &[AttachVolume],
) -> Result<Vec<(VolumeMount, HostId)>> {
    if wanted.len() > MAX_PER_SESSION {
        return Err(Error::invalid(format!("a session has at most {MAX_PER_SESSION} volumes")));
    }
    let mut mounts: Vec<(VolumeMount, HostId)> = Vec::new();
    for AttachVolume { name, path: written } in wanted {
        let parts: Vec<&str> =
            written.trim().split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        let path = format!("/{}", parts.join("/"));
        if !template::is_absolute(written.trim())
            || path.len() > 1024
            || parts.first().is_none_or(|top| RESERVED.contains(top))
        {
            return Err(Error::invalid(format!(
                "a volume cannot go at {}. Choose an absolute path such as /data",
                quoted(written)
            )));
        }
        let StoredVolume { volume, host, quarantine, .. } = find(db, team, name).await?;
        ContainmentError::unless_free(quarantine.as_deref())?;
        if volume.session.is_some() {
            return Err(in_use(&volume));
        }
        if mounts.iter().any(|(other, _)| other.path == path || other.name == volume.name) {
            return Err(Error::invalid("each volume and each path can be given once"));
        }
        let Volume { id, name, size_mib, .. } = volume;
        mounts.push((VolumeMount { path, volume: Some(id), name, size_mib }, host));
    }
    // Sorted, so that no volume is hidden under another.
    mounts.sort_by(|(first, _), (second, _)| first.path.cmp(&second.path));
    Ok(mounts)
}

/// What a session that is made from a snapshot has in place of its source's volumes.
pub fn private_copies(mounts: &[VolumeMount]) -> Vec<VolumeMount> {
    mounts.iter().map(|mount| VolumeMount { volume: None, ..mount.clone() }).collect()
}

pub async fn claim(
    tx: &mut PgConnection,
    session: SessionId,
    mounts: &[VolumeMount],
) -> Result<()> {
    for mount in mounts {
        let Some(id) = mount.volume else { continue };
        let claim = sqlx::query!(
            "update volumes set session_id = $2 where id = $1 and session_id is null and not is_garbage",
            id.0,
            session.0
        );
        if claim.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(VolumeError::JustTaken { name: mount.name.to_string() }.into());
        }
    }
    Ok(())
}

pub async fn release(tx: &mut PgConnection, session: SessionId) -> Result<()> {
    sqlx::query!("update volumes set session_id = null where session_id = $1", session.0)
        .execute(tx)
        .await?;
    Ok(())
}

pub async fn forget(tx: &mut PgConnection, id: VolumeId) -> Result<()> {
    sqlx::query!("delete from volumes where id = $1", id.0).execute(tx).await?;
    Ok(())
}

/// Attaches volumes to a session that a restored database lacks, as the session's host says they are.
pub async fn reattach(
    tx: &mut PgConnection,
    session: SessionId,
    team: TeamId,
    mounts: &[VolumeMount],
) -> Result<()> {
    sqlx::query!(
        "update volumes set session_id = $1 where id = any($3) and team_id = $2 and session_id is null",
        session.0,
        team.0,
        &Vec::from_iter(mounts.iter().filter_map(|mount| Some(mount.volume?.0))),
    )
    .execute(tx)
    .await?;
    Ok(())
}

pub async fn forget_all_on(tx: &mut PgConnection, host: HostId) -> Result<()> {
    sqlx::query!("delete from volumes where host_id = $1", host.0).execute(tx).await?;
    Ok(())
}

pub async fn transfer(tx: &mut PgConnection, from: UserId, to: UserId) -> Result<()> {
    sqlx::query!("update volumes set owner_id = $2 where owner_id = $1", from.0, to.0)
        .execute(tx)
        .await?;
    Ok(())
}
