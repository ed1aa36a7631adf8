//! Moving the checkout and the install's folder, by `folders.sh`.

use bytes::Bytes;
use futures_util::{Stream, stream};
use paddock_protocol::guest::Process;

use crate::{
    error::Result,
    workflows::{
        runs::{run::REPO, steps::guest::Guest},
        shell::bash_script,
    },
};

fn action(name: &str) -> Process {
    bash_script(include_str!("folders.sh"), &[name, REPO])
}

/// For the files that an install has made with `sudo`.
fn as_root(name: &str) -> Process {
    Process { user: Some("root".to_owned()), ..action(name) }
}

pub async fn unpack(guest: &Guest<'_>, archive: impl Stream<Item = Result<Bytes>>) -> Result<()> {
    let done = guest.text(action("unpack"), archive).await;
    done.map(drop).map_err(|error| error.about("cannot unpack the install's files"))
}

/// Moves the checkout aside first.
pub async fn unpack_in_place(
    guest: &Guest<'_>,
    archive: impl Stream<Item = Result<Bytes>>,
) -> Result<()> {
    let done = guest.text(action("unpack_in_place"), archive).await;
    done.map(drop).map_err(|error| error.about("cannot move the checkout aside for the install"))
}

/// Leaves the checkout's path free for a clone.
pub async fn set_aside(guest: &Guest<'_>) -> Result<()> {
    let done = guest.text(as_root("set_aside"), stream::empty()).await;
    done.map(drop).map_err(|error| error.about("cannot move what the install made"))
}

/// Puts the checkout at its path, with all that the install has made beside its tracked files.
pub async fn merge(guest: &Guest<'_>) -> Result<()> {
    let done = guest.text(as_root("merge"), stream::empty()).await;
    done.map(drop)
        .map_err(|error| error.about("cannot move what the install made into the checkout"))
}
