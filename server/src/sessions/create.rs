//! Creating a session: everything is checked, placed and recorded in one transaction, or not at
//! all.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    Name, SessionId, SnapshotId, TeamId, UserId,
    api::{CreateSession, Resize, RunLimits, Session, User, VolumeMount},
    duration::check_seconds,
    host_link::RestoreMode,
    run::millionths,
    template,
};
use sqlx::{PgConnection, PgPool};

use super::{
    access::Access,
    admission,
    draft::{Draft, SessionKind, Settings},
    intent,
    names::generate_name,
    overlay::Overlay,
    policy::change,
    snapshots,
    store::{restores, snapshots::Purpose},
    stored, volumes,
};
use crate::{
    catalog::{
        amendment,
        entries::{self, MAX_ENTRIES},
        lifetimes, secrets,
        secrets::env,
        templates::{self, Origin, resized},
    },
    error::{Error, RequestError, Result},
    identity::{authorization, authorization::Action, principal::Principal, teams, tokens::hash},
    platform::{app::App, clock},
};

const MAX_FORKS: usize = 64;
const DEFAULT_CHECKPOINTS: u32 = 3;
const MAX_CHECKPOINTS: u32 = 100;

pub struct EarlierRequest {
    pub session: SessionId,
    request_hash: Vec<u8>,
}

/// With an idempotency key that the user has used before, returns that request's session.
pub async fn create(
    app: &App,
    user: &User,
    request: CreateSession,
    idempotency_key: Option<&str>,
) -> Result<SessionId> {
    create_with(app, user, request, idempotency_key, |_| {}).await
}

/// Like [`create`]. `adjust` adds what no request can ask for.
pub async fn create_with(
    app: &App,
    user: &User,
    request: CreateSession,
    idempotency_key: Option<&str>,
    adjust: impl FnOnce(&mut Settings),
) -> Result<SessionId> {
    let request_hash = hash(&serde_json::to_string(&request)?);
    let earlier = async || replay(&app.db, user, idempotency_key, &request_hash).await;
    if let Some(session) = earlier().await? {
        return Ok(session);
    }
    let insert = async {
        let (mut draft, from) = draft(app, user, &request).await?;
        draft.settings.request = idempotency_key.map(|key| (key.to_owned(), request_hash.clone()));
        adjust(&mut draft.settings);
        let mut tx = app.db.begin().await?;
        let id = insert(&mut tx, &Principal::Person(user.clone()), &draft, from).await?;
        tx.commit().await?;
        Ok(id)
    };
    match insert.await {
        // The same request may have been running beside this one, and have won.
        Err(error) => earlier().await?.ok_or(error),
        created => created,
    }
}

async fn replay(
    db: &PgPool,
    user: &User,
    key: Option<&str>,
    request_hash: &[u8],
) -> Result<Option<SessionId>> {
    let Some(key) = key else { return Ok(None) };
    let Some(earlier) = made_with_key(db, user.id, key).await? else { return Ok(None) };
    same_request(&earlier.request_hash, request_hash).map(|()| Some(earlier.session))
}

pub async fn made_with_key(
    db: &PgPool,
    owner: UserId,
    key: &str,
) -> Result<Option<EarlierRequest>> {
    let earlier = sqlx::query_as!(
        EarlierRequest,
        "select id as session, request_hash from sessions where owner_id = $1 and idempotency_key = $2",
        owner.0,
        key
    );
    Ok(earlier.fetch_optional(db).await?)
}

pub fn same_request(earlier_hash: &[u8], hash: &[u8]) -> Result<()> {
    let reused = || Error::from(RequestError::IdempotencyKeyReused);
    (earlier_hash == hash).then_some(()).ok_or_else(reused)
}

