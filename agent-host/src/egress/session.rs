//! One session, as shared by the session's tasks.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
};

use chrono::{DateTime, Utc};
use paddock_protocol::{SessionId, event::Detail, host_link::EventQuota, policy::Destination};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    bandwidth::Bandwidth, certificates::Certificates, ledger::Ledger, memory::Memory, names::Names,
    questions::Questions, rules::Rules, throttle::Throttle, upstream::Upstream,
};
use crate::{lock, platform::rate_limit::RateLimiter, spool::Spool};

pub struct Session {
    pub id: SessionId,
    pub rules: watch::Sender<Arc<Rules>>,
    pub names: Mutex<Names>,
    pub ledger: Ledger,
    pub questions: Questions,
    pub rate_limit: RateLimiter,
    pub throttle: Throttle,
    pub bandwidth: Arc<Bandwidth>,
    pub spool: Arc<Spool>,
    pub upstream: Arc<Upstream>,
    pub certificates: Arc<Certificates>,
    pub memory: Memory,
    pub ended: CancellationToken,
}

impl Session {
    pub fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    pub fn update_rules(&self, mut rules: Rules) {
        rules.keep_values_of(&self.rules());
        self.bandwidth.set(rules.spec.policy.limits.bandwidth);
        self.throttle.set_quota(rules.spec.event_quota);
        self.rules.send_replace(Arc::new(rules));
        self.questions.follow(&self.rules());
    }

    /// What the guest means by an address: the name that the address stands for, or else the
    /// address itself.
    pub fn destination(&self, address: IpAddr) -> Destination {
        lock(&self.names).destination(address)
    }

    /// Waits until the session's rate and its quota allow `count` more events.
    pub async fn admit_events(&self, count: usize) {
        self.throttle.acquire().await;
        self.rate_limit.acquire(count).await;
    }

    pub fn record(&self, detail: Detail) {
        self.record_at(Utc::now(), detail);
    }

    pub fn record_at(&self, time: DateTime<Utc>, detail: Detail) {
        self.throttle.charge(EventQuota::cost(&detail));
        self.spool.record_at(self.id, time, detail);
    }

    /// Runs a task until the session is detached.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(
            self.memory.account.charge(self.ended.clone().run_until_cancelled_owned(task)),
        );
    }
}
