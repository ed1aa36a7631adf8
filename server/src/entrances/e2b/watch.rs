//! Watching a folder: as a stream, or as a job in the guest that keeps the changes until they are asked for.

use axum::response::Response;
use futures_util::TryStreamExt;
use paddock_protocol::{
    Name,
    api::{Change, FileChange},
    guest::{Command, JobRequest, Process, Target, Tool},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::{
    Envd, Routes,
    connect::{self, Opening, Outlet},
    files::Place,
};
use crate::{
    entrances::http::{endpoint::endpoint, extract::Json, files::check_path},
    error::{Error, Result, SandboxError},
    sessions::{
        guest::{ANSWER_LIMIT, Attachment, MAX_ANSWER_BYTES},
        names::generate_name,
    },
};

const PREFIX: &str = "watch";
const MAX_LINE_BYTES: usize = 64 * 1024;

pub fn routes(routes: Routes) -> Routes {
    routes
        .add("POST /filesystem.Filesystem/WatchDir", endpoint!(watch))
        .add("POST /filesystem.Filesystem/CreateWatcher", endpoint!(create))
        .add("POST /filesystem.Filesystem/GetWatcherEvents", endpoint!(poll))
        .add("POST /filesystem.Filesystem/RemoveWatcher", endpoint!(remove))
}

/// The changes that a watcher reports. `None` stands for the line which says that watching has begun.
fn events(
    attachment: Attachment,
) -> impl futures_util::Stream<Item = Result<Option<Value>>> + Unpin {
    let output = futures_util::stream::try_unfold(attachment, async |attachment| {
        Ok::<_, std::io::Error>(
            attachment
                .result()
                .await
                .map_err(std::io::Error::other)?
                .map(|bytes| (bytes, attachment)),
        )
    });
    let lines = FramedRead::new(
        StreamReader::new(Box::pin(output)),
        LinesCodec::new_with_max_length(MAX_LINE_BYTES),
    );
    let cause = |error| match error {
        tokio_util::codec::LinesCodecError::Io(error) => {
            error.downcast().unwrap_or_else(|_| garbled())
        }
        _ => garbled(),
    };
    lines.map_err(cause).and_then(|line| std::future::ready(event(&line)))
}

fn garbled() -> Error {
    SandboxError::BadAnswer.into()
}

fn event(line: &str) -> Result<Option<Value>> {
    let FileChange { change, path } = serde_json::from_str(line).map_err(|_| garbled())?;
    let kind = match change {
        Change::Watching => return Ok(None),
        Change::Created => "EVENT_TYPE_CREATE",
        Change::Modified => "EVENT_TYPE_WRITE",
        Change::Removed => "EVENT_TYPE_REMOVE",
        Change::Overflow => {
            return Err(SandboxError::ChangesLost.into());
        }
    };
    Ok(Some(json!({"name": path, "type": kind})))
}

async fn watch(envd: Envd, Opening(place): Opening<Place>) -> Result<Response> {
    let at = place.at(&envd);
    let mut events = events(
        at.run(&envd.in_session, Some("file.watch"), |path| Tool::Watch {
            path,
            recursive: place.recursive,
        })
        .await?,
    );
    Ok(connect::stream(envd.in_session, json!({"keepalive": {}}), async move |outlet: Outlet| {
        while let Some(event) = events.try_next().await? {
            outlet
                .send(event.map_or(json!({"start": {}}), |event| json!({"filesystem": event})))
                .await;
        }
        Ok(())
    }))
}

async fn create(envd: Envd, Json(place): Json<Place>) -> Result<Json<Value>> {
    let at = place.at(&envd);
    let name: Name = generate_name(PREFIX).parse().map_err(Error::internal)?;
    let command =
        Command::Tool(Tool::Watch { path: check_path(&at.path)?, recursive: place.recursive });
    let process = Process { command, user: at.user, ..Process::default() };
    let owner = envd.in_session.caller.user.name.clone();
    let target = Target::NewJob { name: name.clone(), owner, process, has_input: true };
    let mut events = events(envd.in_session.open("file.watch", &at.path, target).await?);
    envd.in_session.while_allowed(events.try_next()).await?;
    Ok(Json(json!({"watcherId": name})))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Watcher {
    watcher_id: Name,
}

impl Watcher {
    fn job(self) -> Result<Name> {
        Some(self.watcher_id)
            .filter(|name| name.as_str().starts_with(PREFIX))
            .ok_or_else(|| Error::from(SandboxError::WatcherNotFound))
    }
}

async fn poll(Envd { in_session, .. }: Envd, Json(watcher): Json<Watcher>) -> Result<Json<Value>> {
    let mut unread = events(in_session.open_unrecorded(Target::Unread(watcher.job()?)));
    let mut found = Vec::new();
    let mut bytes = 0;
    let collect = async {
        while let Some(event) = unread.try_next().await? {
            bytes += event.as_ref().map_or(1, |event| event.to_string().len());
            if bytes > MAX_ANSWER_BYTES {
                return Err(garbled());
            }
            found.extend(event);
        }
        Ok(Json(json!({"events": found})))
    };
    timeout(ANSWER_LIMIT, collect).await.map_err(|_| garbled())?
}

async fn remove(
    Envd { in_session, .. }: Envd,
    Json(watcher): Json<Watcher>,
) -> Result<Json<Value>> {
    in_session
        .open_unrecorded(Target::Jobs(JobRequest::Remove(watcher.job()?)))
        .answer::<Value>()
        .await
        .map(|_| Json(json!({})))
}