/// Checks a request. Also returns the snapshot that the session is to start from.
pub async fn draft(
    app: &App,
    user: &User,
    request: &CreateSession,
) -> Result<(Draft, Option<(SnapshotId, RestoreMode)>)> {
    check(request)?;
    let request = request.clone();
    let resize =
        Resize { cpus: request.cpus, memory_mib: request.memory_mib, disk_mib: request.disk_mib };
    let from = match &request.from {
        Some(reference) => {
            Some(snapshots::find(&app.db, user, reference, None, |it| Action::Use(it.team)).await?)
        }
        None => None,
    };
    let mut lineage = None;
    let mut private = request.private;
    let (team, origin, size, volumes) = match &from {
        Some(from) => {
            if request.team.as_ref().is_some_and(|team| team.as_str() != from.snapshot.team) {
                return Err(Error::invalid("a snapshot stays in its team. Leave out `--team`"));
            }
            let source = stored::load(&app.db, from.snapshot.session).await?;
            let size = resized(from.snapshot.size, resize)?;
            snapshots::check_fit(&from.snapshot, size, request.disk_only)?;
            lineage = Some(source.access.lineage);
            private |= source.session.private;
            (
                from.team,
                source.origin_at(from.snapshot.id)?,
                size,
                volumes::private_copies(&source.session.volumes),
            )
        }
        None => {
            let team = teams::choose(&app.db, user, request.team.as_ref(), Action::Create).await?;
            if !request.volumes.is_empty() {
                authorization::require_wider_than_own(user)?;
            }
            let name = request.template.as_ref().map_or(template::BASE, Name::as_str);
            templates::visibility::require(&app.db, user, team, name).await?;
            let (mut origin, size) = templates::resolve(app, team, name, resize).await?;
            let (mounts, hosts): (_, Vec<_>) =
                volumes::resolve(&app.db, team, &request.volumes).await?.into_iter().unzip();
            if hosts.into_iter().any(|host| *origin.host.get_or_insert(host) != host) {
                return Err(Error::invalid("its volumes are not all on one host"));
            }
            (team, origin, size, mounts)
        }
    };
    // A flag can ask about what a project's file allows.
    let is_not_asked = |rule: &_| request.ask.iter().all(|ask| ask.rule() != Some(rule));
    let overlay = Overlay {
        presets: request.presets,
        allow: request.allow.into_iter().filter(is_not_asked).collect(),
        deny: request.deny,
        reverse_forwarding: request.reverse_forwarding,
        passthrough: request.passthrough.into_iter().filter(is_not_asked).collect(),
        ask: request.ask,
        push: request.push,
        ..Overlay::default()
    };
    let access =
        Access::new(&app.db, team, user.id, request.policy, overlay, &request.secrets).await?;
    private |= secrets::any_personal(&app.db, &access.secrets).await?;
    let lifetimes = lifetimes::load(&app.db, team).await?;
    let (idle_seconds, ttl_seconds) =
        lifetimes::apply(lifetimes, request.idle_seconds, request.ttl_seconds)?;
    let settings = Settings {
        access: Access { lineage: lineage.unwrap_or(access.lineage), ..access },
        private,
        env: env::seal(&app.vault, team, request.env)?,
        labels: request.labels,
        host_labels: request.host_labels,
        disk_rate: request.disk_rate,
        volumes,
        key: user.key,
        idle_seconds,
        expires_at: ttl_seconds.map(from_now),
        budget: request.budget_usd.map(millionths),
        checkpoint_seconds: request.checkpoint_seconds,
        checkpoints_kept: request.checkpoints_kept.unwrap_or(DEFAULT_CHECKPOINTS),
        ..Settings::default()
    };

    let name = request.name.as_ref().map_or_else(|| generate_name("s"), Name::to_string);
    let kind = if from.is_some() { SessionKind::Copy } else { SessionKind::Ordinary };

    let mode = if request.disk_only { RestoreMode::DiskOnly } else { RestoreMode::Whole };
    Ok((
        Draft { team, owner: user.id, name, origin, size, kind, settings },
        from.map(|from| (from.snapshot.id, mode)),
    ))
}

