//! The installer: a helper that runs the install's command on a fresh disk of the run's template. Other runs
//! will trust that disk, so the installer belongs to the system, and no member of the team can enter it.

use std::sync::Arc;

use paddock_protocol::{
    Mebibytes, SessionId, SnapshotId,
    api::{InstallStage, Resize, SessionState},
    host_link::Goal,
};

use super::{command, folders, key};
use crate::{
    catalog::{
        amendment, secrets,
        templates::{self, Origin},
    },
    error::{Result, RunError},
    identity::principal::{Principal, SYSTEM},
    platform::{app::App, clock, objects},
    sessions::{
        self, StoredSession, create,
        draft::{Draft, SessionKind, Settings},
        intent, lifecycle, settling,
        snapshots::{self, outcomes},
        store::snapshots::Purpose,
        timeline::{self, EVENTS_PATIENCE},
    },
    workflows::runs::{
        dependencies::{
            Inputs,
            cache::{self, Entry, NewEntry},
        },
        locked::{ACTOR, Locked},
        log,
        machine::Event,
        run::StoredRun,
        steps::{guest::Guest, helper, until_running},
        watch,
    },
};

const PRINCIPAL: Principal = Principal::System { owner: SYSTEM };

/// The installer shares the run's deadline and budget, as a fork does, and has the run's rules and secrets.
/// But it pushes nothing, and lacks the agent's key.
pub async fn draft(app: &App, run: &StoredRun) -> Result<Draft> {
    let parent = sessions::load(&app.db, run.session()?).await?;
    let size = parent.session.size;
    let resize =
        Resize { cpus: Some(size.cpus), memory_mib: Some(size.memory), disk_mib: Some(size.disk) };
    let (origin, _) = templates::resolve(app, run.team, &parent.session.template, resize).await?;
    let mut settings = Settings {
        run: parent.run.clone(),
        check_of: Some(parent.session.id),
        private: true,
        is_ephemeral: true,
        idle_seconds: None,
        expires_at: None,
        checkpoint_seconds: None,
        ..Settings::inherited_from(&parent)
    };
    settings.access.never_pushes = true;
    settings.access.setup = parent.access.setup.clone();
    for stored in secrets::list(&app.db, run.team).await? {
        if run.plan.secret.as_ref().is_some_and(|name| name.as_str() == stored.secret.name) {
            settings.access.secrets.remove(&stored.id);
        }
    }
    Ok(Draft {
        team: run.team,
        owner: SYSTEM,
        name: format!("install-{}", &run.id.to_string()[24..]),
        origin: Origin { host: Some(parent.host), ..origin },
        size,
        kind: SessionKind::Builder,
        settings,
    })
}

/// Installs, or carries on with the run's installer. Returns the installed disk, and the transaction that
/// dismisses the installer and caches that disk. The transaction holds the shared lock of amendments.
pub async fn install(
    app: &Arc<App>,
    run: &StoredRun,
    inputs: &Inputs,
    draft: &Draft,
    key: &str,
) -> Result<(Locked, Entry)> {
    let installer = match run.attempt.helper {
        Some(installer) => installer,
        None => create(app, run, draft, key).await?,
    };
    if sessions::load(&app.db, installer).await?.goal != Goal::Stopped {
        work(app, run, installer, inputs).await?;
    }
    let stored = settling::settle(app, installer, SessionState::Stopped).await?;
    let snapshot = take_snapshot(app, run, installer).await?;
    let refusal = reason_not_to_cache(app, run, &stored, inputs).await?;
    let size = size_on_disk(app, &stored).await?;

    let entry = Entry { snapshot, lineage: stored.access.lineage };
    let mut locked = run.lock(&app.db).await?;
    amendment::lock_shared(&mut locked.tx, run.team).await?;
    if let Some(reason) = refusal {
        command::note_not_cached(&mut locked, reason).await?;
    } else if let Some(key) = &locked.run.progress.install.key {
        let secret_versions = stored.bindings.iter().map(|binding| binding.version).collect();
        let new = NewEntry { entry: &entry, key, run: run.id, size, secret_versions };
        cache::insert(&mut locked.tx, new).await?;
        log::note(&mut locked.tx, run.id, "install: cached for later runs").await?;
    }
    lifecycle::halt_within(&mut locked.tx, ACTOR, installer, Goal::Deleted).await?;
    locked.apply(Event::HelperDismissed).await?;
    Ok((locked, entry))
}

