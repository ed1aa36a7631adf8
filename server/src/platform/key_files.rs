//! Reading and making the files that hold keys.

use std::{fs, path::Path};

use anyhow::{Context, Result};

pub fn read_key<T>(path: &Path, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let load =
        || read(&paddock_text::encoding::decode(&fs::read(path)?).context("it is not text")?);
    load().with_context(|| format!("cannot use {}", path.display()))
}

/// Makes a random key, as one line of hex.
pub fn new_key() -> Result<String> {
    Ok(format!("{}\n", hex::encode(rand::random::<[u8; 32]>())))
}
