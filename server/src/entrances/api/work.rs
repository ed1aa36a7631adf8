//! What `paddock work` and `paddock sync` need beyond sessions and processes.

use std::sync::Arc;

use axum::{extract::State, http::StatusCode, response::Response};
use bytes::Bytes;
use futures_util::FutureExt;
use paddock_protocol::{
    Name,
    api::{ExecRequest, InteractiveAgent, Job, StartScript},
    guest::{JobRequest, Process, Target, Tool},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::{
    InTeam, SessionPath,
    socket::{self, Upgrade},
};
use crate::{
    catalog::run_settings,
    entrances::http::{
        AppState,
        commands::process_of,
        endpoint::documented,
        extract::{Json, Path, Query},
        files::GuestPath,
        in_session::InSession,
    },
    error::{Error, Result},
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    workflows::shell,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(get_interactive_agent))
        .routes(documented!(start_script))
        .routes(documented!(sync_folder))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Model {
    /// Defaults to the profile's model.
    model: Option<String>,
}

/// Show how a profile's agent is started on a terminal
#[utoipa::path(
    get, path = "/v1/profiles/{name}/interactive", tag = "runs", params(("name" = String, Path), InTeam, Model),
    responses((status = 200, body = InteractiveAgent)),
)]
async fn get_interactive_agent(
    State(app): AppState,
    caller: Caller,
    Path(name): Path<Name>,
    Query(team): Query<InTeam>,
    Query(Model { model }): Query<Model>,
) -> Result<Json<InteractiveAgent>> {
    let team = team.authorize(&app, &caller.user, Action::View).await?;
    let profile = run_settings::profile(&app.db, team, &name).await?;
    let agent = profile.interactive(model.as_deref());
    agent.map(Json).map_err(|_| Error::invalid("this agent needs `--model PROVIDER/MODEL`"))
}

/// Start a script in the background
#[utoipa::path(
    post, path = "/v1/sessions/{session}/scripts", tag = "processes", request_body = StartScript,
    params(SessionPath), responses((status = 201, body = Job)),
)]
async fn start_script(
    in_session: InSession,
    Json(StartScript { name, script, cwd }): Json<StartScript>,
) -> Result<(StatusCode, Json<Job>)> {
    let request = ExecRequest { argv: vec![script], cwd, ..ExecRequest::default() };
    let (checked, script) = process_of(request)?;
    let start = JobRequest::Start {
        name: Some(name),
        owner: in_session.caller.user.name.clone(),
        process: Process { cwd: checked.cwd, ..shell::strict(&script) },
        input: Some(String::new()),
    };
    let attachment = in_session.open("process.start", &script, Target::Jobs(start)).await?;
    let [job]: [Job; 1] = attachment.answer().await?;
    Ok((StatusCode::CREATED, Json(job)))
}

/// Sync a folder, over a WebSocket
///
/// The messages are those of a streaming exec, without the first. The input and the output are a
/// protocol between `paddock sync` and the guest, which the server does not read.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/sync", tag = "files", params(SessionPath, GuestPath),
    responses((status = 101, description = "The WebSocket is open.")),
)]
async fn sync_folder(
    in_session: InSession,
    Query(folder): Query<GuestPath>,
    upgrade: Upgrade,
) -> Result<Response> {
    let upgrade = socket::require(upgrade)?;
    let attachment = folder.run(&in_session, Some("file.sync"), |path| Tool::Sync { path }).await?;
    Ok(socket::serve(upgrade, in_session, |socket| {
        async move { socket.carry_process(&attachment, Bytes::new()).await.map(Some) }.boxed()
    }))
}
