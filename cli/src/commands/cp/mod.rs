//! `cp`.

mod repositories;
mod unpack;

use std::{
    fs::{self, File, Permissions},
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures_util::TryStreamExt;
use paddock_client::{
    api::{Client, refusal_code},
    output::{self, Meter, Progress},
};
use paddock_protocol::api::{FileInfo, FileKind};
use reqwest::{Body, Method, RequestBuilder, Response};
use tokio::{io::AsyncWriteExt, task::spawn_blocking};
use tokio_util::io::ReaderStream;

const TRANSFER_LIMIT: Duration = Duration::from_secs(24 * 3600);

#[derive(Args)]
#[command(after_help = "One side is NAME:PATH, where a relative path starts at /workspace. \
    If DST is a folder, SRC is copied into it. For only a folder's content, end SRC with /.")]
pub struct Copy {
    #[arg(value_name = "SRC")]
    source: String,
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
fn in_session(argument: &str) -> Option<(&str, &str)> {
    let (session, path) =
        argument.split_once(':').filter(|(name, _)| !name.is_empty() && !name.contains('/'))?;
    Some((session, if path.is_empty() { "." } else { path }))
}

/// The name that a copy gets inside a folder. It comes from the user's own words, never the guest's.
fn last_name(source: &str) -> &str {
    match source.trim_end_matches('/').rsplit('/').next() {
        None | Some("." | "..") => "",
        Some(name) => name,
    }
}

impl Copy {
    pub async fn run(self) -> Result<()> {
        let (client, user) = (Client::logged_in()?, self.user.as_deref());
        let (progress, meter) = Progress::transfer(format!("Copying {}", self.source));
        match (in_session(&self.source), in_session(&self.target)) {
            (None, Some((session, path))) => {
                Remote { client, session, user }.upload(&self.source, path, meter).await?
            }
            (Some((session, path)), None) => {
                Remote { client, session, user }.download(path, &self.target, meter).await?
            }
            _ => bail!("exactly one side must be in a session, written as NAME:PATH"),
        }
        progress.done();
        if let Some((name, _)) = in_session(&self.source).or(in_session(&self.target))
            && let Ok(session) = Client::logged_in()?.get(&["sessions", name]).await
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
            Err(error) if refusal_code(&error) == Some("not_found") => target.ends_with('/'),
            described => described?.kind == FileKind::Folder,
        };
        let target =
            if is_into { Path::new(target).join(last_name(source)) } else { target.into() };
        let target = target.to_string_lossy();
        let body = |file: File| {
            let (meter, chunks) = (
                meter.clone(),
                ReaderStream::with_capacity(tokio::fs::File::from_std(file), 1 << 18),
            );
            Body::wrap_stream(chunks.inspect_ok(move |chunk| meter.add(chunk.len())))
        };
        if !found.is_dir() {
            meter.expect(found.len());
            let request = self.request(Method::PUT, "content", &target);
            let request =
                request.query(&[("mode", format!("{:o}", found.permissions().mode() & 0o777))]);
            let file = File::open(source).with_context(|| format!("cannot read {source}"))?;
            return self.client.send(request.body(body(file))).await.map(drop);
        }
        let ((reader, writer), folder) = (std::io::pipe()?, PathBuf::from(source));
        let packing = spawn_blocking(move || {
            let mut tar = tar::Builder::new(std::io::BufWriter::with_capacity(1 << 16, writer));
            tar.follow_symlinks(false);
            tar.append_dir_all("", folder)?;
            std::io::Write::flush(&mut tar.into_inner()?)
        });
        let request =
            self.request(Method::PUT, "archive", &target).body(body(OwnedFd::from(reader).into()));
        self.client.send(request).await?;
        packing.await?.with_context(|| format!("cannot read all of {source}"))
    }

    async fn download(&self, source: &str, target: &str, meter: Meter) -> Result<()> {
        let found = self.describe(source).await?;
        let is_into = Path::new(target).is_dir() || target.ends_with('/');
        let target =
            if is_into { Path::new(target).join(last_name(source)) } else { target.into() };
        let cannot_write = || format!("cannot write {}", target.display());
        repositories::check_target(&target)?;
        if found.kind == FileKind::Folder {
            let response = self.client.send(self.request(Method::GET, "archive", source)).await?;
            let ((reader, writer), folder) = (std::io::pipe()?, target.clone());
            let unpacking = spawn_blocking(move || unpack::unpack(reader, &folder, found.mode));
            let received = receive(response, OwnedFd::from(writer).into(), meter).await;
            for path in unpacking.await?.with_context(cannot_write)? {
                output::note(&format!(
                    "paddock: left out {}, since git would run what the session put there",
                    path.display()
                ));
            }
            return received;
        }
        ensure!(!target.is_dir(), "{} is a folder, and {source} is not", target.display());
        meter.expect(found.size);
        let response = self.client.send(self.request(Method::GET, "content", source)).await?;
        // A device, such as /dev/stdout, is written to and not replaced.
        if fs::metadata(&target).is_ok_and(|old| !old.is_file()) || target.starts_with("/dev") {
            return receive(
                response,
                File::options().append(true).open(&target).with_context(cannot_write)?,
                meter,
            )
            .await;
        }
        let folder =
            target.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let mode = Permissions::from_mode(unpack::file_mode(&target, found.mode & 0o755));
        let draft = fs::create_dir_all(folder)
            .and_then(|()| tempfile::Builder::new().permissions(mode).tempfile_in(folder))
            .with_context(cannot_write)?;
        receive(response, draft.as_file().try_clone()?, meter).await?;
        draft.persist(&target).map(drop).with_context(cannot_write)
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
