//! The keys with which the server signs: the audit key, the JWT key and the SSH host key. Each file is read for each
//! use, so a key that is rotated, or copied from another server, needs no restart.

use std::{
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, ensure};
use paddock_protocol::api::ServerKey;
use paddock_trust::chain::{PublicKey, SigningKey};
use russh::keys::PrivateKey;

use super::key_files::{self, read_key};
use crate::error::{Error, Result};

pub struct SigningKeys {
    folder: PathBuf,
    /// Two rotations at once could lose a retired key.
    rotation: Mutex<()>,
}

/// `audit.key` has the seed of the key that signs, and then the public half of each retired key, newest first.
pub struct AuditKeys {
    pub current: SigningKey,
    pub retired: Vec<PublicKey>,
}

impl SigningKeys {
    /// Fails unless every key can be used.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let keys = Self { folder: folder.to_owned(), rotation: Mutex::default() };
        read_key(&keys.file(ServerKey::Audit), parse_audit)?;
        read_key(&keys.file(ServerKey::Jwt), parse_jwt)?;
        read_key(&keys.file(ServerKey::Ssh), parse_ssh)?;
        Ok(keys)
    }

    pub fn audit(&self) -> Result<AuditKeys> {
        read_key(&self.file(ServerKey::Audit), parse_audit).map_err(Error::internal)
    }

    pub fn jwt(&self) -> Result<Vec<u8>> {
        read_key(&self.file(ServerKey::Jwt), parse_jwt).map_err(Error::internal)
    }

    pub fn ssh_host(&self) -> Result<PrivateKey> {
        read_key(&self.file(ServerKey::Ssh), parse_ssh).map_err(Error::internal)
    }

    /// Replaces a key, and returns its file. The old key's private half is not kept.
    pub fn rotate(&self, key: ServerKey) -> Result<PathBuf> {
        let _turn = self.rotation.lock().unwrap_or_else(PoisonError::into_inner);
        let content = match key {
            ServerKey::Audit => {
                let AuditKeys { current, retired } = self.audit()?;
                let retired = std::iter::once(current.public()).chain(retired);
                key_files::new_key()
                    .map(|seed| retired.fold(seed, |text, key| format!("{text}{key}\n")))
            }
            ServerKey::Jwt => key_files::new_key(),
            ServerKey::Ssh => key_files::new_ssh_key(),
        };
        let file = self.file(key);
        content
            .and_then(|content| key_files::write_key(&file, &content))
            .map_err(Error::internal)?;
        Ok(file)
    }

    fn file(&self, key: ServerKey) -> PathBuf {
        self.folder.join(match key {
            ServerKey::Audit => "audit.key",
            ServerKey::Jwt => "jwt.key",
            ServerKey::Ssh => "ssh_host_ed25519_key",
        })
    }
}

fn parse_audit(text: &str) -> anyhow::Result<AuditKeys> {
    let mut lines = text.split_whitespace();
    let seed = hex::decode(lines.next().unwrap_or_default())?;
    Ok(AuditKeys {
        current: SigningKey::from_seed(&seed).context("it must be 64 hex digits")?,
        retired: lines.map(str::parse).collect::<Result<_, _>>().map_err(anyhow::Error::msg)?,
    })
}

fn parse_jwt(text: &str) -> anyhow::Result<Vec<u8>> {
    let secret = hex::decode(text.trim())?;
    ensure!(secret.len() >= 32, "it is too short");
    Ok(secret)
}

fn parse_ssh(text: &str) -> anyhow::Result<PrivateKey> {
    Ok(PrivateKey::from_openssh(text)?)
}
