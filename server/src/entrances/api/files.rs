//! Files in a session. Each request runs one of the agent's tools, as the session's user.

use std::{pin::pin, sync::Arc};

use axum::{
    body::Body,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use paddock_protocol::{
    api::{FileChange, FileInfo, MoveFile, Page},
    guest::{Command, Pipe, Process, Target, Tool},
    text::quoted,
};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::SessionPath;
use crate::{
    entrances::http::{
        endpoint::documented,
        extract::{Json, Query, streamed},
        inside::Inside,
        paging::page_size,
    },
    error::{Error, Result},
    platform::app::App,
    sessions::guest::Attachment,
};

const MAX_PATH_BYTES: usize = 4096;

pub fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(documented!(list_files, remove_file))
        .routes(documented!(get_file_info))
        .routes(documented!(download_file, upload_file))
        .routes(documented!(download_folder, upload_folder))
        .routes(documented!(create_folder))
        .routes(documented!(move_file))
        .routes(documented!(watch_folder))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct At {
    /// Absolute, or relative to `/workspace`.
    pub path: String,
    /// Who to act as. Defaults to the session's user.
    pub user: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Depth {
    /// Take in all that is below it.
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// From the last page's `next_cursor`.
    cursor: Option<String>,
    /// From 1 to 1000. Defaults to 100.
    limit: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Mode {
    /// In octal. Defaults to what the file had, or to 644.
    mode: Option<String>,
}

pub fn check_path(path: &str) -> Result<String> {
    if path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(Error::invalid(format!("a path is 1 to {MAX_PATH_BYTES} bytes, with no NUL")));
    }
    Ok(path.to_owned())
}

impl At {
    /// Without an `action`, nothing is recorded.
    pub async fn run(
        &self,
        inside: &Inside,
        action: Option<&str>,
        tool: impl FnOnce(String) -> Tool,
    ) -> Result<Attachment> {
        let command = Command::Tool(tool(check_path(&self.path)?));
        let target =
            Target::Process(Process { command, user: self.user.clone(), ..Process::default() });
        match action {
            Some(action) => inside.open(action, &self.path, target).await?,
            None => inside.look(target),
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

    /// A failure after the first byte can only cut the body short, which a client sees as an error.
    pub async fn download(
        &self,
        inside: Inside,
        attachment: Attachment,
        content_type: &'static str,
    ) -> Result<Response> {
        let first = inside
            .while_allowed(attachment.result())
            .await
            .map_err(|error| error.about(&quoted(&self.path)))?;
        let Some(first) = first else {
            return Ok([(header::CONTENT_TYPE, content_type)].into_response());
        };
        let shut_out = async move { inside.while_allowed(std::future::pending()).await }.boxed();
        let rest =
            stream::try_unfold((attachment, shut_out), async |(attachment, mut shut_out)| {
                let next: Result<Option<Bytes>> = tokio::select! {
                    next = attachment.result() => next,
                    refusal = &mut shut_out => refusal,
                };
                next.map(|next| next.map(|bytes| (bytes, (attachment, shut_out))))
            });
        let headers =
            [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        Ok((headers, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
    }

    /// The guest's disk is the limit. `last` follows a body that has arrived whole.
    pub async fn upload(
        &self,
        inside: &Inside,
        attachment: Attachment,
        body: impl Stream<Item = Result<Bytes>>,
        last: &[u8],
    ) -> Result<StatusCode> {
        let channel = attachment.channel.clone();
        let send = async {
            let mut body = pin!(body);
            while let Some(bytes) = body.next().await.transpose()? {
                let _ = channel.write(Pipe::Stdin, bytes).await;
            }
            let _ = (
                channel.write(Pipe::Stdin, Bytes::copy_from_slice(last)).await,
                channel.end(None).await,
            );
            Ok(())
        };
        // It is read to its end even after a failure, or the client would see a reset for an answer.
        let outcome = async {
            let outcome = attachment.result().await;
            channel.close();
            Ok(outcome)
        };
        let ((), outcome) = inside.while_allowed(async { tokio::try_join!(send, outcome) }).await?;
        outcome.map(|_| StatusCode::NO_CONTENT).map_err(|error| error.about(&quoted(&self.path)))
    }
}

/// List a folder, by name
#[utoipa::path(get, path = "/v1/sessions/{session}/files", tag = "files", params(SessionPath, At, Listing), responses((status = 200, body = Page<FileInfo>)))]
async fn list_files(
    inside: Inside,
    Query(at): Query<At>,
    Query(listing): Query<Listing>,
) -> Result<Json<Page<FileInfo>>> {
    let (after, limit) = (listing.cursor, page_size(listing.limit)? as usize);
    at.answer(at.run(&inside, None, |path| Tool::List { path, after, limit }).await?)
        .await
        .map(Json)
}

/// Remove a file or folder
#[utoipa::path(delete, path = "/v1/sessions/{session}/files", tag = "files", params(SessionPath, At, Depth), responses((status = 204, description = "Done.")))]
async fn remove_file(
    inside: Inside,
    Query(at): Query<At>,
    Query(Depth { recursive }): Query<Depth>,
) -> Result<StatusCode> {
    at.done(at.run(&inside, Some("file.remove"), |path| Tool::Remove { path, recursive }).await?)
        .await
}

/// Describe a file or folder
#[utoipa::path(get, path = "/v1/sessions/{session}/files/info", tag = "files", params(SessionPath, At), responses((status = 200, body = FileInfo)))]
async fn get_file_info(inside: Inside, Query(at): Query<At>) -> Result<Json<FileInfo>> {
    at.answer(at.run(&inside, None, |path| Tool::Stat { path }).await?).await.map(Json)
}

/// Download a file
#[utoipa::path(
    get, path = "/v1/sessions/{session}/files/content", tag = "files", params(SessionPath, At),
    responses((status = 200, description = "Its bytes.", content_type = "application/octet-stream")),
)]
async fn download_file(inside: Inside, Query(at): Query<At>) -> Result<Response> {
    let attachment = at.run(&inside, Some("file.download"), |path| Tool::Read { path }).await?;
    at.download(inside, attachment, "application/octet-stream").await
}

/// Upload a file
///
/// Missing folders are made. A file that exists is replaced only once the whole body has arrived.
#[utoipa::path(
    put, path = "/v1/sessions/{session}/files/content", tag = "files", params(SessionPath, At, Mode),
    request_body(content_type = "application/octet-stream"), responses((status = 204, description = "Done.")),
)]
async fn upload_file(
    inside: Inside,
    Query(at): Query<At>,
    Query(Mode { mode }): Query<Mode>,
    request: Request,
) -> Result<StatusCode> {
    let parse = |text: String| u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
    let mode = mode
        .map(|text| parse(text).ok_or_else(|| Error::invalid("`mode` is octal, such as 644")))
        .transpose()?;
    let seal = rand::random();
    let attachment =
        at.run(&inside, Some("file.upload"), |path| Tool::Write { path, mode, seal }).await?;
    at.upload(&inside, attachment, streamed(request, u64::MAX)?, &seal).await
}

/// Download what is in a folder, as a tar
///
/// The guest writes it, so unpack it with the care that a stranger's tar needs.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/files/archive", tag = "files", params(SessionPath, At),
    responses((status = 200, description = "The tar.", content_type = "application/x-tar")),
)]
async fn download_folder(inside: Inside, Query(at): Query<At>) -> Result<Response> {
    let attachment = at.run(&inside, Some("file.download"), |path| Tool::Pack { path }).await?;
    at.download(inside, attachment, "application/x-tar").await
}

/// Unpack a tar into a folder
///
/// Each file is replaced only once all of it has arrived. An error says which files were written.
#[utoipa::path(
    put, path = "/v1/sessions/{session}/files/archive", tag = "files", params(SessionPath, At),
    request_body(content_type = "application/x-tar"), responses((status = 204, description = "Done.")),
)]
async fn upload_folder(
    inside: Inside,
    Query(at): Query<At>,
    request: Request,
) -> Result<StatusCode> {
    let attachment = at.run(&inside, Some("file.upload"), |path| Tool::Unpack { path }).await?;
    at.upload(&inside, attachment, streamed(request, u64::MAX)?, &[]).await
}

