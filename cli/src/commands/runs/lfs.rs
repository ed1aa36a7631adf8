//! The contents of LFS files in the user's own repository. They travel as a tar that is laid out like Git
//! LFS's folder of objects.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_client::output;
use sha2::{Digest, Sha256};

use super::git::{command, finish, git};

fn objects_folder(folder: &Path) -> Result<PathBuf> {
    let common = folder.join(git(folder, ["rev-parse", "--git-common-dir"])?);
    let storage = git(folder, ["config", "lfs.storage"]).unwrap_or("lfs".to_owned());
    Ok(common.join(storage).join("objects"))
}

fn is_oid(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn object_path(oid: &str) -> PathBuf {
    [&oid[..2], &oid[2..4], oid].iter().collect()
}

/// Where the contents of a commit's LFS files belong.
fn objects_of(folder: &Path, commit: &str) -> Result<BTreeSet<PathBuf>> {
    let scratch = tempfile::tempdir()?;
    let index = scratch.path().join("index");
    finish(command(folder, ["read-tree", commit]).env("GIT_INDEX_FILE", &index))?;
    let search =
        ["grep", "--cached", "-hao", "--no-color", "--no-line-number", "--no-column", "-E"];
    let mut search = command(folder, search);
    search.args(["^oid sha256:[0-9a-f]{64}", "--", ":(attr:filter=lfs)"]);
    let found = search.env("GIT_INDEX_FILE", &index).output().context("cannot run git")?;
    // The status is 1 if nothing matches.
    let has_searched = matches!(found.status.code(), Some(0 | 1));
    ensure!(has_searched, "{}", String::from_utf8_lossy(&found.stderr).trim());
    let lines = String::from_utf8_lossy(&found.stdout);
    let oids = lines.lines().filter_map(|line| line.strip_prefix("oid sha256:"));
    Ok(oids.filter(|oid| is_oid(oid)).map(object_path).collect())
}

/// The contents of a commit's LFS files. `None` if the commit has no such files.
pub fn pack(folder: &Path, commit: &str) -> Result<Option<File>> {
    let wanted = objects_of(folder, commit).context("cannot list the LFS files")?;
    if wanted.is_empty() {
        return Ok(None);
    }
    let objects = objects_folder(folder)?;
    let is_here = |path: &&PathBuf| objects.join(path).is_file();
    let fetched = match wanted.iter().all(|path| is_here(&path)) {
        true => Ok(String::new()),
        false => git(folder, ["lfs", "fetch"]),
    };
    let present = Vec::from_iter(wanted.iter().filter(is_here));
    if present.len() < wanted.len() {
        let cause = fetched.err().map(|error| format!(": {error}")).unwrap_or_default();
        output::note(&format!(
            "paddock: {} of the LFS files stay pointers in the run, since this checkout lacks their \
             contents and `git lfs fetch` did not bring them{cause}",
            wanted.len() - present.len()
        ));
    }
    let mut tar = tar::Builder::new(tempfile::tempfile()?);
    tar.mode(tar::HeaderMode::Deterministic);
    tar.sparse(false);
    present.iter().try_for_each(|path| tar.append_path_with_name(objects.join(path), path))?;
    Ok(Some(tar.into_inner()?))
}

/// Adds an archive's files to the present repository. Only its SHA-256 says where a file goes.
pub fn unpack(archive: &Path) -> Result<()> {
    let here = Path::new(".");
    let objects = objects_folder(here)?;
    fs::create_dir_all(&objects)?;
    let mut buffer = vec![0; 1 << 16];
    for entry in tar::Archive::new(File::open(archive)?).entries()? {
        let mut entry = entry?;
        // The usual mode, which the user's umask narrows.
        let mut draft =
            tempfile::Builder::new().make_in(&objects, |path| File::create_new(path))?;
        let mut hash = Sha256::new();
        while let length @ 1.. = entry.read(&mut buffer)? {
            hash.update(&buffer[..length]);
            draft.write_all(&buffer[..length])?;
        }
        let path = objects.join(object_path(&hex::encode(hash.finalize())));
        fs::create_dir_all(path.parent().unwrap_or(&objects))?;
        draft.persist(path)?;
    }
    if git(here, ["config", "--get-regexp", r"^filter\.lfs\.(process|smudge)$"]).is_err() {
        output::note(
            "paddock: the work has LFS files. To check out their contents, install Git LFS and run \
             `git lfs install`",
        );
    }
    Ok(())
}
