//! Hosts: the `hosts` and `host_links` tables.

pub mod enrolment;

use std::time::Duration;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    HostId, Name,
    api::{EnrolHost, Host, StoreUsage, User, wire_name},
    event::Action,
    host_link::{Capabilities, HostStatus},
    text::printable,
};
use sqlx::{PgConnection, PgPool};

use crate::{
    error::{Error, HostError, Result, if_taken},
    identity::tokens,
    platform::{
        app::App,
        changes::{Change, announce},
        database::resources,
    },
    trail,
};

/// A host that has been silent for this long is offline, though its sessions may well be running.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(60);

pub fn missing(name: &Name) -> Error {
    HostError::NotFound { name: name.to_string() }.into()
}

pub async fn list(db: &mut PgConnection) -> Result<Vec<Host>> {
    let rows = sqlx::query!(
        r#"select h.id, h.name, h.version, h.vmm, h.cpus, h.memory_mib, h.disk_mib, h.last_seen, h.draining, h.revoked, h.labels, h.capabilities, h.machine, h.store,
                  (select count(*) from unpacked_snapshots where host_id = h.id) + (select count(*) from volumes where host_id = h.id) as "sole_copies!",
                  h.online_until > now() as "online!",
                  coalesce(u.sessions, 0)::bigint as "sessions!", coalesce(u.cpus, 0)::bigint as "used_cpus!",
                  coalesce(u.memory, 0)::bigint as "used_memory!",
                  (coalesce(u.disk, 0) + (select coalesce(sum(size_mib), 0) from volumes where host_id = h.id))::bigint as "used_disk!"
           from hosts h left join (
               select host_id, sum(sessions) as sessions, sum(cpus) as cpus, sum(memory_mib) as memory, sum(disk_mib) as disk
               from usage where is_on_host group by host_id
           ) u on u.host_id = h.id
           where not h.fenced order by h.id"#
    );
    let hosts = rows.fetch_all(db).await?.into_iter().map(|row| {
        let capabilities: Capabilities =
            serde_json::from_value(row.capabilities).unwrap_or_default();
        let missing = capabilities.missing();
        let store: Option<StoreUsage> = row.store.and_then(|it| serde_json::from_value(it).ok());
        let snapshots = store.as_ref().map_or(0, |store| store.snapshots.0.into());
        Host {
            id: row.id.into(),
            name: row.name,
            online: row.online,
            draining: row.draining,
            revoked: row.revoked,
            needs_upgrade: !missing.is_empty() && row.last_seen.is_some() && !row.revoked,
            missing_capabilities: missing.iter().map(wire_name).collect(),
            sole_copies: row.sole_copies,
            labels: serde_json::from_value(row.labels).unwrap_or_default(),
            last_seen: row.last_seen,
            version: row.version,
            vmm: row.vmm,
            machine: row.machine,
            store,
            capacity: resources(row.cpus, row.memory_mib, row.disk_mib),
            used: resources(row.used_cpus, row.used_memory, row.used_disk + snapshots),
            sessions: row.sessions,
        }
    });
    Ok(hosts.collect())
}

pub async fn save_status(app: &App, host: HostId, status: HostStatus) -> Result<()> {
    sqlx::query!(
        "with link as (
             insert into host_links values ($1, $8, now() + make_interval(secs => $7))
             on conflict (host_id, server_id) do update set until = excluded.until
         )
         update hosts set labels = $9, built_ins = $10, kind = $11, version = $2, vmm = $3, cpus = $4, memory_mib = $5, disk_mib = $6, capabilities = $12,
                          machine = $13, store = coalesce($14, store), last_seen = now(), online_until = now() + make_interval(secs => $7)
         where id = $1 and not revoked",
        host.0,
        printable(&status.version),
        printable(&status.vmm),
        i64::from(status.capacity.cpus),
        i64::from(status.capacity.memory.0),
        i64::from(status.capacity.disk.0),
        SILENCE_LIMIT.as_secs_f64(),
        app.id,
        serde_json::to_value(&status.labels)?,
        &status.built_ins,
        printable(&status.kind),
        serde_json::to_value(&status.capabilities)?,
        printable(&status.machine),
        status.store.map(serde_json::to_value).transpose()?,
    )
    .execute(&app.db)
    .await?;
    Ok(())
}

