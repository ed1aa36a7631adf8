//! The id and the secret by which servers know this host.

use std::{fs, path::Path};

use anyhow::Result;
use paddock_protocol::HostId;
use serde::{Deserialize, Serialize};

use crate::platform::records;

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub id: HostId,
    pub secret: String,
}

impl Identity {
    /// Sets a damaged file aside, since sessions' limits must hold even if no server knows this
    /// host.
    pub fn load_or_create(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("identity.json");
        match records::load(&path) {
            Ok(Some(identity)) => return Ok(identity),
            Ok(None) => {}
            Err(error) => {
                let aside = path.with_extension("damaged");
                tracing::error!("{error:#}. It is moved to {}", aside.display());
                fs::rename(&path, aside)?;
            }
        }
        let secret = hex::encode(rand::random::<[u8; 32]>());
        let identity = Self { id: HostId::generate(), secret };
        records::save(&path, &identity)?;
        Ok(identity)
    }
}
