//! How long things may take. One factor scales every deadline, for the emulated host.

use std::time::Duration;

use anyhow::{Result, anyhow};

#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    pub factor: f64,
}

impl Deadlines {
    pub fn seconds(self, seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds * self.factor)
    }

    /// Runs `work`, or fails with "`what` within N s".
    pub async fn within<T>(
        self,
        seconds: f64,
        what: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limit = self.seconds(seconds);
        let late = |_| anyhow!("{what} within {:.0} s", limit.as_secs_f64());
        tokio::time::timeout(limit, work).await.map_err(late)?
    }
}
