//! Connect RPC with the JSON codec. A stream is frames of a flag byte, a length and a message.

use std::{convert::Infallible, pin::pin, time::Duration};

use axum::{
    body::Body,
    extract::{FromRequest, Request},
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::{
    codec::{FramedRead, LengthDelimitedCodec},
    io::StreamReader,
};
use tracing::Instrument;

use super::status_of;
use crate::{
    entrances::http::{
        extract::{MAX_BODY_BYTES, streamed},
        in_session::InSession,
    },
    error::{Error, Result},
    platform::requester,
};

pub const STREAM: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
const HEADER_BYTES: usize = 5;
const KEEPALIVE: Duration = Duration::from_secs(20);

/// The one message with which a client asks for a stream.
pub struct Opening<T>(pub T);

pub struct Outlet(mpsc::Sender<Bytes>);

impl Outlet {
    pub async fn send(&self, message: Value) {
        let _ = self.0.send(frame(0, &message)).await;
    }
}

impl<T: DeserializeOwned + Send, S: Sync> FromRequest<S> for Opening<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let mut messages = pin!(messages(request)?);
        // A connection that is closed with any of its request unread is reset, and the answer cut.
        match (messages.try_next().await?, messages.try_next().await?) {
            (Some(only), None) => Ok(Self(only)),
            _ => Err(Error::invalid("the stream must have one message")),
        }
    }
}

pub fn messages<T: DeserializeOwned>(request: Request) -> Result<impl Stream<Item = Result<T>>> {
    let mut codec = LengthDelimitedCodec::builder();
    codec
        .length_field_offset(1)
        .length_adjustment(HEADER_BYTES as isize)
        .num_skip(0)
        .max_frame_length(MAX_BODY_BYTES);
    let body = StreamReader::new(streamed(request, u64::MAX)?.map_err(std::io::Error::other));
    Ok(FramedRead::new(body, codec.new_codec()).map(|frame| match frame {
        Ok(frame) if frame[0] == 0 => serde_json::from_slice(&frame[HEADER_BYTES..])
            .map_err(|error| Error::invalid(error.to_string())),
        Ok(_) => Err(Error::invalid("a frame is compressed, or has an unknown flag")),
        Err(error) => Err(Error::invalid(format!(
            "a frame is malformed, or longer than {MAX_BODY_BYTES} bytes: {error}"
        ))),
    }))
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags], &(json.len() as u32).to_be_bytes()[..], json.as_bytes()].concat().into()
}

pub fn error(error: &Error) -> Value {
    let code = match status_of(error).as_u16() {
        400 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        408 => "deadline_exceeded",
        409 => "already_exists",
        413 | 429 | 507 => "resource_exhausted",
        501 => "unimplemented",
        502 | 503 => "unavailable",
        _ => "internal",
    };
    json!({"code": code, "message": error.to_string()})
}

fn last_frame(outcome: &Result<()>) -> Bytes {
    frame(
        END_OF_STREAM,
        &outcome.as_ref().map_or_else(|failure| json!({"error": error(failure)}), |()| json!({})),
    )
}

pub fn failed_stream(error: &Error) -> Response {
    ([(header::CONTENT_TYPE, STREAM)], last_frame(&Err(error.clone()))).into_response()
}

/// The answer to a client's stream.
pub fn only(message: &Value) -> Response {
    ([(header::CONTENT_TYPE, STREAM)], [frame(0, message), last_frame(&Ok(()))].concat())
        .into_response()
}

/// Streams what `produce` sends, until `produce` ends, the client leaves, or the caller loses the sandbox.
pub fn stream<F: Future<Output = Result<()>> + Send + 'static>(
    in_session: InSession,
    keepalive: Value,
    produce: impl FnOnce(Outlet) -> F,
) -> Response {
    let (sender, receiver) = mpsc::channel(4);
    let work = produce(Outlet(sender.clone()));
    let task = async move {
        tokio::select! {
            outcome = in_session.while_allowed(work) => drop(sender.send(last_frame(&outcome)).await),
            () = sender.closed() => {}
        }
    };
    tokio::spawn(requester::inherit(task).in_current_span());
    let frames =
        stream::unfold((receiver, frame(0, &keepalive)), async |(mut receiver, keepalive)| {
            let next = timeout(KEEPALIVE, receiver.recv())
                .await
                .unwrap_or_else(|_| Some(keepalive.clone()))?;
            Some((Ok::<_, Infallible>(next), (receiver, keepalive)))
        });
    ([(header::CONTENT_TYPE, STREAM)], Body::from_stream(frames)).into_response()
}
