//! Ending the connections of keys that expire. Every other loss of access is a change of a row, which a trigger
//! announces.

use std::sync::{Mutex, PoisonError};

use chrono::{DateTime, Utc};

use crate::{
    error::Result,
    platform::{app::App, changes::Change},
};

/// The latest expiry that this server's connections have been told of.
#[derive(Default)]
pub struct ExpiryWatch(Mutex<Option<DateTime<Utc>>>);

impl ExpiryWatch {
    pub async fn look(&self, app: &App) -> Result<()> {
        let latest = sqlx::query_scalar!(
            "select max(time) from (
                 select least(expires_at, browser_until) from api_keys union all select expires_at from ssh_keys
             ) expiries (time) where time <= now()"
        );
        let latest = latest.fetch_one(&app.db).await?;
        if std::mem::replace(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner), latest)
            != latest
        {
            app.changes.broadcast(Change::Access);
        }
        Ok(())
    }
}