/// Make a folder, and any that are missing above it
#[utoipa::path(post, path = "/v1/sessions/{session}/files/folder", tag = "files", params(SessionPath, At), responses((status = 204, description = "Done.")))]
async fn create_folder(inside: Inside, Query(at): Query<At>) -> Result<StatusCode> {
    at.done(at.run(&inside, Some("file.create"), |path| Tool::MakeFolder { path }).await?).await
}

/// Move a file or folder, within one filesystem
#[utoipa::path(
    post, path = "/v1/sessions/{session}/files/move", tag = "files", request_body = MoveFile,
    params(SessionPath, At), responses((status = 204, description = "Done.")),
)]
async fn move_file(
    inside: Inside,
    Query(at): Query<At>,
    Json(MoveFile { to }): Json<MoveFile>,
) -> Result<StatusCode> {
    let to = check_path(&to)?;
    at.done(at.run(&inside, Some("file.move"), |from| Tool::Move { from, to }).await?).await
}

/// Watch a folder, as one JSON object a line
#[utoipa::path(
    get, path = "/v1/sessions/{session}/files/changes", tag = "files", params(SessionPath, At, Depth),
    responses((status = 200, body = FileChange, content_type = "application/x-ndjson")),
)]
async fn watch_folder(
    inside: Inside,
    Query(at): Query<At>,
    Query(Depth { recursive }): Query<Depth>,
) -> Result<Response> {
    let attachment =
        at.run(&inside, Some("file.watch"), |path| Tool::Watch { path, recursive }).await?;
    at.download(inside, attachment, "application/x-ndjson").await
}
