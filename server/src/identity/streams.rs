//! Requests that take long: slow bodies, waits for news, and downloads. Each request ends when its caller
//! loses a right.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use paddock_protocol::api::{Role, User};
use sqlx::PgPool;

use super::caller::{Caller, until_refused};
use crate::{
    error::{AccessError, Error, Result},
    platform::{app::App, changes::Change, clock},
};

/// How long an authentication is taken to be current.
const FRESH_FOR: Duration = Duration::from_millis(100);

/// A request's caller, kept for a second check. The caller is known from the request's head, and could hold
/// the body back until they have been removed.
#[derive(Clone)]
pub struct Authentication {
    caller: Caller,
    db: PgPool,
    time: DateTime<Utc>,
}

impl Authentication {
    pub fn new(caller: Caller, db: PgPool) -> Self {
        Self { caller, db, time: clock::now() }
    }

    pub async fn confirm_if_stale(&self) -> Result<()> {
        let is_fresh = (clock::now() - self.time).to_std().is_ok_and(|age| age < FRESH_FOR);
        if is_fresh { Ok(()) } else { self.caller.confirm(&self.db).await }
    }
}

impl Caller {
    /// Runs `work`, which waits for news, until the caller loses a right. The notice of a removal may come
    /// after the news, so the caller is checked once more when the news has been read.
    pub async fn while_entitled<T>(
        &self,
        app: &App,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            refusal = self.until_demoted(app) => Err(refusal),
            done = work => self.confirm(&app.db).await.and(done),
        }
    }

    /// Breaks a download off with an error when the caller loses a right.
    pub fn guard(
        self,
        app: Arc<App>,
        content: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> impl Stream<Item = Result<Bytes>> {
        // The check runs as a task, since a download is not polled while its reader is slow, and a query
        // that is left half done holds a connection.
        let watch = tokio::spawn(async move { self.until_demoted(&app).await });
        let refusal = tokio_util::task::AbortOnDropHandle::new(watch)
            .map(|ended| ended.unwrap_or_else(Error::internal));
        stream::try_unfold((content.boxed(), refusal), async |(mut content, mut refusal)| {
            let next = tokio::select! {
                biased;
                refusal = &mut refusal => Err(refusal),
                next = content.next() => next.transpose(),
            };
            Ok(next?.map(|bytes| (bytes, (content, refusal))))
        })
    }

    async fn until_demoted(&self, app: &App) -> Error {
        until_refused(app, |change| change == Change::Access, || self.confirm(&app.db)).await
    }

    async fn confirm(&self, db: &PgPool) -> Result<()> {
        match has_kept_rights(&self.user, &Self::with_key(db, self.key).await?.user) {
            true => Ok(()),
            false => Err(AccessError::RoleChanged.into()),
        }
    }
}

fn has_kept_rights(before: &User, now: &User) -> bool {
    let keeps_every_role = before.teams.iter().all(|old| {
        let new = now.teams.iter().find(|new| new.team_id == old.team_id);
        new.is_some_and(|new| new.role == old.role || new.role == Role::Owner)
    });
    now.admin || (!before.admin && keeps_every_role)
}
