//! The HTTP API.

mod approvals;
mod containment;
mod credentials;
mod environments;
mod events;
mod exec;
mod files;
mod git_identity;
mod health;
mod hosts;
mod lifecycle;
mod orphans;
mod policies;
mod ports;
mod processes;
mod restoration;
mod run_settings;
mod runs;
mod schedules;
mod secrets;
mod sessions;
mod sinks;
mod snapshots;
mod socket;
mod spend;
mod teams;
mod templates;
mod users;
mod volumes;
mod work;

use std::sync::Arc;

use axum::extract::State;
use paddock_protocol::{
    Name, TeamId,
    api::{RotatedKey, ServerInfo, ServerKey, User},
};
use serde::Deserialize;
use utoipa::{
    IntoParams, PartialSchema,
    openapi::{
        Required,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};
use utoipa_axum::router::OpenApiRouter;

use super::http::{
    AppState,
    endpoint::documented,
    extract::{Json, Path},
};
use crate::{
    error::{Error, Result},
    identity::{self, authorization::Action, caller::Caller},
    platform::app::App,
    workflows::key_rotation,
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InTeam {
    /// Needed only by someone in several teams.
    #[param(value_type = Option<String>)]
    team: Option<Name>,
}

/// Describes the path parameter that most routes have.
struct SessionPath;

impl InTeam {
    async fn authorize(
        &self,
        app: &App,
        user: &User,
        action: fn(TeamId) -> Action,
    ) -> Result<TeamId> {
        identity::teams::choose(&app.db, user, self.team.as_ref(), action).await
    }
}

impl IntoParams for SessionPath {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let parameter = ParameterBuilder::new()
            .name("session")
            .parameter_in(ParameterIn::Path)
            .required(Required::True);
        vec![
            parameter
                .description(Some("A name, `name.team`, or an id."))
                .schema(Some(String::schema()))
                .build(),
        ]
    }
}

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(get_server))
        .routes(documented!(rotate_server_key))
        .merge(sessions::routes())
        .merge(lifecycle::routes())
        .merge(snapshots::routes())
        .merge(templates::routes())
        .merge(environments::routes())
        .merge(volumes::routes())
        .merge(policies::routes())
        .merge(approvals::routes())
        .merge(secrets::routes())
        .merge(runs::routes())
        .merge(run_settings::routes())
        .merge(schedules::routes())
        .merge(spend::routes())
        .merge(exec::routes())
        .merge(processes::routes())
        .merge(files::routes())
        .merge(work::routes())
        .merge(ports::routes())
        .merge(events::routes())
        .merge(sinks::routes())
        .merge(containment::routes())
        .merge(users::routes())
        .merge(git_identity::routes())
        .merge(teams::routes())
        .merge(credentials::routes())
        .merge(hosts::routes())
        .merge(restoration::routes())
        .merge(orphans::routes())
        .merge(health::routes())
}

/// The server's version and public keys
#[utoipa::path(get, path = "/v1/server", tag = "server", responses((status = 200, body = ServerInfo)))]
async fn get_server(State(app): AppState, _: Caller) -> Result<Json<ServerInfo>> {
    let audit = app.keys.signing.audit()?;
    Ok(Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ssh_port: app.config.ssh_listen.port(),
        ssh_host_key: app
            .keys
            .signing
            .ssh_host()?
            .public_key()
            .to_openssh()
            .map_err(Error::internal)?,
        tls_fingerprint: app.keys.fingerprint.to_string(),
        audit_key: audit.current.public().to_string(),
        retired_audit_keys: audit.retired.iter().map(ToString::to_string).collect(),
        public_url: app.config.public_url.as_ref().map(ToString::to_string),
    }))
}

/// Replace one of the server's signing keys
///
/// Old trails still verify, by the retired audit keys. Short-lived tokens and links to previews end with the JWT key.
/// After a new SSH host key, OpenSSH refuses the gateway until its known key is replaced.
#[utoipa::path(post, path = "/v1/server-keys/{key}/rotate", tag = "server", params(("key" = inline(ServerKey), Path)), responses((status = 200, body = RotatedKey)))]
async fn rotate_server_key(
    State(app): AppState,
    caller: Caller,
    Path(key): Path<ServerKey>,
) -> Result<Json<RotatedKey>> {
    caller.require_api_key()?;
    key_rotation::rotate_signing_key(&app, &caller.user, key).await.map(Json)
}