/// Notes that a host's link to this server has closed. The host stays online only if it has a link to
/// another server.
pub async fn note_closed(app: &App, host: HostId) -> Result<()> {
    let mut tx = app.db.begin().await?;
    // A host that dies loses all its links at once. Unless the servers take turns, each server still sees
    // the others' links.
    sqlx::query!("select from hosts where id = $1 for no key update", host.0)
        .execute(&mut *tx)
        .await?;
    sqlx::query!(
        "with ours as (delete from host_links where host_id = $1 and (server_id = $2 or until < now()))
         update hosts set online_until = greatest(now(), (select max(until) from host_links where host_id = $1 and server_id <> $2))
         where id = $1 and not revoked",
        host.0,
        app.id
    )
    .execute(&mut *tx)
    .await?;
    Ok(tx.commit().await?)
}

pub async fn is_draining(tx: &mut PgConnection, host: HostId) -> Result<bool> {
    Ok(sqlx::query_scalar!("select draining from hosts where id = $1", host.0)
        .fetch_one(tx)
        .await?)
}

/// The host whose secret this is.
pub async fn authenticate(db: &PgPool, secret: &str) -> Result<HostId> {
    let host = sqlx::query_scalar!(
        "select id from hosts where secret_hash = $1 and not revoked",
        tokens::hash(secret)
    );
    let unknown = || Error::from(HostError::NotEnrolled);
    host.fetch_optional(db).await?.map(HostId).ok_or_else(unknown)
}

async fn insert(tx: &mut PgConnection, EnrolHost { id, name, secret }: &EnrolHost) -> Result<()> {
    sqlx::query!(
        "insert into hosts (id, name, secret_hash) values ($1, $2, $3)",
        id.0,
        name.as_str(),
        tokens::hash(secret)
    )
    .execute(tx)
    .await
    .map_err(if_taken(HostError::NameTaken { name: name.to_string() }))?;
    Ok(())
}

pub async fn is_revoked(db: &PgPool, host: HostId) -> Result<bool> {
    Ok(sqlx::query_scalar!("select revoked from hosts where id = $1", host.0).fetch_one(db).await?)
}

/// Notes that the host has shipped every event that it had recorded by `time`.
pub async fn note_events_until(db: &PgPool, host: HostId, time: DateTime<Utc>) -> Result<()> {
    // Each host reports this time every second, so the next report will do if a crash loses this write.
    sqlx::query!(
        "update hosts set events_until = least($2, now())
         where id = $1 and set_config('synchronous_commit', 'off', true) is not null",
        host.0,
        time
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn record_change(
    tx: &mut PgConnection,
    user: &User,
    action: &str,
    name: &Name,
) -> Result<()> {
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
    record_change(&mut tx, user, if draining { "host.drain" } else { "host.undrain" }, name)
        .await?;
    Ok(tx.commit().await?)
}

/// Shuts a host out. The host's sessions may well run on, so they stay where they are.
pub async fn revoke(db: &PgPool, user: &User, name: &Name) -> Result<()> {
    let mut tx = db.begin().await?;
    revoke_in(&mut tx, user, name).await?;
    Ok(tx.commit().await?)
}

pub async fn revoke_in(tx: &mut PgConnection, user: &User, name: &Name) -> Result<()> {
    let revoked = sqlx::query_scalar!(
        "update hosts set revoked = true, online_until = least(online_until, now()) where name = $1 and not fenced returning id",
        name.as_str()
    );
    revoked.fetch_optional(&mut *tx).await?.ok_or_else(|| missing(name))?;
    announce(tx, Change::Access).await?;
    record_change(tx, user, "host.revoke", name).await
}

/// Marks a host as off for good, which frees the host's name.
pub async fn mark_fenced(tx: &mut PgConnection, host: HostId) -> Result<()> {
    sqlx::query!("update hosts set fenced = true where id = $1", host.0).execute(tx).await?;
    Ok(())
}
