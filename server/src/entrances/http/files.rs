//! Running the guest agent's file tools for a request.

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use paddock_protocol::{
    guest::{Command, Process, Target, Tool},
    text::quoted,
};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::IntoParams;

use super::in_session::InSession;
use crate::{
    error::{Error, Result},
    sessions::guest::Attachment,
};

const MAX_PATH_BYTES: usize = 4096;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct GuestPath {
    /// Absolute, or relative to `/workspace`.
    pub path: String,
    /// Who to act as. Defaults to the session's user.
    pub user: Option<String>,
}

pub fn check_path(path: &str) -> Result<String> {
    if path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(Error::invalid(format!("a path is 1 to {MAX_PATH_BYTES} bytes, with no NUL")));
    }
    Ok(path.to_owned())
}

impl GuestPath {
    /// Starts a file tool on this path. Without an `action`, nothing is recorded.
    pub async fn run(
        &self,
        in_session: &InSession,
        action: Option<&str>,
        tool: impl FnOnce(String) -> Tool,
    ) -> Result<Attachment> {
        let command = Command::Tool(tool(check_path(&self.path)?));
        let target =
            Target::Process(Process { command, user: self.user.clone(), ..Process::default() });
        match action {
            Some(action) => in_session.open(action, &self.path, target).await?,
            None => in_session.open_unrecorded(target),
        }
        .opened()
        .await
    }

    pub async fn answer<T: DeserializeOwned>(&self, attachment: Attachment) -> Result<T> {
        attachment.answer().await.map_err(|error| error.about(&quoted(&self.path)))
    }

    pub async fn done(&self, attachment: Attachment) -> Result<StatusCode> {
        self.answer(attachment).await.map(|()| StatusCode::NO_CONTENT)
    }

    /// Answers with a tool's output. A failure after the first byte can only cut the body short, which a
    /// client sees as an error.
    pub async fn download(
        &self,
        in_session: InSession,
        attachment: Attachment,
        content_type: &'static str,
    ) -> Result<Response> {
        let first = in_session
            .while_allowed(attachment.result())
            .await
            .map_err(|error| error.about(&quoted(&self.path)))?;
        let Some(first) = first else {
            return Ok([(header::CONTENT_TYPE, content_type)].into_response());
        };
        let until_revoked =
            async move { in_session.while_allowed(std::future::pending()).await }.boxed();
        let rest = stream::try_unfold(
            (attachment, until_revoked),
            async |(attachment, mut until_revoked)| {
                let next: Result<Option<Bytes>> = tokio::select! {
                    next = attachment.result() => next,
                    refusal = &mut until_revoked => refusal,
                };
                next.map(|next| next.map(|bytes| (bytes, (attachment, until_revoked))))
            },
        );
        let headers =
            [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        Ok((headers, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
    }

    /// Sends a body to a tool. The guest's disk is the only limit on size. `last` is sent after a body that
    /// has arrived whole.
    pub async fn upload(
        &self,
        in_session: &InSession,
        attachment: Attachment,
        body: impl Stream<Item = Result<Bytes>>,
        last: &[u8],
    ) -> Result<StatusCode> {
        let send = attachment.feed(body.chain(stream::iter([Ok(Bytes::copy_from_slice(last))])));
        // The body is read to its end even after a failure, or the client would see a reset for an answer.
        let outcome = async {
            let outcome = attachment.result().await;
            attachment.channel.close();
            Ok(outcome)
        };
        let ((), outcome) =
            in_session.while_allowed(async { tokio::try_join!(send, outcome) }).await?;
        outcome.map(|_| StatusCode::NO_CONTENT).map_err(|error| error.about(&quoted(&self.path)))
    }
}
