//! Reaching a port inside a session.

use std::{num::NonZero, sync::Arc};

use axum::{http::StatusCode, response::Response};
use futures_util::FutureExt;
use paddock_protocol::{
    api::Preview,
    guest::{Address, Target},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::{
    SessionPath,
    socket::{self, Upgrade},
};
use crate::{
    entrances::http::{
        endpoint::documented,
        extract::{Json, Path},
        in_session::InSession,
    },
    error::Result,
    platform::app::App,
    sessions::previews,
};

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new().routes(documented!(connect_to_port)).routes(documented!(create_preview))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Port {
    #[param(value_type = u16)]
    port: NonZero<u16>,
}

/// Connect to a port on the session's loopback, over a WebSocket
///
/// Binary messages are the connection's bytes. Each side sends `{"type": "eof"}` when it has no more.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/ports/{port}", tag = "ports", params(SessionPath, Port),
    responses((status = 101, description = "The WebSocket is open.")),
)]
async fn connect_to_port(
    in_session: InSession,
    Path(Port { port }): Path<Port>,
    upgrade: Upgrade,
) -> Result<Response> {
    let upgrade = socket::require(upgrade)?;
    let target = Target::Connect(Address::Tcp("localhost".to_owned(), port.get()));
    let attachment =
        in_session.open("port.connect", &port.to_string(), target).await?.opened().await?;
    Ok(socket::serve(upgrade, in_session, |socket| {
        async move { socket.carry_connection(&attachment).await.map(|()| None) }.boxed()
    }))
}

/// Make a link that opens a port's web server in a browser
#[utoipa::path(
    post, path = "/v1/sessions/{session}/ports/{port}/preview", tag = "ports", params(SessionPath, Port),
    responses((status = 201, body = Preview)),
)]
async fn create_preview(
    InSession { app, caller, stored }: InSession,
    Path(Port { port }): Path<Port>,
) -> Result<(StatusCode, Json<Preview>)> {
    Ok((
        StatusCode::CREATED,
        Json(previews::link(&app, &caller, stored.session.id, port.get()).await?),
    ))
}
