//! Measuring the store, and clearing the caches. Nothing here removes what a user has made.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::host::Host;
use crate::{images, lock, platform::threads, storage::usage};

const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
/// A store with many files is measured less often, so that measuring takes a fiftieth of the time at most.
const PAUSE_FACTOR: u32 = 50;

pub async fn keep_tidy(host: Arc<Host>) {
    loop {
        let started = Instant::now();
        if let Err(error) = threads::run(tidy(host.clone())).await.flatten() {
            tracing::warn!("cannot measure or tidy the store: {error:#}");
        }
        tokio::time::sleep((started.elapsed() * PAUSE_FACTOR).max(SHORTEST_PAUSE)).await;
    }
}

async fn tidy(host: Arc<Host>) -> Result<()> {
    *lock(&host.store_usage) = Some(usage::measure(&host.store)?);
    host.templates.evict().await?;
    images::remove_unused(&host.cache_dir).await
}
