//! The public keys that check bundles and receipts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use paddock_client::{api::Client, saved};
use paddock_protocol::api::ServerInfo;
use paddock_text::encoding;
use paddock_trust::chain::PublicKey;

/// The server's audit key and its retired ones, a line each.
pub async fn of_server(client: &Client) -> Result<String> {
    let server: ServerInfo = client.get(&["server"]).await?;
    Ok([vec![server.audit_key], server.retired_audit_keys].concat().join("\n"))
}

fn known_keys() -> Result<PathBuf> {
    Ok(saved::folder()?.join("audit-keys"))
}

/// Keeps a server's keys, for a later `verify` without `--key`.
pub fn remember(keys: &str) -> Result<()> {
    let known = fs::read_to_string(known_keys()?).unwrap_or_default();
    let new = String::from_iter(
        keys.lines().filter(|key| !known.contains(key)).map(|key| format!("{key}\n")),
    );
    if new.is_empty() { Ok(()) } else { saved::write_private(&known_keys()?, &(known + &new)) }
}

/// `given` is a key, or a file with keys. Without it, the keys are those that have been remembered.
pub fn trusted(given: Option<&str>) -> Result<Vec<PublicKey>> {
    let text = match given {
        Some(key) if key.contains([':', '\n']) && !Path::new(key).exists() => key.to_owned(),
        Some(file) => {
            let bytes = fs::read(file).with_context(|| {
                format!("cannot read {file}. Give a file, or a key, which is `ed25519:` and 64 hex digits")
            })?;
            encoding::decode(&bytes).context("the key is not text")?
        }
        None => fs::read_to_string(known_keys()?).unwrap_or_default(),
    };
    ensure!(
        !text.trim().is_empty(),
        "there is no key to trust. Pass --key, with what `paddock audit --public-key` prints"
    );
    PublicKey::parse_all(&text).map_err(anyhow::Error::msg)
}
