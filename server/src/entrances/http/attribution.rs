//! Tells the trail where each request comes from, and which requests were refused.

use std::net::IpAddr;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use paddock_protocol::event::Detail;

use super::AppState;
use crate::{
    error::Error,
    platform::{
        peers::Peer,
        requester::{self, Requester},
    },
    trail::refusals::{self, Refusal},
};

pub async fn attribute(State(app): AppState, request: Request, next: Next) -> Response {
    let Some(Peer { address, .. }) = request.extensions().get().copied() else {
        return next.run(request).await;
    };
    let requester =
        Requester::at(address, forwarded_for(&request).filter(|_| address.is_loopback()));
    // The query is left out, since a link to a preview has its pass there.
    let asked = format!("{} {:.200}", request.method(), request.uri().path());
    let serve = async {
        let response = next.run(request).await;
        if let Some(error) = response.extensions().get::<Error>().filter(|it| it.is_denial()) {
            let refusal = Refusal {
                kind: Detail::Api,
                action: "request.refused",
                text: format!("{asked}: {error}"),
                session: error.session(),
                fingerprint: None,
            };
            refusals::record(&app, &requester, refusal).await;
        }
        response
    };
    requester::scope(Some(requester.clone()), serve).await
}

/// A proxy appends its own client, so only the last address is the proxy's word.
fn forwarded_for(request: &Request) -> Option<IpAddr> {
    let header = request.headers().get_all("x-forwarded-for").iter().next_back()?;
    header.to_str().ok()?.rsplit(',').next()?.trim().parse().ok()
}