/// Writes a session that has been checked, and orders the restore of the snapshot that it starts from.
pub async fn insert(
    tx: &mut PgConnection,
    principal: &Principal,
    draft: &Draft,
    from: Option<(SnapshotId, RestoreMode)>,
) -> Result<SessionId> {
    let id = admission::admit(tx, draft).await?;
    let stored = stored::load(&mut *tx, id).await?;
    if !draft.settings.is_ephemeral {
        change::check_new(&stored.policy, &draft.settings.access.overlay)?;
    }
    let Session { size, template, policy, secrets, .. } = stored.session;
    let mut detail = format!("{size}, template {template}, policy {policy}, secrets {secrets:?}");
    if let Some((snapshot, mode)) = from {
        snapshots::require_not_quarantined(tx, snapshot).await?;
        restores::order(tx, id, snapshot, mode).await?;
        detail += &format!(", from snapshot {snapshot}");
    }
    intent::record(tx, principal.name(), id, "session.create", Some(detail)).await?;
    Ok(id)
}

/// Orders a snapshot of the parent, and a session from that snapshot for each name. The forks have all of the
/// parent's settings.
pub async fn fork(
    db: &PgPool,
    user: &User,
    parent: SessionId,
    names: &[Name],
) -> Result<(SnapshotId, Vec<SessionId>)> {
    if !(1..=MAX_FORKS).contains(&names.len()) {
        return Err(Error::invalid(format!("give 1 to {MAX_FORKS} names")));
    }
    names.iter().try_for_each(check_name)?;
    let mut tx = db.begin().await?;
    amendment::lock_shared_for(&mut tx, parent).await?;
    let stored = intent::lock(&mut tx, parent).await?;
    stored.require_not_evidence()?;
    if user.id != stored.owner {
        secrets::require_grantable(&mut *tx, stored.team, user.id, &stored.access.secrets).await?;
    }
    let mut settings = Settings { key: user.key, ..Settings::inherited_from(&stored) };
    limit_lifetime(&mut tx, stored.team, &mut settings).await?;
    let snapshot = snapshots::order(&mut tx, &stored, user.id, "fork", Purpose::Fork).await?;
    let mut forks = Vec::new();
    for name in names {
        let draft = Draft {
            team: stored.team,
            owner: user.id,
            name: name.to_string(),
            origin: stored.origin_at(snapshot)?,
            size: stored.session.size,
            kind: SessionKind::Copy,
            settings: settings.clone(),
        };
        let id = admission::admit(&mut tx, &draft).await?;
        restores::order(&mut tx, id, snapshot, RestoreMode::Whole).await?;
        forks.push(id);
    }
    for (&id, name) in forks.iter().zip(names) {
        let into = format!("into {name}, {id}");
        let from = format!("as a fork of {}, {parent}", stored.session.name);
        intent::record(&mut tx, &user.name, parent, "session.fork", Some(into)).await?;
        intent::record(&mut tx, &user.name, id, "session.create", Some(from)).await?;
    }
    tx.commit().await?;
    Ok((snapshot, forks))
}

/// Makes a `base` session that has a copy of another session's disk at `/rescue`.
pub async fn rescue(
    app: &App,
    user: &User,
    broken: SessionId,
    name: Option<Name>,
) -> Result<(SnapshotId, SessionId)> {
    rescue_with(app, &Principal::Person(user.clone()), broken, name, |draft| {
        draft.settings.key = user.key
    })
    .await
}

