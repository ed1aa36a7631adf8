//! Asking a forge, from the guest, why a repository could not be fetched.

use futures_util::stream;
use paddock_protocol::policy::RepoAddress;

use super::scripts;
use crate::{error::Result, workflows::runs::steps::guest::Guest};

pub enum Probe {
    Readable,
    Moved(RepoAddress),
    Unreadable,
}

pub async fn probe(guest: &Guest<'_>, address: &RepoAddress) -> Result<Probe> {
    Ok(match guest.text(scripts::probe(address), stream::empty()).await?.trim() {
        "readable" => Probe::Readable,
        location => address.moved_to(location).map_or(Probe::Unreadable, Probe::Moved),
    })
}
