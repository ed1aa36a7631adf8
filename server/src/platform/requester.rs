//! Who is behind the request or the SSH connection that the present task serves.
//!
//! The trail adds the requester's key and address to whatever is done in the requester's name, so no operation has
//! to pass them down. A task that is spawned for a request must [`inherit`] the requester.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

tokio::task_local! {
    static REQUESTER: Option<Arc<Requester>>;
}

pub struct Requester {
    pub address: IpAddr,
    pub forwarded_for: Option<IpAddr>,
    /// Set once a key has been recognised, even a key that is then refused.
    pub identity: OnceLock<Identity>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub user: String,
    pub key: Uuid,
}

/// A requester as it is stored, with work that a background job does later in the requester's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    address: IpAddr,
    forwarded_for: Option<IpAddr>,
    identity: Identity,
}

impl Saved {
    pub fn current() -> Option<Self> {
        let Requester { address, forwarded_for, identity } = &*current()?;
        Some(Self {
            address: *address,
            forwarded_for: *forwarded_for,
            identity: identity.get()?.clone(),
        })
    }

    pub fn restore(self) -> Arc<Requester> {
        let Self { address, forwarded_for, identity } = self;
        Arc::new(Requester { address, forwarded_for, identity: identity.into() })
    }
}

impl Requester {
    pub fn at(address: IpAddr, forwarded_for: Option<IpAddr>) -> Arc<Self> {
        Arc::new(Self { address, forwarded_for, identity: OnceLock::new() })
    }

    /// The best that is known of where the client is.
    pub fn client_address(&self) -> IpAddr {
        self.forwarded_for.unwrap_or(self.address)
    }
}

pub fn current() -> Option<Arc<Requester>> {
    REQUESTER.try_with(Clone::clone).ok().flatten()
}

pub fn scope<F: Future>(
    requester: Option<Arc<Requester>>,
    work: F,
) -> impl Future<Output = F::Output> + use<F> {
    REQUESTER.scope(requester, work)
}

pub fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> + use<F> {
    scope(current(), work)
}

/// Says whose key the request has. Returns the client's address, unless the key was known already.
pub fn identify(user: &str, key: Uuid) -> Option<IpAddr> {
    let requester = current()?;
    requester.identity.set(Identity { user: user.to_owned(), key }).ok()?;
    Some(requester.client_address())
}
