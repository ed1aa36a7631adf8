//! A sandbox's life cycle: creating, listing, connecting, pausing, forking and killing, with timeouts and
//! metrics.

use std::collections::BTreeMap;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode},
    response::Response,
};
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::future::join_all;
use paddock_protocol::{
    Mebibytes, SessionId,
    api::{AttachVolume, CreateSession, Resize, Session, SessionState},
    duration::{MAX_SECONDS, check_seconds},
    guest::{Command, Process, Target, Tool},
    host_link::Goal,
};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    ApiKey, ENVD_VERSION, Routes, access_token, already, is_paused, network::Network, page,
    snapshots, status_of,
};
use crate::{
    catalog::templates,
    entrances::http::{
        AppState,
        endpoint::endpoint,
        extract::{Json, Path, Query, idempotency_key},
        in_session::InSession,
        paging::page_size,
    },
    error::{Error, Result},
    identity::{
        authorization::{self, Action},
        caller::Caller,
    },
    platform::{app::App, clock},
    sessions::{
        self, Sandbox, StoredSession, create, lifecycle,
        names::generate_name,
        policy::narrowing,
        sandboxes::{self, Filter},
        settling,
    },
    workflows::runs,
};

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
/// A sandbox's timeout counts from when the sandbox runs. This allowance for starting ends a sandbox whose
/// caller has left before then.
const START_SECONDS: u32 = 3600;
/// The key in `metadata` that names the team, for someone who is in several teams.
const TEAM_KEY: &str = "paddock_team";
/// Much code that is written for E2B names the folder `/home/user`.
const LINK_HOME: &str = "[ -e /home/user ] || { mkdir -p /home && ln -s /workspace /home/user; }";

pub fn routes(routes: Routes) -> Routes {
    routes
        .add("POST /sandboxes", endpoint!(create))
        .add("POST /v2/sandboxes", endpoint!(create))
        .add("GET /v2/sandboxes", endpoint!(list))
        .add("GET /sandboxes/{id}", endpoint!(show))
        .add("DELETE /sandboxes/{id}", endpoint!(kill))
        .add("POST /sandboxes/{id}/connect", endpoint!(connect))
        .add("POST /v2/sandboxes/{id}/connect", endpoint!(connect))
        .add("POST /sandboxes/{id}/timeout", endpoint!(set_timeout))
        .add("POST /sandboxes/{id}/pause", endpoint!(pause))
        .add("POST /sandboxes/{id}/fork", endpoint!(fork))
        .add("GET /sandboxes/{id}/metrics", endpoint!(metrics))
}

