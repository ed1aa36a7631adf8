//! `cp`.

mod atomic_file;
mod repositories;
pub mod unpack;

use std::{
    fs::{self, File},
    io::{self, BufWriter},
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use chrono::{DateTime, Utc};
use clap::Args;
use futures_util::TryStreamExt;
use paddock_archive::{Skipped, SparseWriter};
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Meter, Progress},
};
use paddock_protocol::{
    api::{FileInfo, FileKind, ProblemCode},
    copied::Copied,
    guest::HomePath,
    text::{printable, quoted},
};
use reqwest::{Body, Method, RequestBuilder, Response};
use tokio::{
    io::AsyncWriteExt,
    signal::unix::{SignalKind, signal},
    task::spawn_blocking,
};
use tokio_util::{io::ReaderStream, sync::CancellationToken};

use self::atomic_file::{AtomicFile, folder_of};

const TRANSFER_LIMIT: Duration = Duration::from_secs(24 * 3600);

#[derive(Args)]
#[command(
    after_help = "One side is NAME:PATH, where a relative path starts at /workspace, and ~ is the home folder. \
    If DST is a folder, SRC is copied into it. For only a folder's content, end SRC with /."
)]
pub struct Copy {
    /// What to copy: a path on this machine, or NAME:PATH in a session
    #[arg(value_name = "SRC")]
    source: String,
    /// Where the copy goes: a path on this machine, or NAME:PATH in a session
    #[arg(value_name = "DST")]
    target: String,
    /// Who to act as in the session
    #[arg(long)]
    user: Option<String>,
    /// Changes nothing, as folders are always copied
    #[arg(short, hide = true)]
    recursive: bool,
}

struct Remote<'a> {
    client: Client,
    session: &'a str,
    user: Option<&'a str>,
}

/// As for scp, a colon after a slash is part of a local name.
fn parse_remote(argument: &str) -> Option<(&str, &str)> {
    let (session, path) =
        argument.split_once(':').filter(|(name, _)| !name.is_empty() && !name.contains('/'))?;
    Some((session, if path.is_empty() { "." } else { path }))
}

/// The name that a copy gets inside a folder. The name comes from the user's own words, never the
/// guest's.
fn base_name(source: &str) -> &str {
    match source.trim_end_matches('/').rsplit('/').next() {
        None | Some("." | "..") => "",
        Some(name) => name,
    }
}

/// Like [`base_name`], for a path in a session. A folder named `~` would be a trap in any shell.
fn remote_base_name(source: &str) -> &str {
    match HomePath::parse(source.trim_end_matches('/')) {
        Some(HomePath { user, rest: "" }) => user.unwrap_or("home"),
        _ => base_name(source),
    }
}

impl Copy {
    pub async fn run(self) -> Result<()> {
        let client = Client::logged_in()?;
        let user = self.user.as_deref();
        let (progress, meter) = Progress::transfer(format!("Copying {}", self.source));
        match (parse_remote(&self.source), parse_remote(&self.target)) {
            (None, Some((session, path))) => {
                Remote { client, session, user }.upload(&self.source, path, meter).await?
            }
            (Some((session, path)), None) => {
                Remote { client, session, user }.download(path, &self.target, meter).await?
            }
            _ => bail!("exactly one side must be in a session, written as NAME:PATH"),
        }
        progress.done();
        if let Some((name, _)) = parse_remote(&self.source).or(parse_remote(&self.target))
            && let Ok(session) = interruptible(Client::logged_in()?.get(&["sessions", name])).await
        {
            super::note_state(&session);
        }
        Ok(())
    }
}

