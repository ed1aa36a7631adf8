//! E2B's file routes, served through the same tools as our own file API.

use std::{
    collections::VecDeque,
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use async_compression::tokio::bufread::GzipDecoder;
use axum::{extract::Request, response::Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use paddock_protocol::{
    api::{FileInfo, FileKind, Page},
    copied::Copied,
    guest::{MAX_CHUNK, Tool},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Envd, Routes, already, header_text, own_path, own_user, unsupported};
use crate::{
    entrances::http::{
        endpoint::endpoint,
        extract::{Json, Query, streamed},
        files::{GuestPath, check_path},
        in_session::InSession,
    },
    error::{Error, RequestError, Result, unless_missing},
    sessions::guest::{ANSWER_LIMIT, MAX_ANSWER_BYTES},
};

const MAX_LISTED: usize = 20_000;
const MAX_FILES_AT_ONCE: usize = 1000;
/// The parser of forms holds all that comes before the first boundary, and each part's headers.
const MAX_UNPARSED_BYTES: u64 = 16 << 20;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add("GET /files", endpoint!(download))
        .add("POST /files", endpoint!(upload))
        .add("POST /filesystem.Filesystem/Stat", endpoint!(stat))
        .add("POST /filesystem.Filesystem/MakeDir", endpoint!(make_folder))
        .add("POST /filesystem.Filesystem/Move", endpoint!(rename))
        .add("POST /filesystem.Filesystem/ListDir", endpoint!(list))
        .add("POST /filesystem.Filesystem/Remove", endpoint!(remove))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Place {
    #[serde(alias = "source")]
    path: String,
    username: String,
    destination: String,
    depth: u32,
    pub recursive: bool,
}

impl Place {
    pub fn at(&self, envd: &Envd) -> GuestPath {
        GuestPath {
            path: own_path(&self.path),
            user: own_user(&self.username).or(envd.user.clone()),
        }
    }
}

async fn look_up(in_session: &InSession, at: &GuestPath) -> Result<FileInfo> {
    at.answer(at.run(in_session, None, |path| Tool::Stat { path }).await?).await
}

fn entry(info: &FileInfo) -> Value {
    let (kind, letter) = if info.kind == FileKind::Folder {
        ("FILE_TYPE_DIRECTORY", 'd')
    } else {
        ("FILE_TYPE_FILE", '-')
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if info.mode >> bit & 1 == 1 { letter } else { '-' });
    json!({
        "name": info.path.rsplit('/').next(), "type": kind, "path": info.path, "size": info.size.to_string(), "mode": info.mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(), "owner": info.owner, "group": info.group,
        "modifiedTime": info.modified_at, "symlinkTarget": info.target, "isSymlink": info.target.is_some(),
    })
}

async fn described(in_session: &InSession, at: &GuestPath) -> Result<Json<Value>> {
    Ok(Json(json!({"entry": entry(&look_up(in_session, at).await?)})))
}

async fn stat(envd: Envd, Json(place): Json<Place>) -> Result<Json<Value>> {
    described(&envd.in_session, &place.at(&envd)).await
}

async fn make_folder(envd: Envd, Json(place): Json<Place>) -> Result<Json<Value>> {
    let at = place.at(&envd);
    let in_session = &envd.in_session;
    if unless_missing(look_up(in_session, &at).await)?
        .is_some_and(|found| found.kind == FileKind::Folder)
    {
        return Err(already("the folder exists already"));
    }
    at.done(at.run(in_session, Some("file.create"), |path| Tool::MakeFolder { path }).await?)
        .await?;
    described(in_session, &at).await
}

async fn rename(envd: Envd, Json(place): Json<Place>) -> Result<Json<Value>> {
    let at = place.at(&envd);
    let in_session = &envd.in_session;
    let to = check_path(&own_path(&place.destination))?;
    if let Some((parent, _)) = to.rsplit_once('/').filter(|(parent, _)| !parent.is_empty()) {
        at.done(at.run(in_session, None, |_| Tool::MakeFolder { path: parent.to_owned() }).await?)
            .await?;
    }
    at.done(
        at.run(in_session, Some("file.move"), |from| Tool::Move { from, to: to.clone() }).await?,
    )
    .await?;
    described(in_session, &GuestPath { path: to, ..at }).await
}

async fn remove(envd: Envd, Json(place): Json<Place>) -> Result<Json<Value>> {
    let at = place.at(&envd);
    check_path(&place.path)?;
    let removal = at
        .run(&envd.in_session, Some("file.remove"), |path| Tool::Remove { path, recursive: true })
        .await?;
    unless_missing(at.done(removal).await).map(|_| Json(json!({})))
}

async fn list(envd: Envd, Json(place): Json<Place>) -> Result<Json<Value>> {
    let at = place.at(&envd);
    let mut found = Vec::new();
    let mut folders = VecDeque::from([(at.path.clone(), 1)]);
    let started = Instant::now();
    let mut bytes = 0;
    while let Some((path, depth)) = folders.pop_front() {
        let listing = Tool::List { path, after: None, limit: MAX_LISTED };
        let page: Page<FileInfo> =
            at.answer(at.run(&envd.in_session, None, |_| listing).await?).await?;
        let is_deeper = |info: &&FileInfo| {
            depth < place.depth && info.kind == FileKind::Folder && info.target.is_none()
        };
        folders
            .extend(page.items.iter().filter(is_deeper).map(|info| (info.path.clone(), depth + 1)));
        bytes += serde_json::to_vec(&page.items)?.len();
        found.extend(page.items);
        if page.next_cursor.is_some()
            || found.len() > MAX_LISTED
            || bytes > MAX_ANSWER_BYTES
            || started.elapsed() > ANSWER_LIMIT
        {
            return Err(Error::invalid(format!(
                "there are more than {MAX_LISTED} entries, or they take too long. List less at once"
            )));
        }
    }
    found.sort_by(|first, second| first.path.cmp(&second.path));
    Ok(Json(json!({"entries": found.iter().map(entry).collect::<Vec<_>>()})))
}

async fn download(envd: Envd, Query(place): Query<Place>) -> Result<Response> {
    let at = place.at(&envd);
    let attachment =
        at.run(&envd.in_session, Some("file.download"), |path| Tool::Read { path }).await?;
    at.download(envd.in_session, attachment, "application/octet-stream").await
}

fn too_large(what: &str, limit: u64) -> Error {
    RequestError::TooLarge { what: what.to_string(), limit: limit.to_string() }.into()
}

async fn write(
    in_session: &InSession,
    at: GuestPath,
    content: impl Stream<Item = Result<Bytes>>,
) -> Result<Value> {
    let seal = rand::random();
    let limit = in_session.stored.session.size.disk.bytes();
    let mut length = 0;
    let content = content.map(|bytes| {
        length += bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
        if length > limit { Err(too_large("the sandbox's disk", limit)) } else { bytes }
    });
    let attachment = at
        .run(in_session, Some("file.upload"), |path| Tool::Write {
            path,
            mode: None,
            modified_at: None,
            seal,
        })
        .await?;
    at.upload(in_session, attachment, content, &seal).await?;
    let path = std::path::Path::new("/workspace").join(&at.path);
    Ok(
        json!({"name": at.path.rsplit('/').next(), "type": "file", "path": path.components().collect::<std::path::PathBuf>()}),
    )
}

async fn upload(
    envd: Envd,
    Query(place): Query<Place>,
    request: Request,
) -> Result<Json<Vec<Value>>> {
    let in_session = &envd.in_session;
    let headers = request.headers().clone();
    let body = streamed(request, in_session.stored.session.size.disk.bytes())?;
    let malformed =
        |error: &dyn std::fmt::Display| Error::invalid(format!("the upload is malformed: {error}"));
    let Ok(boundary) = multer::parse_boundary(header_text(&headers, "content-type")) else {
        let content = match header_text(&headers, "content-encoding") {
            "" | "identity" => body.boxed(),
            "gzip" => {
                let plain = GzipDecoder::new(StreamReader::new(body.map_err(io::Error::other)));
                ReaderStream::with_capacity(plain, MAX_CHUNK)
                    .map_err(|error| malformed(&error))
                    .boxed()
            }
            _ => return Err(unsupported("that encoding")),
        };
        return Ok(Json(vec![write(in_session, place.at(&envd), content).await?]));
    };
    let unparsed = &AtomicU64::new(0);
    let body = body.and_then(move |bytes| async move {
        // The parser takes all that is ready, so it gets one piece at a time.
        tokio::task::yield_now().await;
        match unparsed.fetch_add(bytes.len() as u64, Relaxed) {
            ..MAX_UNPARSED_BYTES => Ok(bytes),
            _ => Err(too_large("what comes between files", MAX_UNPARSED_BYTES)),
        }
    });
    // The parser takes a body for incomplete if the first boundary and the end come in one poll.
    let pause = futures_util::stream::once(tokio::task::yield_now()).filter_map(async |()| None);
    let mut form = multer::Multipart::new(body.chain(pause), boundary);
    let mut written = Vec::new();
    let mut copied = Copied::default();
    while let Some(part) =
        form.next_field().await.map_err(|error| malformed(&error).about(&copied.to_string()))?
    {
        if written.len() == MAX_FILES_AT_ONCE {
            return Err(Error::invalid(format!(
                "the first {MAX_FILES_AT_ONCE} files were written, which is the most for one call"
            )));
        }
        let path = Some(place.path.as_str())
            .filter(|path| !path.is_empty())
            .or(part.file_name())
            .unwrap_or_default();
        let at = GuestPath { path: own_path(path), ..place.at(&envd) };
        let content = part
            .map_err(|error| malformed(&error))
            .inspect_ok(|bytes| _ = unparsed.fetch_sub(bytes.len() as u64, Relaxed));
        let name = at.path.clone();
        let file = write(in_session, at, content).await;
        written.push(file.map_err(|error| error.about(&copied.to_string()))?);
        copied.add(name.as_ref());
    }
    Ok(Json(written))
}
