//! The cache key of an install: all that its disk depends on, and who may have that disk.

use serde_json::json;

use super::command;
use crate::{
    catalog::secrets::env,
    error::{Error, Result},
    platform::app::App,
    sessions::{self, draft::Draft},
    workflows::runs::{dependencies::Inputs, run::StoredRun},
};

/// The key is a MAC, since a plain hash would let whoever has the database guess the variables.
pub async fn of(app: &App, run: &StoredRun, installer: &Draft, inputs: &Inputs) -> Result<String> {
    let session = sessions::load(&app.db, run.session()?).await?;
    let mut db = app.db.acquire().await?;
    let (policy, bindings) = installer.settings.access.effective(&mut db, run.team).await?;
    let host_version =
        sqlx::query_scalar!("select version from hosts where id = $1", session.host.0);
    let host_version = host_version.fetch_one(&mut *db).await?;
    let parts = json!({
        "files": inputs.digest,
        "command": command::recipe(run)?.command,
        // A built-in template is made by its host, from the recipe of the host's version.
        "template": [format!("{:?}", installer.origin.image), session.host, host_version],
        "disk": installer.size.disk,
        "defaults": installer.origin.defaults,
        "variables": env::open(&app.vault, run.team, &installer.settings.env)?,
        "policy": policy,
        "secrets": Vec::from_iter(bindings.iter().map(|binding| binding.version)),
        "team": run.team,
        "private_to": session.session.private.then_some(run.owner),
    });
    let key = app.vault.keyring().and_then(|ring| ring.digest(parts.to_string().as_bytes()));
    key.map(hex::encode).map_err(Error::internal)
}
