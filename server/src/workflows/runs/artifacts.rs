//! A run's artifacts, as people get them. Where the check's session and the agent's both have a path, the check's
//! file counts, since it was made in a fresh session.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use futures_util::stream;
use paddock_protocol::api::Artifact;
use tempfile::TempPath;

use super::{progress::Progress, run::StoredRun};
use crate::{
    error::{Error, Result, RunError},
    platform::{app::App, objects},
};

/// Each artifact, with its offset in its session's object.
fn locate(progress: &Progress) -> Vec<(Artifact, u64)> {
    let mut located = BTreeMap::new();
    for (kept, is_from_check) in
        [(&progress.agents_artifacts, false), (&progress.checks_artifacts, true)]
    {
        let mut offset = 0;
        for (path, bytes) in &kept.files {
            located.insert(
                path,
                (Artifact { path: path.clone(), bytes: *bytes, is_from_check }, offset),
            );
            offset += bytes;
        }
    }
    located.into_values().collect()
}

pub(super) fn list(progress: &Progress) -> Vec<Artifact> {
    locate(progress).into_iter().map(|(artifact, _)| artifact).collect()
}

/// A tar of plain files, none of them executable, and their folders.
pub async fn archive(app: &App, run: &StoredRun) -> Result<TempPath> {
    let located = locate(&run.progress);
    if located.is_empty() {
        return Err(RunError::NoWork(match run.plan.request.artifacts.is_empty() {
            true => format!("{} was started without `--artifact`", run.name),
            false => format!("{} has kept no artifacts", run.name),
        })
        .into());
    }
    let mut contents = Vec::new();
    for kept in [&run.progress.agents_artifacts, &run.progress.checks_artifacts] {
        contents.push(match &kept.object {
            Some(object) => app.objects.get(&objects::of_run(run.id, object)).await?,
            None => app.objects.draft(stream::empty()).await?,
        });
    }
    let archive = app.objects.draft(stream::empty()).await?;
    let saved_at = run.progress.save.as_ref().map_or(0, |save| save.saved_at.timestamp());
    let write = move || -> io::Result<TempPath> {
        let mut builder = tar::Builder::new(File::create(&archive)?);
        let header = |kind, mode, size| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(size);
            header.set_mtime(saved_at.unsigned_abs());
            header
        };
        let mut folders = HashSet::new();
        for (artifact, offset) in &located {
            let path = &artifact.path;
            for folder in path
                .match_indices('/')
                .map(|(end, _)| &path[..end])
                .filter(|it| folders.insert(*it))
            {
                builder.append_data(
                    &mut header(tar::EntryType::Directory, 0o755, 0),
                    folder,
                    io::empty(),
                )?;
            }
            let mut source = File::open(&contents[usize::from(artifact.is_from_check)])?;
            source.seek(SeekFrom::Start(*offset))?;
            let mut header = header(tar::EntryType::Regular, 0o644, artifact.bytes);
            builder.append_data(&mut header, path, source.take(artifact.bytes))?;
        }
        builder.finish().map(|()| archive)
    };
    Ok(tokio::task::spawn_blocking(write).await.map_err(Error::internal)??)
}
