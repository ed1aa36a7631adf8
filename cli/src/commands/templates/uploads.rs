//! Sends the files that a definition names, and puts their digests in it.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Seek},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::Progress,
};
use paddock_protocol::{
    api::Upload,
    template::{Definition, Digest},
};
use reqwest::Method;

use super::context;

pub async fn send(client: &Client, definition: &mut Definition, folder: &Path) -> Result<()> {
    if let Some(name) = &definition.archive {
        definition.upload = Some(upload(client, name, decompressed(&folder.join(name))).await?);
    }
    if definition.dockerfile.is_some() || definition.dockerfile_text.is_some() {
        let tar = context::pack(definition, folder, &|_| true)?;
        definition.upload = Some(upload(client, "the context", Ok(tar)).await?);
    }
    for step in &mut definition.steps {
        if let (Some(name), Some(to)) = (&step.copy, &step.to) {
            step.upload = Some(upload(client, name, packed(&folder.join(name), to)).await?);
        }
    }
    Ok(())
}

pub async fn upload(client: &Client, name: &str, file: io::Result<File>) -> Result<Digest> {
    let mut file = file.with_context(|| format!("cannot read {name}"))?;
    file.rewind()?;
    let request = client.request(Method::POST, &["uploads"]).timeout(WAIT_LIMIT);
    let request = request
        .header("content-length", file.metadata()?.len())
        .body(tokio::fs::File::from_std(file));
    let Upload { digest } =
        Progress::around(format!("Sending {name}"), client.fetch(request)).await?;
    Ok(digest)
}

/// The server needs to seek in an archive, so a compressed archive is sent decompressed.
fn decompressed(path: &Path) -> io::Result<File> {
    let mut file = BufReader::new(File::open(path)?);
    if !file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        return Ok(file.into_inner());
    }
    let mut plain = tempfile::tempfile()?;
    io::copy(&mut flate2::bufread::MultiGzDecoder::new(file), &mut plain)?;
    Ok(plain)
}

/// The same files always give the same tar, whenever and by whom they were written.
fn packed(source: &Path, to: &str) -> io::Result<File> {
    let mut target = PathBuf::from(to.trim_start_matches('/'));
    if to.ends_with('/') && !source.is_dir() {
        target.push(source.file_name().unwrap_or_default());
    }
    let mut tar = tar::Builder::new(tempfile::tempfile()?);
    tar.mode(tar::HeaderMode::Deterministic);
    tar.follow_symlinks(false);
    tar.sparse(false);
    append(&mut tar, &fs::canonicalize(source)?, &target)?;
    tar.into_inner()
}

fn append(tar: &mut tar::Builder<File>, source: &Path, target: &Path) -> io::Result<()> {
    if !target.as_os_str().is_empty() {
        tar.append_path_with_name(source, target)?;
    }
    if source.symlink_metadata()?.is_dir() {
        let mut names = fs::read_dir(source)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        names.iter().try_for_each(|name| append(tar, &source.join(name), &target.join(name)))?;
    }
    Ok(())
}
