//! Choosing a host for a session or a volume, and reserving the room that runs need again.

use paddock_protocol::{
    HostId, Mebibytes, Resources, SnapshotId, TeamId,
    api::{Host, Labels, Quota},
};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::{
    catalog::{hosts, quotas},
    error::{PlacementError, Result},
    platform::database,
};

pub struct PlacementRequest {
    pub size: Resources,
    /// The only host that the session can be on.
    pub only: Option<HostId>,
    pub labels: Labels,
    /// What the session's disk comes from: a snapshot or layer, or else a built-in template.
    pub snapshot: Option<SnapshotId>,
    pub built_in: Option<String>,
    /// The chosen host must be able to restore memory that this host has saved.
    pub like: Option<HostId>,
    /// The session is on its host already, and so may run there even if the host needs an upgrade.
    pub is_resident: bool,
    /// The request is for a run from the queue, and must leave the [`reserved`] room alone.
    pub is_from_queue: bool,
}

struct Candidate {
    host: Host,
    /// Nothing needs to be fetched or built on the host first.
    has_disk: bool,
    can_restore_memory: bool,
}

/// CPUs and memory that a run's session has let go of, and that the run needs again before it ends.
struct Reservation {
    session: Uuid,
    host: HostId,
    team: TeamId,
    size: Resources,
}

impl PlacementRequest {
    pub fn on(only: Option<HostId>, size: Resources) -> Self {
        Self {
            size,
            only,
            labels: Labels::default(),
            snapshot: None,
            built_in: None,
            like: None,
            is_resident: false,
            is_from_queue: false,
        }
    }

    pub fn staying_on(host: HostId, size: Resources) -> Self {
        Self { is_resident: true, ..Self::on(Some(host), size) }
    }
}

/// Takes the placement lock. No other placement runs until `tx` ends.
pub async fn lock(tx: &mut PgConnection) -> Result<()> {
    sqlx::query!("select epoch from installation for update").fetch_one(tx).await?;
    Ok(())
}

pub async fn place(tx: &mut PgConnection, request: &PlacementRequest) -> Result<HostId> {
    lock(tx).await?;
    choose(tx, request).await
}

/// Where the session would go now.
pub async fn choose(db: &mut PgConnection, request: &PlacementRequest) -> Result<HostId> {
    best(&candidates(db, request, &[]).await?, request)
}

/// Whether a host would have room, if these sessions took none.
pub async fn fits_without(
    db: &mut PgConnection,
    request: &PlacementRequest,
    sessions: &[Uuid],
) -> Result<bool> {
    Ok(best(&candidates(db, request, sessions).await?, request).is_ok())
}

/// A host pauses a run at its deadline, and a run pauses its own session to make room for its checks.
/// Were that room given to the next run, the work would stay unsaved or unchecked until the next run ended.
///
/// Read the reservations after the usage, so that room which is freed in between counts twice, and is never
/// missed.
async fn reserved(db: &mut PgConnection) -> Result<Vec<Reservation>> {
    let rows = sqlx::query!(
        "select s.id, f.host_id, s.team_id, s.cpus, s.memory_mib
         from runs r join sessions s on s.id = r.session_id join session_facts f on f.session_id = s.id
         where r.state not in ('queued', 'ended') and s.goal <> 'deleted' and f.phase = 'here' and not holds_memory(s, f)
             and not exists (
                 select from run_attempts a join counted c on c.session_id = (a.progress ->> 'helper')::uuid
                 where a.run_id = r.id and (c.share).cpus > 0)"
    );
    let reservations = rows.map(|row| Reservation {
        session: row.id,
        host: row.host_id.into(),
        team: row.team_id.into(),
        size: database::resources(row.cpus, row.memory_mib, 0),
    });
    Ok(reservations.fetch_all(db).await?)
}

