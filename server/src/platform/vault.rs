//! Encrypts secrets for Postgres. The keys are in a file, one to a line with the newest last, so a
//! copy of the database alone gives nothing away.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use hmac::{Hmac, Mac};
use paddock_protocol::{TeamId, secret::SecretValue};
use sha2::{Digest, Sha256};

use super::key_files::{new_key, read_key, write_key};

const FORMAT: u8 = 1;

pub struct Vault(PathBuf);

/// The keys as they were a moment ago. The file is read for each use, as an operator may have added a key.
pub struct Keyring(Vec<[u8; 32]>);

impl Vault {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let vault = Self(state_dir.join("secrets.keys"));
        vault.keyring().map(|_| vault)
    }

    #[cfg(test)]
    pub fn with_new_key(state_dir: &Path) -> Result<Self> {
        write_key(&state_dir.join("secrets.keys"), &new_key()?)?;
        Self::open(state_dir)
    }

    pub fn keyring(&self) -> Result<Keyring> {
        read_key(&self.0, |text| {
            let keys = text.split_whitespace().map(|line| hex::decode(line).ok()?.try_into().ok());
            keys.collect::<Option<_>>().map(Keyring).context("each line must be 64 hex digits")
        })
    }

    /// Adds a new key to the file. The older keys stay, for backups of the database.
    pub fn add_key(&self) -> Result<Keyring> {
        let old: String =
            self.keyring()?.0.iter().map(|key| format!("{}\n", hex::encode(key))).collect();
        write_key(&self.0, &(old + &new_key()?))?;
        self.keyring()
    }
}

impl Keyring {
    pub fn newest_id(&self) -> Vec<u8> {
        self.0.last().map(id_of).unwrap_or_default()
    }

    /// What every value that is sealed from now on starts with.
    pub fn newest_header(&self) -> Vec<u8> {
        [vec![FORMAT], self.newest_id()].concat()
    }

    /// A digest that nobody can work out without the newest key. The MAC has a key of its own, derived from that.
    pub fn digest(&self, message: &[u8]) -> Result<Vec<u8>> {
        let key = self.0.last().context("secrets.keys is empty")?;
        let derived = Sha256::new().chain_update("digest").chain_update(key).finalize();
        let mac = <Hmac<Sha256> as hmac::KeyInit>::new_from_slice(&derived)?;
        Ok(mac.chain_update(message).finalize().into_bytes().to_vec())
    }

    /// Encrypts a value. The ciphertext opens only as this team's secret of this name.
    pub fn seal(&self, team: TeamId, name: &str, value: &SecretValue) -> Result<Vec<u8>> {
        let key = self.0.last().context("secrets.keys is empty")?;
        let nonce = rand::random::<[u8; 24]>();
        let owner = format!("{team}/{name}");
        let payload = Payload { msg: value.expose().as_bytes(), aad: owner.as_bytes() };
        let sealed = XChaCha20Poly1305::new(key.into())
            .encrypt(&nonce.into(), payload)
            .map_err(|_| anyhow!("cannot encrypt"))?;
        Ok([&[FORMAT], &id_of(key)[..], &nonce, &sealed].concat())
    }

    pub fn unseal(&self, team: TeamId, name: &str, sealed: &[u8]) -> Result<SecretValue> {
        let open = || {
            let (id, rest) = sealed.strip_prefix(&[FORMAT])?.split_at_checked(8)?;
            let (nonce, msg) = rest.split_first_chunk::<24>()?;
            let owner = format!("{team}/{name}");
            let cipher = XChaCha20Poly1305::new(self.0.iter().find(|key| id_of(key) == id)?.into());
            String::from_utf8(
                cipher.decrypt(nonce.into(), Payload { msg, aad: owner.as_bytes() }).ok()?,
            )
            .ok()
        };
        open().map(SecretValue::new).with_context(|| {
            format!("no key in secrets.keys opens the secret {name}. Set it again")
        })
    }
}

fn id_of(key: &[u8; 32]) -> Vec<u8> {
    Sha256::digest(key)[..8].to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_under_an_older_key_and_only_where_it_was_sealed() {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::with_new_key(folder.path()).unwrap();
        let team = TeamId::generate();
        let value = SecretValue::new("hunter2".to_owned());
        let old = vault.keyring().unwrap();
        let sealed = vault.keyring().unwrap().seal(team, "a", &value).unwrap();
        let new = vault.add_key().unwrap();
        assert_eq!(new.unseal(team, "a", &sealed).unwrap(), value);
        assert!(
            new.unseal(team, "b", &sealed).is_err()
                && new.unseal(TeamId::generate(), "a", &sealed).is_err()
        );
        assert!(old.unseal(team, "a", &new.seal(team, "a", &value).unwrap()).is_err());
    }
}