fn timeout_or_default(seconds: Option<u32>) -> Result<u32> {
    check_seconds("timeout", seconds).map_err(Error::invalid)?;
    Ok(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
}

fn describe(stored: &StoredSession) -> Value {
    let session = &stored.session;
    let size = stored.session.size;
    let policy = &stored.access.narrowing;
    let (pauses, resumes) = stored.sandbox.map(|it| (it.pauses, it.resumes)).unwrap_or_default();
    json!({
        "sandboxID": session.id, "templateID": session.template, "alias": session.template, "clientID": "paddock",
        "envdVersion": ENVD_VERSION, "state": if is_paused(stored) { "paused" } else { "running" }, "metadata": session.labels,
        "startedAt": session.created_at, "endAt": session.expires_at.unwrap_or_else(clock::now),
        "cpuCount": size.cpus, "memoryMB": size.memory, "diskSizeMB": size.disk, "pausedRetentionSeconds": null, "expiresAt": null,
        "lifecycle": {"onTimeout": if pauses { "pause" } else { "kill" }, "autoResume": resumes},
        "network": Network::describe(policy),
    })
}

async fn opened(app: &App, caller: &Caller, id: SessionId) -> Result<Value> {
    let mut sandbox = describe(&sessions::load(&app.db, id).await?);
    sandbox["envdAccessToken"] = access_token(app, caller, id)?.into();
    Ok(sandbox)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<Mebibytes>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// This field is ignored, since every sandbox needs its token.
    #[serde(rename = "secure")]
    _secure: bool,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Network,
    metadata: BTreeMap<String, String>,
    env_vars: BTreeMap<String, String>,
    volume_mounts: Vec<AttachVolume>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

async fn create(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    headers: HeaderMap,
    Json(new): Json<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    if new.auto_pause_memory == Some(false) {
        return Err(super::unsupported("pausing without memory at a timeout"));
    }
    let user = &caller.user;
    let timeout_seconds = timeout_or_default(new.timeout)?;
    let team = new.metadata.get(TEAM_KEY).map(|team| team.parse()).transpose();
    let team = team.map_err(|_| Error::invalid("that is not a team's name"))?;
    let (template, from) =
        snapshots::resolve(&app, user, team.as_ref(), new.template.as_deref().unwrap_or("base"))
            .await?;
    let request = CreateSession {
        team,
        template,
        from: from.map(|snapshot| snapshot.to_string()),
        ttl_seconds: Some((timeout_seconds + START_SECONDS).min(MAX_SECONDS)),
        cpus: new.cpu_count,
        memory_mib: new.memory,
        volumes: new.volume_mounts,
        env: new.env_vars,
        labels: new.metadata,
        ..CreateSession::default()
    };
    let (draft, _) = create::draft(&app, user, &request).await?;
    narrowing::check(
        &mut *app.db.acquire().await?,
        draft.team,
        &draft.settings.access,
        new.network.allowed(),
    )
    .await?;
    let narrowing = new.network.narrowing(new.allow_internet_access);
    let sandbox = Sandbox {
        timeout_seconds,
        pauses: new.auto_pause,
        resumes: new.auto_resume.is_some_and(|it| it.enabled),
    };
    let id = create::create_with(&app, user, request, idempotency_key(&headers)?, |settings| {
        settings.sandbox = Some(sandbox);
        settings.access.narrowing = narrowing;
    })
    .await?;
    settling::until_started(&app, user, id).await?;
    let in_session = InSession {
        stored: super::find(&app, &caller, &id.to_string(), |it| Action::Use(it.team)).await?,
        app,
        caller,
    };
    let link = Process {
        command: Command::Shell(LINK_HOME.into()),
        user: Some("root".to_owned()),
        timeout_seconds: Some(60),
        ..Process::default()
    };
    // An image need not have a shell.
    let _ = in_session.open_unrecorded(Target::Process(link)).answer::<()>().await;
    sandboxes::expire_in(&in_session.app.db, id, timeout_seconds).await?;
    Ok((StatusCode::CREATED, Json(opened(&in_session.app, &in_session.caller, id).await?)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    metadata: Option<String>,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    order: Option<String>,
    next_token: Option<Uuid>,
    limit: Option<u32>,
}

async fn list(
    State(app): AppState,
    ApiKey(Caller { user, .. }): ApiKey,
    Query(asked): Query<Listing>,
    Query(all): Query<Vec<(String, String)>>,
) -> Result<Response> {
    let states: Vec<&str> = all
        .iter()
        .filter(|(name, _)| name == "state")
        .flat_map(|(_, states)| states.split(','))
        .collect();
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().replace('\0', "");
    let metadata = asked.metadata.unwrap_or_default();
    let labels: BTreeMap<_, _> = url::form_urlencoded::parse(metadata.as_bytes())
        .map(|(key, value)| (decoded(&key), decoded(&value)))
        .collect();
    let size = page_size(asked.limit)?;
    let filter = Filter {
        labels,
        template: asked.template.as_deref().map(decoded),
        started_after: asked.started_after,
        states: states.into_iter().map(decoded).collect(),
        is_ascending: asked.order.as_deref() == Some("asc"),
        cursor: asked.next_token,
    };
    let found = sandboxes::list(&app.db, &user, filter, size + 1).await?;
    Ok(page(found.iter().map(|stored| (stored.session.id.0, describe(stored))).collect(), size))
}

async fn show(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(describe(&super::find(&app, &caller, &id, |it| Action::View(it.team)).await?)))
}

async fn kill(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let id = super::find(&app, &caller, &id, StoredSession::control).await?.session.id;
    runs::prepare_deletion(&app, &caller.user.name, id).await?;
    lifecycle::halt(&app.db, &caller.user.name, id, Goal::Deleted).await?;
    sessions::wait(&app, id, settling::DELETE_WAIT, settling::is_gone)
        .await
        .map(|_| StatusCode::NO_CONTENT)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<Mebibytes>,
}

async fn connect(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(asked): Json<Connect>,
) -> Result<Json<Value>> {
    let changes_sandbox =
        asked.memory == Some(false) || asked.cpu_count.is_some() || asked.memory_mib.is_some();
    let stored = super::find(
        &app,
        &caller,
        &id,
        if changes_sandbox { StoredSession::control } else { |it| Action::Use(it.team) },
    )
    .await?;
    let id = stored.session.id;
    let actor = &caller.user.name;
    let seconds = timeout_or_default(asked.timeout)?;
    let resize = Resize { cpus: asked.cpu_count, memory_mib: asked.memory_mib, disk_mib: None };
    templates::resized(stored.session.size, resize)?;
    let drops_memory = is_paused(&stored) && asked.memory == Some(false);
    if drops_memory {
        lifecycle::halt(&app.db, actor, id, Goal::Stopped).await?;
        settling::settle(&app, id, SessionState::Stopped).await?;
    }
    let running = async {
        lifecycle::run(&app.db, actor, id, resize).await?;
        settling::settle_from(&app, &stored, SessionState::Running).await
    };
    let Session { expires_at, .. } = match running.await {
        Err(error) if drops_memory => return Err(error.noting("Its memory has been dropped")),
        running => running?.session,
    };
    // Giving an expiry to a sandbox that had none is as good as deleting the sandbox.
    let may_delete = authorization::authorize(&caller.user, stored.control()).is_ok();
    if expires_at.map_or(may_delete, |at| at < clock::now() + TimeDelta::seconds(seconds.into())) {
        sandboxes::expire_in(&app.db, id, seconds).await?;
    }
    opened(&app, &caller, id).await.map(Json)
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u32,
}

async fn set_timeout(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(Timeout { timeout }): Json<Timeout>,
) -> Result<StatusCode> {
    let stored = super::find(&app, &caller, &id, StoredSession::control).await?;
    if is_paused(&stored) {
        return Err(sessions::not_running(&stored.session));
    }
    check_seconds("timeout", Some(timeout)).map_err(Error::invalid)?;
    sandboxes::set_timeout(&app.db, &caller.user.name, stored.session.id, timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pause {
    memory: Option<bool>,
}

async fn pause(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(Pause { memory }): Json<Pause>,
) -> Result<StatusCode> {
    let stored = super::find(&app, &caller, &id, StoredSession::control).await?;
    if is_paused(&stored) {
        return Err(already("the sandbox is paused already"));
    }
    let (goal, state) = if memory == Some(false) {
        (Goal::Stopped, SessionState::Stopped)
    } else {
        (Goal::Paused, SessionState::Paused)
    };
    // The expiry is cleared first, so that the sandbox cannot be deleted while it is being saved.
    sandboxes::set_expiry(&app.db, stored.session.id, None).await?;
    let paused = async {
        lifecycle::halt(&app.db, &caller.user.name, stored.session.id, goal).await?;
        settling::settle(&app, stored.session.id, state).await
    }
    .await;
    if paused.as_ref().is_err_and(Error::is_refusal) {
        sandboxes::set_expiry(&app.db, stored.session.id, stored.session.expires_at).await?;
    }
    paused.map(|_| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    timeout: Option<u32>,
    count: Option<u8>,
}

async fn fork(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(asked): Json<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let parent = super::find(&app, &caller, &id, |it| Action::Use(it.team)).await?.session.id;
    let names: Vec<_> =
        (0..asked.count.unwrap_or(1)).filter_map(|_| generate_name("s").parse().ok()).collect();
    let seconds = timeout_or_default(asked.timeout)?;
    let (_, forks) = create::fork(&app.db, &caller.user, parent, &names).await?;
    let start = async |id| {
        sandboxes::expire_in(&app.db, id, seconds + START_SECONDS).await?;
        settling::until_started(&app, &caller.user, id).await?;
        sandboxes::expire_in(&app.db, id, seconds).await?;
        opened(&app, &caller, id).await
    };
    let results =
        join_all(forks.into_iter().map(start)).await.into_iter().map(|started| match started {
            Ok(sandbox) => json!({"sandbox": sandbox}),
            Err(error) => {
                json!({"error": {"code": status_of(&error).as_u16(), "message": error.to_string()}})
            }
        });
    Ok((StatusCode::CREATED, Json(results.collect())))
}

#[derive(Deserialize)]
struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

/// The host samples CPU and memory. The disk and the cache are the guest's word, and as they are now.
async fn metrics(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Query(span): Query<Span>,
) -> Result<Json<Vec<Value>>> {
    let stored = super::find(&app, &caller, &id, |it| Action::View(it.team)).await?;
    if is_paused(&stored) {
        return Ok(Json(Vec::new()));
    }
    let mut samples = app.links.usage(stored.host, stored.session.id).await;
    let size = stored.session.size;
    samples.retain(|it| {
        (span.start.unwrap_or(0)..=span.end.unwrap_or(i64::MAX)).contains(&it.time.timestamp())
    });
    let usage =
        Target::Process(Process { command: Command::Tool(Tool::Usage), ..Process::default() });
    let [disk_used, cached]: [u64; 2] =
        InSession { app, caller, stored }.open_unrecorded(usage).answer().await?;
    let metrics = samples.into_iter().map(|sample| {
        json!({
            "timestamp": sample.time, "timestampUnix": sample.time.timestamp(), "cpuCount": size.cpus,
            "cpuUsedPct": sample.cpus / f64::from(size.cpus) * 100.0, "memUsed": sample.memory_bytes, "memTotal": size.memory.bytes(),
            "memCache": cached, "diskUsed": disk_used, "diskTotal": size.disk.bytes(),
        })
    });
    Ok(Json(metrics.collect()))
}
