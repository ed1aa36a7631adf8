//! Changing a person's git identity, also in the shells that they have open.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use paddock_protocol::{
    api::{CommitIdentity, SessionState, SetCommitIdentity, User},
    guest::{Command, Process, Target, Tool},
};
use serde::de::IgnoredAny;
use tokio::time::timeout;

use crate::{
    error::Result,
    identity::git,
    platform::app::App,
    sessions::{self, StoredSession, guest::Attachment},
};

const AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(5);

/// With no `change`, goes back to the account's name and address.
pub async fn set(
    app: &Arc<App>,
    user: &User,
    change: Option<SetCommitIdentity>,
) -> Result<CommitIdentity> {
    git::set(&app.db, user, change).await?;
    let own = sqlx::query_scalar!(
        "select id from sessions where owner_id = $1 and goal = 'running' and pool_id is null and not is_builder",
        user.id.0
    );
    let mut own = sessions::load_many(&app.db, &own.fetch_all(&app.db).await?).await?;
    own.retain(|stored| stored.session.state == SessionState::Running);
    let refreshed = stream::iter(own).for_each_concurrent(AT_ONCE, |it| refresh(app, user, it));
    // A session that is asleep or does not answer gets the identity with its next command.
    let _ = timeout(PATIENCE, refreshed).await;
    git::load(&app.db, user.id).await
}

/// Every process brings its guest the owner's identity, so any tool that changes nothing will do.
async fn refresh(app: &Arc<App>, user: &User, stored: StoredSession) {
    let process = Process { command: Command::Tool(Tool::Usage), ..Process::default() };
    let attachment =
        Attachment::unattended(app.clone(), user.name.clone(), stored, Target::Process(process));
    let _ = attachment.answer::<IgnoredAny>().await;
}
