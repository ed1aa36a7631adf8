//! Requests that are under way, so that a change of policy can find the requests that are no longer
//! allowed.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use paddock_protocol::policy::{Destination, GitRequest, RefChange, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits::MAX_REQUESTS;
use crate::{
    egress::{error::ProxyError, rules::Rules},
    lock,
};

/// A request, for as long as its body or its response is still moving. Each stage notes what it has
/// let through.
pub struct InFlight {
    pub request: Request,
    pub secrets: OnceLock<Vec<String>>,
    pub has_foreign_credential: OnceLock<()>,
    /// The request waits for an approval, or has one.
    pub was_asked: OnceLock<()>,
    /// The request has had no yes so far. Cutting its connection would only keep the reason from the guest.
    pub is_held: AtomicBool,
    pub push: OnceLock<(GitRequest, Vec<(String, RefChange)>)>,
    pub addresses: Mutex<Vec<IpAddr>>,
    /// Where the request went instead, if its forge keeps LFS files elsewhere.
    pub lfs_store: Mutex<Option<(Destination, u16)>>,
    _permit: OwnedSemaphorePermit,
}

/// The requests of one connection.
#[derive(Default)]
pub struct InFlightRequests(Mutex<Vec<Weak<InFlight>>>);

impl InFlightRequests {
    pub fn start(
        &self,
        request: Request,
        permits: &Arc<Semaphore>,
    ) -> Result<Arc<InFlight>, ProxyError> {
        let busy = |_| {
            ProxyError::Refused(format!(
                "the session already has {MAX_REQUESTS} requests under way"
            ))
        };
        let in_flight = Arc::new(InFlight {
            request,
            secrets: OnceLock::new(),
            has_foreign_credential: OnceLock::new(),
            push: OnceLock::new(),
            was_asked: OnceLock::new(),
            is_held: AtomicBool::new(false),
            addresses: Mutex::default(),
            lfs_store: Mutex::default(),
            _permit: permits.clone().try_acquire_owned().map_err(busy)?,
        });
        let mut requests = lock(&self.0);
        requests.retain(|in_flight| in_flight.strong_count() > 0);
        requests.push(Arc::downgrade(&in_flight));
        Ok(in_flight)
    }

    pub fn any_withdrawn(&self, rules: &Rules) -> bool {
        lock(&self.0)
            .iter()
            .filter_map(Weak::upgrade)
            .any(|in_flight| !in_flight.is_held.load(SeqCst) && in_flight.is_withdrawn(rules))
    }
}

impl InFlight {
    pub fn is_withdrawn(&self, rules: &Rules) -> bool {
        let policy = &rules.spec.policy;
        let request = &self.request;
        let was_asked = self.was_asked.get().is_some();
        let is_granted = |name: &String| {
            rules.bindings(&request.destination, request.port).any(|binding| binding.name == *name)
        };
        let is_push_refused = |(git, refs): &(GitRequest, Vec<(String, RefChange)>)| {
            let decide =
                |(name, change): &(String, _)| policy.decide_ref(request, git, name, *change);
            refs.iter().map(decide).any(|decision| decision.refuses(was_asked))
        };
        let is_store_refused = |(store, port): &(Destination, u16)| {
            policy.decide_lfs_store(store, *port).enforce().is_err()
        };
        policy.decide_request(request).refuses(was_asked)
            || lock(&self.lfs_store).as_ref().is_some_and(is_store_refused)
            || !self.secrets.get().into_iter().flatten().all(is_granted)
            || (self.secrets.get().is_some_and(|used| !used.is_empty())
                && policy.is_anonymous(request))
            || (self.has_foreign_credential.get().is_some()
                && policy.decide_foreign_credential(request).enforce().is_err())
            || self.push.get().is_some_and(is_push_refused)
            || rules.check_addresses(&lock(&self.addresses), request.port).is_err()
    }
}
