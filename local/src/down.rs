//! `down`.

use anyhow::Result;
use paddock_client::output;

use crate::{
    host,
    installation::{Installation, Location},
    postgres, server,
};

pub async fn down(location: &Location) -> Result<()> {
    let folder = location.folder()?;
    if !folder.join("run").exists() {
        output::note(&format!("Nothing is running from {}.", folder.display()));
        return Ok(());
    }
    let installation = Installation::lock(folder)?;
    // The server and Postgres are stopped even if the host could not be.
    let host_stopped = host::stop(&installation).await;
    server::stop(&installation).await?;
    postgres::stop(&installation).await?;
    host_stopped?;
    output::note(&format!(
        "Paddock has stopped. Its data stays in {}.",
        installation.folder.display()
    ));
    Ok(())
}
