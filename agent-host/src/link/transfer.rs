//! A snapshot on its way to or from the object store, as a sparse tar under zstd. The archive goes
//! through a server, so no host has the store's credentials.

use std::{
    fs,
    io::{Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use paddock_protocol::{
    Mebibytes, SnapshotId,
    host_link::{MAX_CHUNK_BYTES, chunks},
};
use sha2::{Digest, Sha256};
use tar::EntryType;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, duplex},
    task::spawn_blocking,
    time::timeout,
};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::{
    platform::files,
    sessions::Host,
    storage::{Snapshot, Store},
    vm::firecracker::drop_foreign_binaries,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_FILES: usize = 64;

pub async fn export(snapshot: Snapshot, server: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let mut server = chunks(server);
    let (reader, writer) = duplex(MAX_CHUNK_BYTES);
    let writer = SyncIoBridge::new(writer);
    let packed = spawn_blocking(move || pack(&snapshot.0, writer));
    let mut content = ReaderStream::with_capacity(reader, MAX_CHUNK_BYTES);
    while let Some(bytes) = content.next().await {
        server.send(bytes?).await?;
    }
    packed.await??;
    server.send(Bytes::new()).await?;
    // Leaving first could reset the stream with its end unread.
    let _ = timeout(IDLE_TIMEOUT, server.next()).await;
    Ok(())
}

pub async fn import(
    Host { snapshots, cache_dir, .. }: &Host,
    id: SnapshotId,
    sha256: [u8; 32],
    server: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    let mut server = chunks(server);
    let target = snapshots.named(id);
    let fill = async |draft: &Snapshot| {
        let (reader, mut writer) = duplex(MAX_CHUNK_BYTES);
        let mut hash = Sha256::new();
        let reader = SyncIoBridge::new(reader);
        let store = snapshots.0.clone();
        let folder = draft.0.clone();
        let unpacked = spawn_blocking(move || unpack(reader, &folder, &store));
        loop {
            let bytes =
                timeout(IDLE_TIMEOUT, server.next()).await?.context("the server left")??;
            if bytes.is_empty() {
                break;
            }
            hash.update(&bytes);
            // If unpacking has failed, the hash still says whether damage was the cause.
            let _ = writer.write_all(&bytes).await;
        }
        drop(writer);
        let unpacked = unpacked.await?;
        ensure!(*hash.finalize() == sha256, "its copy in the object store is damaged");
        unpacked?;
        drop_foreign_binaries(draft, &snapshots.0, cache_dir).await
    };
    let imported = match target.0.exists() {
        true => Ok(()),
        false => snapshots.commit(&target, fill).await,
    };
    let answer = imported.err().map_or(String::new(), |error| format!("{error:#}"));
    server.send(Bytes::from(answer)).await?;
    while let Ok(Some(Ok(_))) = timeout(IDLE_TIMEOUT, server.next()).await {}
    Ok(())
}

fn pack(folder: &Path, output: impl Write) -> Result<()> {
    let mut tar = tar::Builder::new(zstd::Encoder::new(output, 1)?);
    tar.sparse(true);
    let kit = Snapshot(folder.to_owned()).kit();
    let in_kit = if kit.exists() { files::list(&kit)? } else { Vec::new() };
    for path in files::list(folder)?.into_iter().chain(in_kit).filter(|path| path.is_file()) {
        tar.append_path_with_name(&path, path.strip_prefix(folder)?)?;
    }
    Ok(tar.into_inner()?.finish()?.flush()?)
}

/// Another host wrote the archive, so only plain files with plain names are accepted.
fn unpack(input: impl Read, folder: &Path, store: &Store) -> Result<()> {
    for entry in tar::Archive::new(zstd::Decoder::new(input)?).entries()?.take(MAX_FILES) {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let is_plain = name
            .strip_prefix("kit/")
            .unwrap_or(&name)
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        let is_file =
            matches!(entry.header().entry_type(), EntryType::Regular | EntryType::GNUSparse);
        ensure!(is_plain && is_file, "it holds more than a snapshot does");
        store.require_room(Mebibytes::from_bytes(entry.header().entry_size()?), "a snapshot")?;
        let path = folder.join(name);
        let parent = path.parent().unwrap_or(folder);
        fs::create_dir_all(parent)?;
        entry.unpack(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(entry.header().mode()? & 0o755))?;
        [&path, parent].into_iter().try_for_each(files::sync)?;
    }
    Ok(())
}
