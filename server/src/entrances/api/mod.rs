//! The HTTP API.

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
mod secrets;
mod sessions;
mod snapshots;
mod socket;
mod teams;
mod templates;
mod users;
mod volumes;
mod work;

use std::sync::Arc;

use axum::extract::State;
use paddock_protocol::{
    Name, TeamId,
    api::{ServerInfo, User},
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

use super::http::{AppState, endpoint::documented, extract::Json};
use crate::{
    error::{Error, Result},
    identity::{self, authorization::Action, caller::Caller},
    platform::app::App,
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
        .merge(sessions::routes())
        .merge(lifecycle::routes())
        .merge(snapshots::routes())
        .merge(templates::routes())
        .merge(environments::routes())
        .merge(volumes::routes())
        .merge(policies::routes())
        .merge(secrets::routes())
        .merge(runs::routes())
        .merge(run_settings::routes())
        .merge(exec::routes())
        .merge(processes::routes())
        .merge(files::routes())
        .merge(work::routes())
        .merge(ports::routes())
        .merge(events::routes())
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
    Ok(Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ssh_port: app.config.ssh_listen.port(),
        ssh_host_key: app.keys.ssh_host.public_key().to_openssh().map_err(Error::internal)?,
        tls_fingerprint: app.keys.fingerprint.to_string(),
        audit_key: app.keys.audit.public().to_string(),
        public_url: app.config.public_url.as_ref().map(ToString::to_string),
    }))
}
