//! The server's connections into a guest. Unlike a guest's word that it is busy, connections are
//! evidence.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

#[derive(Clone, Default)]
pub struct Activity(watch::Sender<usize>);

/// Counts as an open connection until it is dropped.
pub struct ActivityGuard(watch::Sender<usize>);

impl Activity {
    pub fn begin(&self) -> ActivityGuard {
        self.0.send_modify(|open| *open += 1);
        ActivityGuard(self.0.clone())
    }

    /// Returns once there has been no connection for `limit`.
    pub async fn until_idle_for(&self, limit: Duration) {
        let mut open = self.0.subscribe();
        loop {
            let _ = open.wait_for(|open| *open == 0).await;
            if timeout(limit, open.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        self.0.send_modify(|open| *open -= 1);
    }
}
