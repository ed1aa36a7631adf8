//! What the routes that reach into a session share.

use std::{collections::HashMap, sync::Arc};

use axum::{extract::FromRequestParts, http::request::Parts};
use paddock_protocol::{
    event::{self, Detail},
    guest::{Channel, Target},
};

use super::extract::Path;
use crate::{
    error::{Error, Result},
    identity::{authorization::Action, caller::Caller},
    platform::app::App,
    sessions::{
        self, StoredSession,
        guest::{Attachment, abridged},
    },
    trail,
};

/// A caller who may use the session that the path names.
#[derive(Clone)]
pub struct InSession {
    pub app: Arc<App>,
    pub caller: Caller,
    pub stored: StoredSession,
}

impl FromRequestParts<Arc<App>> for InSession {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let caller = Caller::from_request_parts(parts, app).await?;
        let Path(named): Path<HashMap<String, String>> =
            Path::from_request_parts(parts, app).await?;
        let reference = named.get("session").map_or("", String::as_str);
        let stored =
            sessions::find(&app.db, &caller.user, reference, |it| Action::Use(it.team)).await?;
        Ok(Self { app: app.clone(), caller, stored })
    }
}

impl InSession {
    /// Records `action` in the trail, and then attaches to `target`.
    pub async fn open(&self, action: &str, detail: &str, target: Target) -> Result<Attachment> {
        let action =
            event::Action::new(&self.caller.user.name, action, Some(abridged(detail.as_bytes())));
        trail::record_now(&self.app.db, self.stored.session.id, Detail::Api(action)).await?;
        Ok(self.open_unrecorded(target))
    }

    /// Attaches to `target` with no record in the trail. For a request that changes nothing, and takes
    /// nothing out.
    pub fn open_unrecorded(&self, target: Target) -> Attachment {
        Attachment::start(
            self.app.clone(),
            self.caller.user.name.clone(),
            self.stored.clone(),
            target,
            Channel::default(),
        )
    }

    /// Runs `work` for as long as the caller keeps their key and their role.
    pub async fn while_allowed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            done = work => done,
            refusal = sessions::until_revoked(&self.app, &self.caller, self.stored.session.id) => Err(refusal),
        }
    }
}
