//! Measuring the store, and clearing the caches. Nothing here removes what a user has made.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use paddock_protocol::api::StoreUsage;

use super::host::Host;
use crate::{images, lock, platform::threads, storage::usage};

const INTERVAL: Duration = Duration::from_secs(10);
/// A store with many files is measured less often, so that measuring takes a twentieth of the time at most.
const PAUSE_FACTOR: u32 = 20;

pub async fn keep_tidy(host: Arc<Host>) {
    let mut measure_at = Instant::now();
    loop {
        let started = Instant::now();
        let is_due = started >= measure_at;
        if let Err(error) = threads::run(tidy(host.clone(), is_due)).await.flatten() {
            tracing::warn!("cannot measure or tidy the store: {error:#}");
        }
        if is_due {
            measure_at = started + started.elapsed() * PAUSE_FACTOR;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The free room is always read, since an alert rests on it.
async fn tidy(host: Arc<Host>, measures_files: bool) -> Result<()> {
    let last = lock(&host.store_usage).clone().filter(|_| !measures_files);
    let usage = last.map_or_else(|| usage::measure(&host.store), Ok)?;
    let free = host.store.free()?;
    *lock(&host.store_usage) = Some(StoreUsage { free, ..usage });
    host.templates.evict().await?;
    images::remove_unused(&host.cache_dir).await
}
