//! Settling a question: by a person's answer, or because nobody needs to answer any more.

use paddock_protocol::{
    SessionId,
    api::{Approval, ApprovalState, Approve, Refuse, User},
    host_link::Goal,
    policy::{Decision, Denial, Policy},
};
use sqlx::{PgConnection, PgPool, Postgres, Transaction};

use super::{
    held_keys, list,
    store::{self, Settlement, StoredApproval},
};
use crate::{
    catalog::amendment,
    error::{ApprovalError, Error, Result},
    identity::authorization,
    platform::{
        app::App,
        changes::{Change, announce},
        clock,
        outbound::blocked_rules,
    },
    sessions::{StoredSession, intent},
};

const MAX_REASON_BYTES: usize = 1000;

/// A question that waits, under its session's lock.
struct Pending {
    tx: Transaction<'static, Postgres>,
    approval: StoredApproval,
    stored: StoredSession,
}

pub async fn approve(
    app: &App,
    user: &User,
    reference: &str,
    request: Approve,
) -> Result<Approval> {
    let Pending { mut tx, approval, mut stored } = lock_pending(app, user, reference).await?;
    match with_blocks(&mut tx, &stored.policy).await?.decide_subject(&approval.subject) {
        Decision::Deny(denial @ Denial::Ceiling(_)) => {
            return Err(ApprovalError::AboveCeiling { denial: denial.to_string() }.into());
        }
        Decision::Deny(denial) => {
            return Err(ApprovalError::Denied { denial: denial.to_string() }.into());
        }
        Decision::Ask(_) | Decision::Allow(_) | Decision::Observe(_) => {}
    }
    let mut always = Vec::new();
    if request.always {
        for widening in stored.policy.standing_rules(&approval.subject) {
            always.push(widening.to_string());
            stored.access.overlay.widen(widening);
        }
        let saved = stored.access.save(&mut tx, stored.team, stored.session.id).await?;
        stored.policy = saved.unwrap_or(stored.policy);
        if stored.policy.decide_subject(&approval.subject).refuses(false) {
            return Err(ApprovalError::NoStandingRule.into());
        }
    }
    let yes =
        Settlement { state: ApprovalState::Approved, by: Some(&user.name), reason: None, always };
    Pending { tx, approval, stored }.settle(yes).await?;
    list::show(&app.db, user, reference).await
}

pub async fn refuse(app: &App, user: &User, reference: &str, request: Refuse) -> Result<Approval> {
    let words = Vec::from_iter(request.reason.iter().flat_map(|reason| reason.split_whitespace()));
    let reason = Some(words.join(" ")).filter(|reason| !reason.is_empty());
    if reason
        .as_ref()
        .is_some_and(|it| it.len() > MAX_REASON_BYTES || it.contains(char::is_control))
    {
        return Err(Error::invalid(format!(
            "a reason is at most {MAX_REASON_BYTES} bytes of plain text"
        )));
    }
    let no = Settlement {
        state: ApprovalState::Refused,
        by: Some(&user.name),
        reason,
        always: Vec::new(),
    };
    lock_pending(app, user, reference).await?.settle(no).await?;
    list::show(&app.db, user, reference).await
}

async fn lock_pending(app: &App, user: &User, reference: &str) -> Result<Pending> {
    let (found, stored) = list::find(&app.db, user, reference, StoredSession::control).await?;
    // A key that is limited to its own sessions is an agent's, wherever the key is kept.
    authorization::require_wider_than_own(user)?;
    held_keys::require_not_held(app, user, &stored).await?;
    let mut tx = app.db.begin().await?;
    amendment::lock_shared_for(&mut tx, found.session).await?;
    let stored = intent::lock(&mut tx, found.session).await?;
    let approval = store::load(&mut *tx, found.record.id).await?.unwrap_or(found);
    let outcome = match (approval.record.state, lapse(&approval, &stored)) {
        (ApprovalState::Pending, None) => return Ok(Pending { tx, approval, stored }),
        (ApprovalState::Pending, Some(state)) => paddock_protocol::api::wire_name(&state),
        _ => paddock_text::approval::answer(&approval.record),
    };
    Err(ApprovalError::Settled { outcome }.into())
}

impl Pending {
    async fn settle(mut self, settlement: Settlement<'_>) -> Result<()> {
        tell_host(&mut self.tx, &self.stored).await?;
        store::settle(&mut self.tx, &self.approval, settlement).await?;
        Ok(self.tx.commit().await?)
    }
}

/// Settles a session's questions that have expired, that nothing waits for any more, or that a change of policy
/// has decided.
pub async fn settle_overtaken(db: &PgPool, session: SessionId) -> Result<()> {
    let mut tx = db.begin().await?;
    let stored = intent::lock(&mut tx, session).await?;
    let policy = with_blocks(&mut tx, &stored.policy).await?;
    let mut settlements = Vec::new();
    for approval in store::open_of(&mut tx, session).await? {
        let (state, reason) =
            match (lapse(&approval, &stored), policy.decide_subject(&approval.subject)) {
                _ if approval.record.state != ApprovalState::Pending => continue,
                (Some(state), _) => (state, None),
                (None, Decision::Ask(_)) => continue,
                (None, Decision::Deny(denial)) => {
                    (ApprovalState::Refused, Some(denial.to_string()))
                }
                (None, Decision::Allow(_) | Decision::Observe(_)) => {
                    (ApprovalState::Approved, Some("the session's policy now allows it".to_owned()))
                }
            };
        settlements.push((approval, Settlement::by_nobody(state, reason)));
    }
    if !settlements.is_empty() {
        tell_host(&mut tx, &stored).await?;
    }
    for (approval, settlement) in settlements {
        store::settle(&mut tx, &approval, settlement).await?;
    }
    Ok(tx.commit().await?)
}

/// The state of a question that it is too late to answer.
fn lapse(approval: &StoredApproval, stored: &StoredSession) -> Option<ApprovalState> {
    if stored.goal == Goal::Deleted || stored.run.as_ref().is_some_and(|run| run.is_sealed) {
        Some(ApprovalState::Withdrawn)
    } else {
        (approval.expires_at <= clock::now()).then_some(ApprovalState::Expired)
    }
}

async fn with_blocks(tx: &mut PgConnection, policy: &Policy) -> Result<Policy> {
    Ok(Policy { blocked: blocked_rules(tx).await?, ..policy.clone() })
}

async fn tell_host(tx: &mut PgConnection, stored: &StoredSession) -> Result<()> {
    if stored.goal != Goal::Deleted {
        intent::revise(tx, stored, stored.goal, false).await?;
    }
    announce(tx, Change::Approvals).await
}