impl Remote<'_> {
    fn request(&self, method: Method, route: &str, path: &str) -> RequestBuilder {
        let request = self.client.request(method, &["sessions", self.session, "files", route]);
        request.query(&[("path", Some(path)), ("user", self.user)]).timeout(TRANSFER_LIMIT)
    }

    async fn describe(&self, path: &str) -> Result<FileInfo> {
        self.client.fetch(self.request(Method::GET, "info", path)).await
    }

    async fn upload(&self, source: &str, target: &str, meter: Meter) -> Result<()> {
        let found = fs::metadata(source).with_context(|| format!("cannot read {source}"))?;
        let is_into = match self.describe(target).await {
            Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => {
                target.ends_with('/')
            }
            described => described?.kind == FileKind::Folder,
        };
        let target =
            if is_into { Path::new(target).join(base_name(source)) } else { target.into() };
        let target = target.to_string_lossy();
        let body = |file: File| {
            let meter = meter.clone();
            let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 1 << 18);
            Body::wrap_stream(chunks.inspect_ok(move |chunk| meter.add(chunk.len())))
        };
        if !found.is_dir() {
            meter.set_total(found.len());
            let request = self.request(Method::PUT, "content", &target);
            let modified_at = found.modified().ok().filter(|_| found.is_file());
            let request = request
                .query(&[("mode", format!("{:o}", found.permissions().mode() & 0o777))])
                .query(&[("modified_at", modified_at.map(DateTime::<Utc>::from))]);
            let file = File::open(source).with_context(|| format!("cannot read {source}"))?;
            return self.client.send(request.body(body(file))).await.map(drop);
        }
        let (reader, writer) = io::pipe()?;
        let folder = PathBuf::from(source);
        let writer = BufWriter::with_capacity(1 << 16, writer);
        let packing = spawn_blocking(move || paddock_archive::pack(&folder, writer));
        let request =
            self.request(Method::PUT, "archive", &target).body(body(OwnedFd::from(reader).into()));
        let sent = interruptible(self.client.send(request)).await;
        // The guest's own complaint says what it wrote.
        let is_from_guest = |error: &anyhow::Error| {
            matches!(
                problem_code(error),
                Some(ProblemCode::FileError | ProblemCode::PermissionDenied)
            )
        };
        let warning = || format!("some files in {}:{target} may have been replaced", self.session);
        match sent {
            Err(error) if !is_from_guest(&error) => Err(error.context(warning())),
            sent => {
                let packed = packing.await?.with_context(|| format!("cannot read all of {source}"));
                note_skipped(&packed.with_context(warning)?);
                sent.map(drop)
            }
        }
    }

    async fn download(&self, source: &str, target: &str, meter: Meter) -> Result<()> {
        let found = self.describe(source).await?;
        let is_into = Path::new(target).is_dir() || target.ends_with('/');
        let target =
            if is_into { Path::new(target).join(remote_base_name(source)) } else { target.into() };
        repositories::check_target(&target)?;
        if found.kind == FileKind::Folder {
            let response = self.client.send(self.request(Method::GET, "archive", source)).await?;
            return receive_folder(response, &target, found.mode, meter).await;
        }
        ensure!(!target.is_dir(), "{} is a folder, and {source} is not", target.display());
        meter.set_total(found.size);
        let response = self.client.send(self.request(Method::GET, "content", source)).await?;
        if is_stream(&target) {
            let stream = File::options().append(true).open(&target);
            let stream = stream.with_context(|| format!("cannot write {}", target.display()))?;
            return receive(response, stream, meter).await;
        }
        let replace = async {
            fs::create_dir_all(folder_of(&target))?;
            let new_file =
                AtomicFile::create(&target, unpack::file_mode(&target, found.mode & 0o755))?;
            receive_file(response, new_file.file.try_clone()?, meter).await?;
            new_file.file.set_modified(found.modified_at.into())?;
            new_file.file.sync_data()?;
            Ok(new_file.commit()?)
        };
        interruptible(replace)
            .await
            .with_context(|| format!("{} was not changed", target.display()))
    }
}

fn note_skipped(skipped: &Skipped) {
    for name in skipped.names() {
        output::note(&format!(
            "paddock: skipped {}, which is a socket, a FIFO or a device",
            quoted(name)
        ));
    }
    if skipped.unnamed() > 0 {
        output::note(&format!("paddock: skipped {} more such files", skipped.unnamed()));
    }
}

/// Whether `target` is written to, and not replaced: a device, a FIFO, or a name for one of this
/// process's descriptors, such as `/dev/stdout`, which may well lead to a regular file.
fn is_stream(target: &Path) -> bool {
    let is_in = |folder: &str| {
        let real = folder_of(target).canonicalize().ok();
        real.is_some() && real == Path::new(folder).canonicalize().ok()
    };
    fs::metadata(target).is_ok_and(|old| !old.is_file())
        || is_in("/dev/fd")
        || is_in("/dev") && target.is_symlink()
}

/// Turns a request to end into an error, so that temporary files are removed and the user learns what was copied.
async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        done = work => done,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
    }
}

async fn receive_folder(response: Response, target: &Path, mode: u32, meter: Meter) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let folder = target.to_owned();
    let cancel = CancellationToken::new();
    let cancelled = cancel.clone();
    let has_ended = CancellationToken::new();
    let end = has_ended.clone().drop_guard();
    let unpacking = spawn_blocking(move || {
        let _end = end;
        let mut copied = Copied::default();
        (unpack::unpack(reader, &folder, mode, &mut copied, cancelled), copied)
    });
    // A file's holes are unpacked long after their few bytes have arrived.
    let received = interruptible(async {
        let received = receive(response, OwnedFd::from(writer).into(), meter).await;
        has_ended.cancelled().await;
        received
    })
    .await;
    cancel.cancel();
    let (unpacked, copied) = unpacking.await?;
    let left_out = first_failure(received, unpacked).context(copied);
    let left_out = left_out.with_context(|| format!("cannot write {}", target.display()))?;
    note_skipped(&left_out.special);
    for path in left_out.of_git {
        output::note(&format!(
            "paddock: left out {}, since git would run what the session put there",
            printable(&path.to_string_lossy())
        ));
    }
    Ok(())
}

async fn receive_file(response: Response, file: File, meter: Meter) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let writing = spawn_blocking(move || SparseWriter::default().fill(&file, reader));
    let received = receive(response, OwnedFd::from(writer).into(), meter).await;
    first_failure(received, writing.await?.map(drop).map_err(Into::into))
}

/// Either end's failure breaks the pipe for the other. An I/O error in receiving is only such a broken
/// pipe.
fn first_failure<T>(received: Result<()>, written: Result<T>) -> Result<T> {
    match received {
        Err(error) if !error.is::<io::Error>() || written.is_ok() => Err(error),
        _ => written,
    }
}

async fn receive(mut response: Response, file: File, meter: Meter) -> Result<()> {
    let mut file = tokio::fs::File::from_std(file);
    while let Some(chunk) = response.chunk().await.context("the download broke off")? {
        file.write_all(&chunk).await?;
        meter.add(chunk.len());
    }
    Ok(file.flush().await?)
}
