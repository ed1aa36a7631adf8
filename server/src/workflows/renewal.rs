//! Keeps a valid token with every session that is awake and holds a secret that renews itself.

use std::sync::Arc;

use paddock_protocol::{
    event::{Action, Detail},
    secret::Binding,
};
use serde_json::json;
use sqlx::PgPool;
use uuid::Uuid;

use crate::{
    catalog::secrets::tokens,
    error::{Error, Result},
    identity::principal::SYSTEM_NAME,
    platform::{
        app::App,
        leases::Fence,
        runner::{Round, failures},
    },
    sessions::intent,
    trail,
};

pub const JOB: &str = "renewing secrets";
/// The action in a session's trail.
pub const FAILED: &str = "secret.renewal_failed";

/// The lease and the job's failures go by this name.
fn subject(binding: &Binding) -> String {
    let repositories = binding.renewal.iter().flat_map(|renewal| &renewal.repositories);
    repositories
        .fold(format!("secret {} of version {}", binding.name, binding.version), |all, it| {
            all + " " + it
        })
}

pub async fn renew_due(round: Round) -> Result<()> {
    let due = sqlx::query_scalar!(
        r#"select distinct on (b ->> 'version', b #> '{renewal,repositories}') b as "binding!"
           from session_access a join sessions s on s.id = a.session_id join session_facts f on f.session_id = s.id,
                jsonb_array_elements(a.bindings) b
           where a.bindings @? '$[*].renewal' and b ? 'renewal' and s.goal = 'running' and holds_memory(s, f)
             and not exists (select from secret_tokens where secret_version = (b ->> 'version')::uuid
                             and repositories = b #> '{renewal,repositories}' and renew_at > now())"#
    );
    for binding in due.fetch_all(&round.app.db).await? {
        let binding: Binding = serde_json::from_value(binding)?;
        round.spawn(subject(&binding), binding, renew);
    }
    Ok(())
}

/// A second server that renews at the same time only gets one more valid token, so no write checks the lease.
async fn renew(app: Arc<App>, binding: Binding, _: Fence) -> Result<()> {
    let renewed = tokens::renew(&app, &binding).await;
    failures::record(&app.db, JOB, &subject(&binding), &renewed).await;
    tell_holders(&app.db, &binding, renewed.err()).await
}

/// Sends the token, or the failure, to every session that needs it. A session's trail is told of a failure once an hour.
async fn tell_holders(db: &PgPool, binding: &Binding, failure: Option<Error>) -> Result<()> {
    let repositories = binding.renewal.as_ref().map(|renewal| &renewal.repositories);
    let mut tx = db.begin().await?;
    let holders = sqlx::query!(
        r#"select s.id, exists (
                    select from events where session_id = s.id and kind = 'api' and detail ->> 'action' = $3
                    and time > now() - interval '1 hour') as "is_told!"
           from session_access a join sessions s on s.id = a.session_id join session_facts f on f.session_id = s.id
           where a.bindings @? '$[*].renewal' and s.goal = 'running' and holds_memory(s, f)
             and exists (select from jsonb_array_elements(a.bindings) b
                         where b ->> 'version' = $1 and b #> '{renewal,repositories}' = $2)
           order by s.id for no key update of s"#,
        binding.version.to_string(),
        json!(repositories),
        FAILED,
    );
    let holders = holders.fetch_all(&mut *tx).await?;
    intent::revise_all(&mut tx, &Vec::from_iter(holders.iter().map(|it| it.id)), &[]).await?;
    if let Some(failure) = failure {
        let untold: Vec<Uuid> = holders.iter().filter(|it| !it.is_told).map(|it| it.id).collect();
        let action = Action::new(SYSTEM_NAME, FAILED, Some(failure.to_string()));
        trail::record_for_all(&mut tx, &untold, Detail::Api(action)).await?;
    }
    Ok(tx.commit().await?)
}
