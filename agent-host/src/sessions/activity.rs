//! The server's connections into a guest. Unlike a guest's word that it is busy, these are evidence.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

#[derive(Clone, Default)]
pub struct Visits(watch::Sender<usize>);

/// Lasts until it is dropped.
pub struct Visit(watch::Sender<usize>);

impl Visits {
    pub fn begin(&self) -> Visit {
        self.0.send_modify(|open| *open += 1);
        Visit(self.0.clone())
    }

    /// Returns once there has been no visit for `limit`.
    pub async fn until_none_for(&self, limit: Duration) {
        let mut open = self.0.subscribe();
        loop {
            let _ = open.wait_for(|open| *open == 0).await;
            if timeout(limit, open.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.send_modify(|open| *open -= 1);
    }
}
