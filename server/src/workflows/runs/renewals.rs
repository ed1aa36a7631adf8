//! What a run's trail says of its secrets' renewals.

use sqlx::PgExecutor;

use super::run::StoredRun;
use crate::{error::Result, workflows::renewal};

/// The latest failure to renew one of the secrets of the run's session.
pub async fn failure(db: impl PgExecutor<'_>, run: &StoredRun) -> Result<Option<String>> {
    let failure = sqlx::query_scalar!(
        "select detail ->> 'detail' from events where session_id = $1 and kind = 'api' and detail ->> 'action' = $2
         order by time desc limit 1",
        run.session.map(|session| session.0),
        renewal::FAILED,
    );
    Ok(failure.fetch_optional(db).await?.flatten())
}