/// The hosts, with the room that counts as used for this request. The sessions of `without` take none.
async fn hosts_for(
    db: &mut PgConnection,
    request: &PlacementRequest,
    without: &[Uuid],
) -> Result<Vec<Host>> {
    let mut hosts = hosts::list(db).await?;
    let reservations = if request.is_from_queue { reserved(db).await? } else { Vec::new() };
    for reservation in reservations.iter().filter(|it| !without.contains(&it.session)) {
        for host in hosts.iter_mut().filter(|host| host.id == reservation.host) {
            host.used = sum(host.used, reservation.size);
        }
    }
    if without.is_empty() {
        return Ok(hosts);
    }
    let shares = sqlx::query!(
        r#"select (share).host_id as "host!", sum((share).cpus)::bigint as "cpus!",
               sum((share).memory_mib)::bigint as "memory!", sum((share).disk_mib)::bigint as "disk!"
           from counted where session_id = any($1) and (share).is_on_host group by 1"#,
        without
    );

    for share in shares.fetch_all(db).await? {
        for host in hosts.iter_mut().filter(|host| host.id.0 == share.host) {
            host.used = saturating_sub(
                host.used,
                database::resources(share.cpus, share.memory, share.disk),
            );
        }
    }
    Ok(hosts)
}

/// Checks a team's quota for a run from the queue, which must also leave the team's [`reserved`] room alone.
pub async fn check_quota_from_queue(
    tx: &mut PgConnection,
    team: TeamId,
    sessions: u32,
    size: Resources,
) -> Result<()> {
    let (quota, used) = quotas::load(tx, team).await?;
    let reservations = reserved(tx).await?.into_iter().filter(|it| it.team == team);
    let reserved = reservations.fold(database::resources(0, 0, 0), |total, it| sum(total, it.size));
    let used = Quota {
        cpus: used.cpus.map(|cpus| cpus + reserved.cpus),
        memory_mib: used.memory_mib.map(|memory| Mebibytes(memory.0 + reserved.memory.0)),
        ..used
    };
    quotas::fits(quota, used, quotas::amount(sessions, size))
}

fn sum(first: Resources, second: Resources) -> Resources {
    Resources {
        cpus: first.cpus + second.cpus,
        memory: Mebibytes(first.memory.0 + second.memory.0),
        disk: Mebibytes(first.disk.0 + second.disk.0),
    }
}

fn saturating_sub(whole: Resources, part: Resources) -> Resources {
    Resources {
        cpus: whole.cpus.saturating_sub(part.cpus),
        memory: Mebibytes(whole.memory.0.saturating_sub(part.memory.0)),
        disk: Mebibytes(whole.disk.0.saturating_sub(part.disk.0)),
    }
}

async fn candidates(
    db: &mut PgConnection,
    request: &PlacementRequest,
    without: &[Uuid],
) -> Result<Vec<Candidate>> {
    let facts = sqlx::query!(
        r#"select h.id, n.id is not null and n.pack_id is null as "is_tied!",
                  coalesce($2 = any(h.built_ins), false) or exists (
                      select from snapshot_copies where (snapshot_id, host_id) = ($1, h.id) and error is null and not is_leaving
                  ) as "has_disk!",
                  coalesce(h.kind = (select kind from hosts where id = coalesce($3, case when n.with_memory then n.host_id end)), true) as "is_alike!"
           from hosts h left join snapshots n on n.id = $1 where not h.revoked"#,
        request.snapshot.map(|snapshot| snapshot.0),
        request.built_in.as_ref().filter(|_| request.snapshot.is_none()),
        request.like.map(|host| host.0),
    );
    let facts = facts.fetch_all(&mut *db).await?;
    let candidates = hosts_for(db, request, without).await?.into_iter().filter_map(|host| {
        let facts = facts.iter().find(|facts| facts.id == host.id.0)?;
        // A host that is draining still takes what can be nowhere else.
        let may_have_it = request.only.is_none_or(|only| host.id == only)
            && (facts.has_disk || !facts.is_tied)
            && (facts.is_tied || request.only.is_some() || !host.draining)
            && (facts.is_alike || request.like.is_none());
        may_have_it.then_some(Candidate {
            host,
            has_disk: facts.has_disk,
            can_restore_memory: facts.is_alike,
        })
    });
    Ok(candidates.collect())
}

