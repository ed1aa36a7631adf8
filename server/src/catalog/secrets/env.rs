//! The variables of sessions and runs. People put keys in `--env`, so each value is encrypted like a
//! secret's value. The value stays encrypted in a session's row and in a run's plan, and is opened only
//! where it is needed.

use std::collections::BTreeMap;

use paddock_protocol::{TeamId, secret::SecretValue};

use crate::{
    error::{Error, Result, SecretError},
    platform::vault::{Keyring, Vault},
};

/// The prefix of an encrypted value, whose ciphertext follows in hexadecimal. Release 0.1.0 stored values
/// in the clear, and a server seals such values when it starts.
pub const MARK: &str = "paddock-sealed:";

pub type Env = BTreeMap<String, String>;

/// The name that a variable's value is encrypted under. No secret can have such a name, so neither kind of
/// value opens as the other.
fn label(variable: &str) -> String {
    format!("variable {variable}")
}

pub fn seal(vault: &Vault, team: TeamId, clear: Env) -> Result<Env> {
    if clear.is_empty() {
        return Ok(clear);
    }
    vault.keyring().and_then(|ring| seal_with(&ring, team, clear)).map_err(Error::internal)
}

pub fn open(vault: &Vault, team: TeamId, sealed: &Env) -> Result<Env> {
    if sealed.is_empty() {
        return Ok(Env::new());
    }
    open_with(&vault.keyring().map_err(Error::internal)?, team, sealed)
        .map_err(|_| SecretError::VariablesUnreadable.into())
}

pub fn seal_with(ring: &Keyring, team: TeamId, clear: Env) -> anyhow::Result<Env> {
    let seal = |(name, value): (String, String)| {
        let sealed = ring.seal(team, &label(&name), &SecretValue::new(value))?;
        Ok((name, marked(&sealed)))
    };
    clear.into_iter().map(seal).collect()
}

pub fn open_with(ring: &Keyring, team: TeamId, sealed: &Env) -> anyhow::Result<Env> {
    let open = |(name, value): (&String, &String)| {
        let clear = match value.strip_prefix(MARK) {
            Some(hex) => ring.unseal(team, &label(name), &hex::decode(hex)?)?.expose().to_owned(),
            None => value.clone(),
        };
        Ok((name.clone(), clear))
    };
    sealed.iter().map(open).collect()
}

pub fn marked(ciphertext: &[u8]) -> String {
    format!("{MARK}{}", hex::encode(ciphertext))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_stored_encrypted_and_open_only_for_their_team_and_name() {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::with_new_key(folder.path()).unwrap();
        let team = TeamId::generate();
        let env = BTreeMap::from([("KEY".to_owned(), " hunter2\n".to_owned())]);
        let sealed = seal(&vault, team, env.clone()).unwrap();
        let value = sealed["KEY"].clone();
        assert!(!value.contains("hunter2") && !value.contains(&hex::encode("hunter2")));
        assert_eq!(open(&vault, team, &sealed).unwrap(), env);
        assert!(open(&vault, TeamId::generate(), &sealed).is_err());
        assert!(open(&vault, team, &Env::from([("OTHER".to_owned(), value)])).is_err());
    }
}
