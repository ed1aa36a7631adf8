//! Reading and making the files that hold keys.

use std::{fs, io::Write, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::{Context, Result};
use russh::keys::{
    PrivateKey,
    ssh_key::{LineEnding, private::Ed25519Keypair},
};

pub fn read_key<T>(path: &Path, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let load =
        || read(&paddock_text::encoding::decode(&fs::read(path)?).context("it is not text")?);
    load().with_context(|| format!("cannot use {}", path.display()))
}

/// Makes a random key, as one line of hex.
pub fn new_key() -> Result<String> {
    Ok(format!("{}\n", hex::encode(rand::random::<[u8; 32]>())))
}

pub fn new_ssh_key() -> Result<String> {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&rand::random()));
    Ok(key.to_openssh(LineEnding::LF)?.to_string())
}

/// Writes or replaces a file in one step, readable by its owner only.
pub fn write_key(path: &Path, content: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().context("it is in no folder")?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        anyhow::Ok(fs::File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot create {}", path.display()))
}