fn best(
    candidates: &[Candidate],
    PlacementRequest { size, labels, is_resident, .. }: &PlacementRequest,
) -> Result<HostId> {
    let free = |host: &Host| saturating_sub(host.capacity, host.used);
    let fits = |free: Resources| {
        free.cpus >= size.cpus && free.memory >= size.memory && free.disk >= size.disk
    };
    let (outdated, usable): (Vec<_>, Vec<_>) = candidates
        .iter()
        .filter(|it| it.host.online && it.host.labels.include(labels))
        .partition(|it| it.host.needs_upgrade && !is_resident);
    let best = usable.into_iter().max_by_key(|it| {
        (fits(free(&it.host)), it.can_restore_memory, it.has_disk, free(&it.host).memory)
    });
    match best.map(|it| &it.host) {
        Some(host) if fits(free(host)) => Ok(host.id),
        Some(nearest) => {
            Err(PlacementError::NoRoom { size: size.to_string(), free: free(nearest).to_string() }
                .into())
        }
        None if !outdated.is_empty() => {
            let names: Vec<&str> = outdated.iter().map(|it| it.host.name.as_str()).collect();

            Err(PlacementError::HostsOutdated { names: names.join(", ") }.into())
        }
        None => {
            let which = if labels.0.is_empty() { String::new() } else { format!(" with {labels}") };

            Err(PlacementError::NoHost { which: which.to_string() }.into())
        }
    }
}

#[cfg(test)]
mod tests {
    use paddock_protocol::api::ProblemCode;

    use super::*;
    use crate::platform::database::resources;

    fn candidate(online: bool, used: Resources, has_disk: bool) -> Candidate {
        let host = Host {
            id: HostId::generate(),
            name: "rack-1".to_owned(),
            online,
            draining: false,
            revoked: false,
            needs_upgrade: false,
            missing_capabilities: Vec::new(),
            last_seen: None,
            version: String::new(),
            vmm: String::new(),
            machine: String::new(),
            store: None,
            labels: Labels::default(),
            capacity: resources(8, 8192, 8192),
            used,
            sessions: 0,
            sole_copies: 0,
        };
        Candidate { host, has_disk, can_restore_memory: true }
    }

    #[test]
    fn a_host_that_needs_an_upgrade_wakes_its_own_sessions_and_takes_no_others() {
        let size = resources(1, 1024, 1024);
        let mut all = [candidate(true, resources(0, 0, 0), true), candidate(true, size, false)];
        all[0].host.needs_upgrade = true;
        let old = all[0].host.id;
        assert_eq!(best(&all, &PlacementRequest::on(None, size)).unwrap(), all[1].host.id);
        assert_eq!(best(&all[..1], &PlacementRequest::staying_on(old, size)).unwrap(), old);
        let refusal =
            best(&all[..1], &PlacementRequest::on(Some(old), size)).unwrap_err().to_string();
        assert!(refusal.contains("needs an upgrade") && refusal.contains("rack-1"), "{refusal}");
    }

    #[test]
    fn a_session_goes_where_it_fits_and_its_disk_is_or_else_to_the_roomiest() {
        let all = [
            candidate(false, resources(0, 0, 0), true),
            candidate(true, resources(0, 0, 8000), true),
            candidate(true, resources(0, 2048, 0), false),
            candidate(true, resources(0, 4096, 0), false),
            candidate(true, resources(0, 7000, 0), true),
        ];
        let choice = |among: &[Candidate], memory| {
            best(among, &PlacementRequest::on(None, resources(1, memory, 1024)))
                .map_err(|error| error.problem().code)
        };
        assert_eq!(choice(&all, 1024), Ok(all[4].host.id));
        assert_eq!(choice(&all, 2048), Ok(all[2].host.id));
        assert_eq!(choice(&all, 7000), Err(ProblemCode::NoCapacity));
        assert_eq!(choice(&all[..1], 1), Err(ProblemCode::NoHost));
    }
}
