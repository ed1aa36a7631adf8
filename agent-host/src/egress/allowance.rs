//! What a guest is told at [`LIMITS_HOST`]: how much time and money it has left. The session is known by its
//! socket, so the guest needs no token, and nothing leaves the host.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use chrono::{SubsecRound, Utc};
use http::{HeaderValue, Request, Response, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use paddock_protocol::{
    policy::Destination,
    run::{BETWEEN_CALLS_PATH, LIMITS_HOST, dollars},
};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};

use super::{http::SessionState, session::Session};

const TIME_LIMIT: Duration = Duration::from_secs(120);
/// The least that hyper accepts.
const MAX_REQUEST_BYTES: usize = 8192;

pub fn is_asked_at(destination: &Destination, port: u16) -> bool {
    port == 80 && matches!(destination, Destination::Name(name) if name.as_str() == LIMITS_HOST)
}

/// Answers one request, whatever its method and path. The answer to [`BETWEEN_CALLS_PATH`] waits until no call to
/// a model is under way.
pub async fn answer(session: &Session, http: &SessionState, guest: TcpStream) {
    let service = service_fn(|request: Request<Incoming>| async move {
        if request.uri().path() == BETWEEN_CALLS_PATH {
            http.until_between_calls().await;
        }
        let mut response = Response::new(Full::new(Bytes::from(format!("{:#}\n", left(session)))));
        let json = HeaderValue::from_static("application/json");
        response.headers_mut().insert(header::CONTENT_TYPE, json);
        Ok::<_, Infallible>(response)
    });
    let served = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(guest), service);
    // A guest that gets no answer can ask again.
    let _ = timeout(TIME_LIMIT, served).await;
}

fn left(session: &Session) -> Value {
    let rules = session.rules();
    let deadline = rules.spec.run.as_ref().and_then(|run| run.deadline);
    let spent = session.ledger.spent();
    let rest_of = |limit: Option<u64>| limit.map(|limit| dollars(limit.saturating_sub(spent)));
    json!({
        "deadline": deadline.map(|deadline| deadline.trunc_subsecs(0)),
        "seconds_left": deadline.map(|deadline| (deadline - Utc::now()).num_seconds().max(0)),
        "budget_usd": rules.spec.budget().map(dollars),
        "spent_usd": dollars(spent),
        "left_usd": rest_of(rules.spec.budget()),
        "share_left_usd": rest_of(rules.spec.spending.share),
    })
}
