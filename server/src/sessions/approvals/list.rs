//! Approvals as people see them. Whoever may see a session may see its approvals.

use paddock_protocol::{
    ApprovalId, SessionId,
    api::{Approval, ApprovalState, User},
    event::Exec,
    text::quoted,
};
use sqlx::PgPool;
use uuid::Uuid;

use super::store::{self, StoredApproval};
use crate::{
    error::{ApprovalError, Error, Result},
    identity::{
        authorization::{self, Action},
        visibility::Visibility,
    },
    sessions::{self, StoredSession, lookup},
};

/// Which approvals to list.
#[derive(Default)]
pub struct Filter {
    pub session: Option<SessionId>,
    pub with_answered: bool,
    pub before: Option<Uuid>,
}

/// Newest first.
pub async fn list(db: &PgPool, user: &User, filter: Filter, limit: i64) -> Result<Vec<Approval>> {
    let visibility = Visibility::of(user);
    let ids = sqlx::query_scalar!(
        "select a.id from approvals a join sessions s on s.id = a.session_id
         where ($1 or a.state = 'pending') and ($2::uuid is null or s.id = $2) and ($3::uuid is null or a.id < $3)
           and ($4::uuid[] is null or s.team_id = any($4)) and ($5::uuid is null or s.key_id = $5)
           and not is_hidden(s.private, s.owner_id, s.team_id, $6, $7)
         order by a.id desc limit $8",
        filter.with_answered,
        filter.session.map(|session| session.0),
        filter.before,
        visibility.teams.as_deref(),
        visibility.only_key,
        visibility.viewer,
        &visibility.limited_teams,
        limit,
    );
    let mut approvals = Vec::new();
    for approval in store::load_many(db, &ids.fetch_all(db).await?).await?.into_iter().rev() {
        let stored = sessions::load(db, approval.session).await?;
        approvals.push(describe(db, user, approval, &stored).await?);
    }
    Ok(approvals)
}

/// Returns the approval if the user may do `action` to its session.
pub async fn find(
    db: &PgPool,
    user: &User,
    reference: &str,
    action: fn(&StoredSession) -> Action,
) -> Result<(StoredApproval, StoredSession)> {
    let missing = || Error::from(ApprovalError::NotFound { reference: quoted(reference) });
    let id: ApprovalId = reference.trim().parse().map_err(|_| missing())?;
    let approval = store::load(db, id).await?.ok_or_else(missing)?;
    let found = lookup::find(db, user, &approval.session.to_string(), action).await;
    Ok((approval, found.map_err(|error| if error.is_not_found() { missing() } else { error })?))
}

pub async fn show(db: &PgPool, user: &User, reference: &str) -> Result<Approval> {
    let (approval, stored) = find(db, user, reference, |it| Action::View(it.team)).await?;
    describe(db, user, approval, &stored).await
}

async fn describe(
    db: &PgPool,
    user: &User,
    approval: StoredApproval,
    stored: &StoredSession,
) -> Result<Approval> {
    let claimed_command = claimed_command(db, &approval).await?;
    let StoredApproval { record, subject, rule, expires_at, is_delivered, .. } = approval;
    let always = match record.state {
        ApprovalState::Pending => {
            stored.policy.standing_rules(&subject).iter().map(ToString::to_string).collect()
        }
        _ => record.always,
    };
    Ok(Approval {
        id: record.id,
        session: stored.session.name.clone(),
        session_id: stored.session.id,
        team: stored.session.team.clone(),
        owner: stored.session.owner.clone(),
        destination: subject.destination.clone(),
        what: paddock_text::approval::what(&subject),
        subject,
        fingerprint: record.fingerprint,
        rule,
        claimed_command,
        state: record.state,
        asked_at: record.asked_at,
        expires_at,
        answered_by: record.answered_by,
        answered_at: record.answered_at,
        reason: record.reason,
        always,
        delivered: is_delivered,
        may_answer: authorization::authorize(user, stored.control()).is_ok()
            && authorization::require_wider_than_own(user).is_ok(),
    })
}

/// The command of the last process that the guest says has connected to the destination before the question.
async fn claimed_command(db: &PgPool, approval: &StoredApproval) -> Result<Option<String>> {
    let claim = sqlx::query!(
        r#"select c.detail ->> 'exe' as exe, (
               select detail from events where session_id = $1 and kind = 'exec' and time <= c.time
                   and time > c.time - interval '1 day' and detail -> 'pid' = c.detail -> 'pid'
               order by time desc limit 1) as exec
           from events c
           where c.session_id = $1 and c.kind = 'socket' and c.detail ->> 'destination' = $2
             and c.detail ->> 'port' = $3
             and c.time between $4::timestamptz - interval '1 day' and $4::timestamptz + interval '20 ms'
           order by c.time desc limit 1"#,
        approval.session.0,
        approval.subject.destination,
        approval.subject.port.to_string(),
        approval.record.asked_at,
    );
    let Some(claim) = claim.fetch_optional(db).await? else { return Ok(None) };
    let exec: Option<Exec> = claim.exec.map(serde_json::from_value).transpose()?;
    Ok(exec.as_ref().map(paddock_text::event::describe_exec).or(claim.exe))
}
