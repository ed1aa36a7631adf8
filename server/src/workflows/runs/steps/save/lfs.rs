//! The contents of a save's LFS files, as a tar that is laid out like Git LFS's own folder of objects.
//!
//! The server writes that tar itself, and takes in only contents that have the SHA-256 which names them.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    path::Path,
};

use futures_util::stream;
use sha2::{Digest, Sha256};
use tempfile::TempPath;
use tokio::task::spawn_blocking;

use super::manifest::{LfsFile, Manifest};
use crate::{
    error::{Error, Result},
    platform::{app::App, objects},
    workflows::runs::{
        progress::{LfsArchive, Note, Save},
        run::StoredRun,
    },
};

/// How a note starts, here and in `lfs.sh`, for a pointer whose contents the save lacks.
const CONTENTS_OF: &str = "the LFS contents of ";

/// One file of an archive.
pub struct Object {
    pub oid: String,
    pub size: u64,
    /// Where the contents start in the archive.
    pub offset: u64,
}

/// Stores the contents in the script's `output`. A file that changed while it was read is noted as unsaved.
pub(super) async fn store(
    app: &App,
    run: &StoredRun,
    output: &Path,
    manifest: &mut Manifest,
) -> Result<Option<LfsArchive>> {
    if manifest.lfs_files.is_empty() {
        return Ok(None);
    }
    let archive = app.objects.draft(stream::empty()).await?;
    let in_result = write_archive(output, manifest, &archive).await?;
    Ok(Some(LfsArchive { object: run.put_object(app, "lfs", &archive).await?, in_result }))
}

/// Returns how many of the archive's first files belong to the result.
pub(super) async fn write_archive(
    output: &Path,
    manifest: &mut Manifest,
    archive: &Path,
) -> Result<usize> {
    let mut contents = File::open(output)?;
    contents.seek(SeekFrom::Start(manifest.length))?;
    let archive = File::create(archive)?;
    let files = manifest.lfs_files.clone();
    let copied = spawn_blocking(move || copy_intact(&contents, files, archive));
    let (intact, damaged) = copied.await.map_err(Error::internal)??;
    for LfsFile { path, .. } in damaged {
        manifest.add_note(Note::Unsaved(format!("{CONTENTS_OF}{path}")));
    }
    Ok(intact.iter().take_while(|file| file.is_in_result).count())
}

/// Returns the files that were copied, and those that were not.
fn copy_intact(
    mut contents: &File,
    files: Vec<LfsFile>,
    archive: File,
) -> io::Result<(Vec<LfsFile>, Vec<LfsFile>)> {
    let mut tar = tar::Builder::new(BufWriter::new(archive));
    let mut intact = Vec::new();
    let mut damaged = Vec::new();
    for file in files {
        let start = contents.stream_position()?;
        if sha256(contents.take(file.size))? != file.oid {
            damaged.push(file);
            continue;
        }
        contents.seek(SeekFrom::Start(start))?;
        let oid = hex::encode(file.oid);
        let mut header = tar::Header::new_ustar();
        header.set_size(file.size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        let path = format!("{}/{}/{oid}", &oid[..2], &oid[2..4]);
        tar.append_data(&mut header, path, contents.take(file.size))?;
        intact.push(file);
    }
    tar.into_inner()?.flush()?;
    Ok((intact, damaged))
}

fn sha256(mut contents: impl Read) -> io::Result<[u8; 32]> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 1 << 16];
    loop {
        match contents.read(&mut buffer)? {
            0 => return Ok(hash.finalize().into()),
            length => hash.update(&buffer[..length]),
        }
    }
}

/// The last save's archive, or with `earlier` that of the save which was kept beside it. The file is empty
/// if the save has no LFS files.
pub async fn archive(app: &App, run: &StoredRun, earlier: bool) -> Result<TempPath> {
    let save = if earlier { &run.progress.earlier_save } else { &run.progress.save };
    match save.as_ref().and_then(|save| save.lfs.as_ref()) {
        Some(lfs) => app.objects.get(&objects::of_run(run.id, &lfs.object)).await,
        None => app.objects.draft(stream::empty()).await,
    }
}

/// The last save's archive, and the files in it that the result needs. The rest are of other work, such as a
/// stash.
pub async fn of_result(app: &App, run: &StoredRun) -> Result<(TempPath, Vec<Object>)> {
    let archive = archive(app, run, false).await?;
    let lfs = run.progress.save.as_ref().and_then(|save| save.lfs.as_ref());
    let count = lfs.map_or(0, |lfs| lfs.in_result);
    let mut tar = tar::Archive::new(File::open(&archive)?);
    let list = move || {
        let objects = tar.entries_with_seek()?.take(count).map(|entry| {
            let entry = entry?;
            let oid = entry.path()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Ok(Object { oid, size: entry.size(), offset: entry.raw_file_position() })
        });
        objects.collect::<io::Result<_>>()
    };
    Ok((archive, spawn_blocking(list).await.map_err(Error::internal)??))
}

/// The path of a pointer whose contents the save lacks, if there is one.
pub fn first_unsaved(save: &Save) -> Option<&str> {
    save.unsaved().into_iter().find_map(|what| what.strip_prefix(CONTENTS_OF))
}
