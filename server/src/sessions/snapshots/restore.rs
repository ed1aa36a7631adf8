//! Putting a session back to a snapshot.
//!
//! The state that a restore replaces is kept as a snapshot, which is ordered together with the
//! restore. The host takes that snapshot first, and gives up the restore if it cannot.

use paddock_protocol::{
    SessionId, SnapshotId,
    api::{SessionState, Snapshot, User, wire_name},
    host_link::{Goal, RestoreMode},
};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{Filter, StoredSnapshot, check_fit, ensure_room_for_orders, outcomes};
use crate::{
    catalog::secrets,
    error::{Error, RestoreError, Result},
    platform::app::App,
    sessions::{
        intent, lifecycle, settling,
        state::Phase,
        store::{restores, snapshots::Purpose},
        stored::{self, StoredSession, not_running},
    },
};

pub struct Restored {
    /// A later request may have changed the session's state already.
    pub stored: StoredSession,
    /// The snapshot of the state that was replaced. `None` for a session that had never run.
    pub kept: Option<Snapshot>,
}

struct Order {
    operation: Uuid,
    kept: Option<SnapshotId>,
    goal_before: Goal,
    /// The session's [`StoredSession::wake`], for as long as nobody else asks for the session to run.
    wake: i64,
}

/// Restores a session in place, and waits for the outcome. The session's policy stays as it is now.
pub async fn restore(
    app: &App,
    user: &User,
    session: SessionId,
    from: &StoredSnapshot,
    disk_only: bool,
) -> Result<Restored> {
    let order = order(&app.db, user, session, from, disk_only).await?;
    let failure = match outcomes::await_restore(app, session, order.operation).await {
        Err(error) if !error.is_refusal() => return Err(error),
        outcome => outcome.err(),
    };
    let aftermath = async {
        if failure.is_some() && order.goal_before != Goal::Running {
            withdraw_wake(&app.db, user, session, &order).await?;
        }
        let stored = settling::until_steady(app, session).await?;
        let kept = match order.kept {
            Some(id) => {
                let filter = Filter { id: Some(id.0), ..Filter::default() };
                super::list(&app.db, user, filter, 1).await?.pop().map(|it| it.snapshot)
            }
            None => None,
        };
        Ok::<_, Error>(Restored { stored, kept })
    };
    match (aftermath.await, failure) {
        (restored, None) => restored.map_err(|error| error.noting("The restore has been done")),
        (Err(_), Some(failure)) => Err(failure),
        (Ok(Restored { stored, kept }), Some(failure)) => {
            let name = &stored.session.name;
            let state = wire_name(&stored.session.state);
            let kept = kept.map_or(String::new(), |kept| {
                format!(", and its state was also kept as {name}:{}", kept.label)
            });
            Err(failure.noting(&format!("{name} is {state}{kept}")))
        }
    }
}

/// A restore that failed must not leave a session running that was paused or stopped.
async fn withdraw_wake(db: &PgPool, user: &User, session: SessionId, order: &Order) -> Result<()> {
    let is_ours = |now: &StoredSession| {
        (now.goal, now.wake) == (Goal::Running, order.wake)
            && now.session.state != SessionState::Failed
    };
    lifecycle::halt_if(db, &user.name, session, order.goal_before, is_ours).await
}

async fn order(
    db: &PgPool,
    user: &User,
    session: SessionId,
    from: &StoredSnapshot,
    disk_only: bool,
) -> Result<Order> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, session).await?;
    check_session(&mut tx, &stored).await?;
    check_source(&mut tx, &stored, from, disk_only).await?;
    // The snapshot's programs get the session's secrets.
    if user.id != stored.owner {
        secrets::require_grantable(&mut *tx, stored.team, user.id, &stored.access.secrets).await?;
    }
    let mut detail = from.snapshot.label.clone();
    let mut kept = None;
    if stored.has_run {
        let label = next_label(&mut tx, session).await?;
        kept = Some(super::order(&mut tx, &stored, user.id, &label, Purpose::BeforeRestore).await?);
        detail += &format!(", keeping its state as {label}");
    }
    let mode = if disk_only { RestoreMode::DiskOnly } else { RestoreMode::Whole };
    let operation = restores::order(&mut tx, session, from.snapshot.id, mode).await?;
    restores::set_kept(&mut tx, operation, kept).await?;
    lifecycle::wake(&mut tx, &stored, stored.session.size).await?;
    let wake = stored::load(&mut *tx, session).await?.wake;
    intent::record(&mut tx, &user.name, session, "session.restore", Some(detail)).await?;
    tx.commit().await?;
    Ok(Order { operation, kept, goal_before: stored.goal, wake })
}

/// Says why a locked session cannot be restored now.
async fn check_session(tx: &mut PgConnection, stored: &StoredSession) -> Result<()> {
    stored.require_not_evidence()?;
    let name = &stored.session.name;
    if stored.goal == Goal::Deleted {
        return Err(not_running(&stored.session));
    }
    let run = sqlx::query_scalar!(
        "select name from runs where session_id = $1 and state <> 'ended'",
        stored.session.id.0
    );
    if let Some(run) = run.fetch_optional(&mut *tx).await? {
        return Err(RestoreError::RunAtWork { run: run.to_string() }.into());
    }
    if stored.phase != Phase::Here || stored.archive.is_some() {
        return Err(RestoreError::NotOnHost { name: name.to_string() }.into());
    }
    // The host would restore first and stop afterwards, and so drop the snapshot's memory.
    if stored.is_stop_pending {
        return Err(RestoreError::BeingStopped { name: name.to_string() }.into());
    }
    ensure_room_for_orders(tx, stored, 1).await
}

/// Says why the session cannot be restored from this snapshot.
async fn check_source(
    tx: &mut PgConnection,
    stored: &StoredSession,
    from: &StoredSnapshot,
    disk_only: bool,
) -> Result<()> {
    if from.team != stored.team || (from.host != stored.host && !from.is_packed) {
        return Err(Error::invalid(
            "the snapshot is of another team, or only on another host. Use `paddock create --from`",
        ));
    }
    check_fit(&from.snapshot, stored.session.size, disk_only)?;
    let ours = &stored.session.volumes;
    let theirs = stored::load(tx, from.snapshot.session).await?.session.volumes;
    if !ours.iter().map(|mount| &mount.path).eq(theirs.iter().map(|mount| &mount.path)) {
        return Err(Error::invalid("the snapshot has other volumes. Use `paddock create --from`"));
    }
    if !disk_only && ours.iter().any(|mount| mount.volume.is_some()) {
        return Err(Error::invalid(
            "a volume never goes back in time, so the snapshot's memory no longer fits it. Use `--disk-only`",
        ));
    }
    Ok(())
}

/// Deleted snapshots count too, so that no label ever comes to mean another state.
async fn next_label(tx: &mut PgConnection, session: SessionId) -> Result<String> {
    let label = sqlx::query_scalar!(
        r#"select 'before-restore-' || coalesce(max(substring(label from '^before-restore-([0-9]+)$')::numeric) + 1, 1) as "label!"
           from snapshots where session_id = $1"#,
        session.0
    );
    Ok(label.fetch_one(tx).await?)
}
