//! Files in a session. Each request runs one of the guest agent's tools, as the session's user.

use std::sync::Arc;

use axum::{extract::Request, http::StatusCode, response::Response};
use chrono::{DateTime, Utc};
use paddock_protocol::{
    api::{FileChange, FileInfo, MoveFile, Page},
    guest::Tool,
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use super::SessionPath;
use crate::{
    entrances::http::{
        endpoint::documented,
        extract::{Json, Query, streamed},
        files::{GuestPath, check_path},
        in_session::InSession,
        paging::page_size,
    },
    error::{Error, Result},
    platform::app::App,
};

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
struct Attributes {
    /// In octal. Defaults to what the file had, or to 644.
    mode: Option<String>,
    /// The file's time of last change. Defaults to now.
    modified_at: Option<DateTime<Utc>>,
}

/// List a folder, by name
#[utoipa::path(get, path = "/v1/sessions/{session}/files", tag = "files", params(SessionPath, GuestPath, Listing), responses((status = 200, body = Page<FileInfo>)))]
async fn list_files(
    in_session: InSession,
    Query(at): Query<GuestPath>,
    Query(listing): Query<Listing>,
) -> Result<Json<Page<FileInfo>>> {
    let after = listing.cursor;
    let limit = page_size(listing.limit)? as usize;
    at.answer(at.run(&in_session, None, |path| Tool::List { path, after, limit }).await?)
        .await
        .map(Json)
}

/// Remove a file or folder
#[utoipa::path(delete, path = "/v1/sessions/{session}/files", tag = "files", params(SessionPath, GuestPath, Depth), responses((status = 204, description = "Done.")))]
async fn remove_file(
    in_session: InSession,
    Query(at): Query<GuestPath>,
    Query(Depth { recursive }): Query<Depth>,
) -> Result<StatusCode> {
    at.done(
        at.run(&in_session, Some("file.remove"), |path| Tool::Remove { path, recursive }).await?,
    )
    .await
}

/// Describe a file or folder
#[utoipa::path(get, path = "/v1/sessions/{session}/files/info", tag = "files", params(SessionPath, GuestPath), responses((status = 200, body = FileInfo)))]
async fn get_file_info(
    in_session: InSession,
    Query(at): Query<GuestPath>,
) -> Result<Json<FileInfo>> {
    at.answer(at.run(&in_session, None, |path| Tool::Stat { path }).await?).await.map(Json)
}

/// Download a file
#[utoipa::path(
    get, path = "/v1/sessions/{session}/files/content", tag = "files", params(SessionPath, GuestPath),
    responses((status = 200, description = "Its bytes.", content_type = "application/octet-stream")),
)]
async fn download_file(in_session: InSession, Query(at): Query<GuestPath>) -> Result<Response> {
    let attachment = at.run(&in_session, Some("file.download"), |path| Tool::Read { path }).await?;
    at.download(in_session, attachment, "application/octet-stream").await
}

/// Upload a file
///
/// Missing folders are made. A file that exists is replaced only once the whole body has arrived.
#[utoipa::path(
    put, path = "/v1/sessions/{session}/files/content", tag = "files", params(SessionPath, GuestPath, Attributes),
    request_body(content_type = "application/octet-stream"), responses((status = 204, description = "Done.")),
)]
async fn upload_file(
    in_session: InSession,
    Query(at): Query<GuestPath>,
    Query(Attributes { mode, modified_at }): Query<Attributes>,
    request: Request,
) -> Result<StatusCode> {
    let parse = |text: String| u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
    let mode = mode
        .map(|text| parse(text).ok_or_else(|| Error::invalid("`mode` is octal, such as 644")))
        .transpose()?;
    let seal = rand::random();
    let attachment = at
        .run(&in_session, Some("file.upload"), |path| Tool::Write { path, mode, modified_at, seal })
        .await?;
    at.upload(&in_session, attachment, streamed(request, u64::MAX)?, &seal).await
}

/// Download what is in a folder, as a tar
///
/// The guest writes it, so unpack it with the care that a stranger's tar needs.
#[utoipa::path(
    get, path = "/v1/sessions/{session}/files/archive", tag = "files", params(SessionPath, GuestPath),
    responses((status = 200, description = "The tar.", content_type = "application/x-tar")),
)]
async fn download_folder(in_session: InSession, Query(at): Query<GuestPath>) -> Result<Response> {
    let attachment = at.run(&in_session, Some("file.download"), |path| Tool::Pack { path }).await?;
    at.download(in_session, attachment, "application/x-tar").await
}

/// Unpack a tar into a folder
///
/// Each file is replaced only once all of it has arrived. An error says which files were written.
#[utoipa::path(
    put, path = "/v1/sessions/{session}/files/archive", tag = "files", params(SessionPath, GuestPath),
    request_body(content_type = "application/x-tar"), responses((status = 204, description = "Done.")),
)]
async fn upload_folder(
    in_session: InSession,
    Query(at): Query<GuestPath>,
    request: Request,
) -> Result<StatusCode> {
    let attachment = at.run(&in_session, Some("file.upload"), |path| Tool::Unpack { path }).await?;
    at.upload(&in_session, attachment, streamed(request, u64::MAX)?, &[]).await
}

/// Make a folder, and any that are missing above it
#[utoipa::path(post, path = "/v1/sessions/{session}/files/folder", tag = "files", params(SessionPath, GuestPath), responses((status = 204, description = "Done.")))]
async fn create_folder(in_session: InSession, Query(at): Query<GuestPath>) -> Result<StatusCode> {
    at.done(at.run(&in_session, Some("file.create"), |path| Tool::MakeFolder { path }).await?).await
}

/// Move a file or folder, within one filesystem
#[utoipa::path(
    post, path = "/v1/sessions/{session}/files/move", tag = "files", request_body = MoveFile,
    params(SessionPath, GuestPath), responses((status = 204, description = "Done.")),
)]
async fn move_file(
    in_session: InSession,
    Query(at): Query<GuestPath>,
    Json(MoveFile { to }): Json<MoveFile>,
) -> Result<StatusCode> {
    let to = check_path(&to)?;
    at.done(at.run(&in_session, Some("file.move"), |from| Tool::Move { from, to }).await?).await
}

/// Watch a folder, as one JSON object a line
#[utoipa::path(
    get, path = "/v1/sessions/{session}/files/changes", tag = "files", params(SessionPath, GuestPath, Depth),
    responses((status = 200, body = FileChange, content_type = "application/x-ndjson")),
)]
async fn watch_folder(
    in_session: InSession,
    Query(at): Query<GuestPath>,
    Query(Depth { recursive }): Query<Depth>,
) -> Result<Response> {
    let attachment =
        at.run(&in_session, Some("file.watch"), |path| Tool::Watch { path, recursive }).await?;
    at.download(in_session, attachment, "application/x-ndjson").await
}