/// The installer takes the memory that the run's session gives up.
async fn create(app: &App, run: &StoredRun, draft: &Draft, key: &str) -> Result<SessionId> {
    let mut locked = run.lock(&app.db).await?;
    lifecycle::halt_within(&mut locked.tx, ACTOR, run.session()?, Goal::Paused).await?;
    locked.run.progress.install.stage = InstallStage::Installing;
    locked.commit().await?;
    helper::until_room_is_free(app, run).await?;

    let mut locked = run.lock(&app.db).await?;
    let installer = create::insert(&mut locked.tx, &PRINCIPAL, draft, None).await?;
    locked.apply(Event::HelperStarted(installer)).await?;
    locked.run.progress.install.key = Some(key.to_owned());
    log::note(&mut locked.tx, run.id, "install: cache miss").await?;
    locked.commit().await.map(|()| installer)
}

/// Runs the command, and powers the installer off, so that every program has written its files out.
async fn work(
    app: &Arc<App>,
    run: &StoredRun,
    installer: SessionId,
    inputs: &Inputs,
) -> Result<()> {
    let guest = Guest::new(app, run, installer);
    let steps = async {
        until_running(app, installer).await?;
        if run.attempt.helper.is_none() || run.attempt.job.as_deref() != Some(command::JOB) {
            let archive = app.objects.read(&objects::of_run(run.id, &inputs.object)).await?;
            folders::unpack(&guest, archive).await?;
        }
        command::run(app, run, &guest).await?;
        folders::set_aside(&guest).await
    };
    let ended = watch::unless_cut_off(app, run, installer, steps).await;
    let cutoff = watch::cutoff(run, &sessions::load(&app.db, installer).await?);
    if let Some(verdict) = cutoff {
        // A stop request decides the outcome, whatever error ends the step.
        run.store(app, Event::StopRequested(verdict.clone())).await?;
        return Err(RunError::step_failed(verdict.1));
    }
    ended?
        .map_err(|(_, why)| RunError::step_failed(format!("the install was cut short: {why}")))?;

    let mut locked = run.lock(&app.db).await?;
    // A host measures the disk of a session whose run is over.
    let seal = locked.supervise(installer, None, |run| {
        run.is_sealed = true;
        run.deadline = None;
    });
    seal.await?;
    lifecycle::halt_within(&mut locked.tx, ACTOR, installer, Goal::Stopped).await?;
    locked.commit().await
}

async fn take_snapshot(app: &App, run: &StoredRun, installer: SessionId) -> Result<SnapshotId> {
    let mut locked = run.lock(&app.db).await?;
    let snapshot = match locked.run.progress.install.snapshot {
        Some(ordered) => ordered,
        None => {
            let stored = intent::lock(&mut locked.tx, installer).await?;
            // No build's stage has a key of this length, so no build reuses this layer.
            let purpose = Purpose::Layer(installer.0.as_bytes());
            snapshots::order(&mut locked.tx, &stored, SYSTEM, "install", purpose).await?
        }
    };
    locked.run.progress.install.snapshot = Some(snapshot);
    locked.commit().await?;
    outcomes::await_snapshot(app, installer, snapshot).await.map(|()| snapshot)
}

async fn size_on_disk(app: &App, installer: &StoredSession) -> Result<Mebibytes> {
    let measured = sqlx::query_scalar!(
        "select disk_used_mib from session_facts where session_id = $1",
        installer.session.id.0
    );
    let measured = measured.fetch_one(&app.db).await?.and_then(|size| u32::try_from(size).ok());
    Ok(measured.map_or(installer.session.size.disk, Mebibytes))
}

async fn reason_not_to_cache(
    app: &App,
    run: &StoredRun,
    installer: &StoredSession,
    inputs: &Inputs,
) -> Result<Option<String>> {
    let id = installer.session.id;
    if inputs.is_agents {
        return Ok(Some("its files come from an agent's commit".to_owned()));
    } else if !timeline::await_events(app, id, clock::now(), EVENTS_PATIENCE).await? {
        return Ok(Some("its host's events are late, and may tell of a denial".to_owned()));
    }
    let denied = watch::denials::notable(&app.db, run, id).await?;
    if !denied.is_empty() {
        return Ok(Some(format!("it was denied {}", denied.join(", "))));
    }
    // A team's owners and the admins can enter any session, and change its rules.
    let visitor = sqlx::query_scalar!(
        r#"select detail ->> 'actor' as "actor!" from events
           where session_id = $1 and source = 'server' and detail ->> 'actor' not in ($2, $3) limit 1"#,
        id.0,
        ACTOR,
        PRINCIPAL.name(),
    );
    if let Some(visitor) = visitor.fetch_optional(&app.db).await? {
        return Ok(Some(format!("{visitor} entered or changed its session")));
    }
    let mut now = draft(app, run).await?;
    now.settings.access = installer.access.clone();
    let key = key::of(app, run, &now, inputs).await?;
    let has_changed = run.refreshed(&app.db).await?.progress.install.key != Some(key);
    Ok(has_changed
        .then(|| "its template, its rules or who may see it changed meanwhile".to_owned()))
}