/// Like [`rescue`]. `adjust` changes what no request can ask for.
pub async fn rescue_with(
    app: &App,
    principal: &Principal,
    broken: SessionId,
    name: Option<Name>,
    adjust: impl FnOnce(&mut Draft),
) -> Result<(SnapshotId, SessionId)> {
    name.iter().try_for_each(check_name)?;
    let team = stored::load(&app.db, broken).await?.team;
    let (origin, size) = templates::resolve(app, team, template::BASE, Resize::default()).await?;
    let mut tx = app.db.begin().await?;
    amendment::lock_shared_for(&mut tx, broken).await?;
    let stored = intent::lock(&mut tx, broken).await?;
    let snapshot =
        snapshots::order(&mut tx, &stored, principal.owner(), "rescue", Purpose::Rescue).await?;
    let source = &stored.session;
    let copy = VolumeMount {
        path: "/rescue".to_owned(),
        volume: None,
        name: source.name.clone(),
        size_mib: source.size.disk,
    };
    let mut draft = Draft {
        team,
        owner: principal.owner(),
        name: name.map_or_else(|| generate_name("rescue"), |name| name.to_string()),
        origin: Origin { snapshot: Some(snapshot), ..origin },
        size,
        kind: SessionKind::Copy,
        settings: Settings { volumes: vec![copy], private: source.private, ..Settings::default() },
    };
    adjust(&mut draft);
    if draft.settings.evidence_of.is_none() {
        stored.require_not_evidence()?;
        if !draft.settings.is_ephemeral {
            limit_lifetime(&mut tx, team, &mut draft.settings).await?;
        }
    }
    let id = admission::admit(&mut tx, &draft).await?;
    restores::order(&mut tx, id, snapshot, RestoreMode::Rescue).await?;
    let into = format!("into {}, {id}", draft.name);
    let from = format!("to rescue {}, {broken}", source.name);
    intent::record(&mut tx, principal.name(), broken, "session.rescue", Some(into)).await?;
    intent::record(&mut tx, principal.name(), id, "session.create", Some(from)).await?;
    tx.commit().await?;
    Ok((snapshot, id))
}

fn from_now(seconds: u32) -> DateTime<Utc> {
    clock::now() + TimeDelta::seconds(seconds.into())
}

/// A copy of a session that is older than the team's limits is held to those limits all the same.
async fn limit_lifetime(
    tx: &mut PgConnection,
    team: TeamId,
    settings: &mut Settings,
) -> Result<()> {
    let limits = lifetimes::load(tx, team).await?;
    let idle = settings.idle_seconds.or(limits.idle_seconds);
    settings.idle_seconds = idle.into_iter().chain(limits.max_idle_seconds).min();
    let expiry = settings.expires_at.or(limits.ttl_seconds.map(from_now));
    settings.expires_at = expiry.into_iter().chain(limits.max_ttl_seconds.map(from_now)).min();
    Ok(())
}

pub fn check_name(name: &Name) -> Result<()> {
    match name.as_str() {
        "new" => Err(Error::invalid("the name `new` is reserved. Choose another")),
        _ => Ok(()),
    }
}

fn check(request: &CreateSession) -> Result<()> {
    request.name.iter().try_for_each(check_name)?;
    RunLimits::check_budget(request.budget_usd).map_err(Error::invalid)?;
    for (field, seconds) in [
        ("idle_seconds", request.idle_seconds),
        ("ttl_seconds", request.ttl_seconds),
        ("checkpoint_seconds", request.checkpoint_seconds),
    ] {
        if seconds == Some(0) {
            return Err(Error::invalid("a time cannot be 0. Leave it out to have no limit"));
        }
        check_seconds(field, seconds).map_err(Error::invalid)?;
    }
    if request.checkpoints_kept.is_some_and(|kept| !(1..=MAX_CHECKPOINTS).contains(&kept)) {
        return Err(Error::invalid(format!("keep 1 to {MAX_CHECKPOINTS} checkpoints")));
    }
    if request.from.is_some() && (request.template.is_some() || !request.volumes.is_empty()) {
        return Err(Error::invalid(
            "a snapshot has its own disks. Leave out the template and volumes",
        ));
    }
    let rate = request.disk_rate;
    if [rate.mib_per_second.map(|rate| rate.0), rate.operations_per_second].contains(&Some(0)) {
        return Err(Error::invalid(
            "a disk's rate cannot be 0. Leave it out to have the host's limit",
        ));
    }
    if request.host_labels.0.len() > MAX_ENTRIES {
        return Err(Error::invalid(format!("ask for at most {MAX_ENTRIES} labels of a host")));
    }
    entries::check("variable", &request.env)?;
    entries::check("label", &request.labels)
}
