//! Reading requests, within limits of size and time.

use std::time::Duration;

use axum::{
    body::{Body, to_bytes},
    extract::{FromRequest, FromRequestParts, Request},
    http::{HeaderMap, request::Parts},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    error::{Error, RequestError, Result},
    identity::streams::Authentication,
};

pub const MAX_BODY_BYTES: usize = 2 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Axum's `Json` extractor, with our errors.
pub struct Json<T>(pub T);

/// Axum's `Query` extractor, with our errors.
pub struct Query<T>(pub T);

/// Axum's `Path` extractor, with our errors.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request<Body>, _: &S) -> Result<Self> {
        Ok(Self(axum::Json::from_bytes(&whole_body(request).await?)?.0))
    }
}

/// Reads a request's whole body. This function is apart from [`Json`], so that it is compiled once and not
/// for each type of request.
async fn whole_body(mut request: Request) -> Result<Bytes> {
    let authentication = request.extensions_mut().remove::<Authentication>();
    let body = read_json(request.into_body()).await?;
    if let Some(authentication) = authentication {
        authentication.confirm_if_stale().await?;
    }
    Ok(body)
}

/// The text of a JSON body, not yet parsed. An empty body reads as `{}`.
pub async fn read_json(body: Body) -> Result<Bytes> {
    let body = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY_BYTES))
        .await
        .map_err(|_| RequestError::TooSlow)?
        .map_err(|_| RequestError::TooLarge {
            what: "a body".to_owned(),
            limit: MAX_BODY_BYTES.to_string(),
        })?;
    // Windows tools put a byte order mark before JSON.
    let json = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&body);
    Ok(if json.is_empty() { Bytes::from_static(b"{}") } else { body.slice_ref(json) })
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(axum::extract::Query::try_from_uri(&parts.uri)?.0))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Self(axum::extract::Path::from_request_parts(parts, state).await?.0))
    }
}

/// A body that is too large to hold, cut off if it stalls or passes `limit` bytes.
pub fn streamed(request: Request, limit: u64) -> Result<impl Stream<Item = Result<Bytes>>> {
    let too_large = move || {
        Error::from(RequestError::TooLarge {
            what: "this body".to_owned(),
            limit: limit.to_string(),
        })
    };
    if hyper::body::Body::size_hint(request.body()).lower() > limit {
        return Err(too_large());
    }
    Ok(stream::try_unfold(
        (request.into_body().into_data_stream(), 0),
        move |(mut body, length)| async move {
            match tokio::time::timeout(BODY_TIMEOUT, body.next()).await {
                Ok(None) => Ok(None),
                Ok(Some(Ok(bytes))) => {
                    let length = length + bytes.len() as u64;
                    if length > limit {
                        Err(too_large())
                    } else {
                        Ok(Some((bytes, (body, length))))
                    }
                }
                _ => Err(Error::invalid("the body broke off, or came too slowly")),
            }
        },
    ))
}

pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<&str>> {
    let key = headers.get("idempotency-key").map(|value| {
        let key = value.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
        key.ok_or_else(|| Error::invalid("an Idempotency-Key is 1 to 255 ASCII characters"))
    });
    key.transpose()
}
