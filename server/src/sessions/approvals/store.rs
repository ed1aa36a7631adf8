//! The `approvals` table. Each change is recorded in the trail, in the same transaction.

use std::collections::HashMap;

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    ApprovalId, SessionId,
    api::{ApprovalRecord, ApprovalState, wire_name},
    approval::{Answer, Delivery, Question, Ruling, UNANSWERED},
    event::{Action, ApprovalEvent, Detail},
    policy::Subject,
};
use sqlx::{PgConnection, PgExecutor, PgPool};
use uuid::Uuid;

use crate::{
    error::Result,
    platform::{
        database,
        sql_enum::{Sql, SqlEnum},
    },
    trail,
};

/// The actor of what a guest does.
const SESSION: &str = "(session)";
/// A guest whose questions expire quickly could otherwise fill the table.
const MAX_PER_DAY: i64 = 1000;
/// How long a yes waits to be used. A run may find its host away, or its provider out.
const YES_LIFETIME: TimeDelta = TimeDelta::hours(24);
/// How long the same request is refused without a new question.
const NO_LIFETIME: TimeDelta = TimeDelta::hours(1);
/// For each session, in its intent.
const MAX_ANSWERS: i64 = 64;

#[derive(Clone)]
pub struct StoredApproval {
    pub record: ApprovalRecord,
    pub session: SessionId,
    pub subject: Subject,
    pub rule: String,
    pub expires_at: DateTime<Utc>,
    pub is_delivered: bool,
}

/// How a question leaves `pending`.
pub struct Settlement<'a> {
    pub state: ApprovalState,
    /// `None` if no person has answered.
    pub by: Option<&'a str>,
    pub reason: Option<String>,
    pub always: Vec<String>,
}

impl SqlEnum for ApprovalState {
    const SQL_TYPE: &str = "approval_state";
}

impl Settlement<'_> {
    pub fn by_nobody(state: ApprovalState, reason: Option<String>) -> Self {
        Self { state, by: None, reason, always: Vec::new() }
    }
}

impl StoredApproval {
    /// What the guest is told of a request that may not be made.
    pub fn objection(&self) -> Option<String> {
        let ApprovalRecord { state, answered_by, reason, .. } = &self.record;
        match (state, answered_by, reason) {
            (ApprovalState::Refused, Some(person), Some(reason)) => {
                Some(format!("{person} has refused it, and says: {}", reason.trim_end_matches('.')))
            }
            (ApprovalState::Refused, Some(person), None) => Some(format!(
                "{person} has refused it. Do not try it again, and carry on without it"
            )),
            (ApprovalState::Refused, None, reason) => reason.clone(),
            (ApprovalState::Expired, ..) => Some(UNANSWERED.to_owned()),
            (ApprovalState::Pending | ApprovalState::Approved | ApprovalState::Withdrawn, ..) => {
                None
            }
        }
    }

    fn answer(&self) -> Option<Answer> {
        let ApprovalRecord { id, fingerprint, state, answered_at, .. } = self.record.clone();
        let (ruling, lifetime) = match (state, self.objection()) {
            (ApprovalState::Approved, _) if !self.is_delivered => (Ruling::Yes, YES_LIFETIME),
            (_, Some(objection)) => (Ruling::No(objection), NO_LIFETIME),
            (_, None) => (Ruling::Withdrawn, TimeDelta::zero()),
        };
        Some(Answer {
            id,
            fingerprint,
            target: self.subject.target(),
            ruling,
            until: answered_at? + lifetime,
        })
    }

    async fn note_in_trail(
        &self,
        tx: &mut PgConnection,
        actor: &str,
        action: &str,
        detail: Option<String>,
    ) -> Result<()> {
        let ApprovalRecord { id, what, fingerprint, .. } = self.record.clone();
        let Subject { destination, port, .. } = self.subject.clone();
        let action = Action::new(actor, action, detail);
        let event = ApprovalEvent { id, action, destination, port, what, fingerprint };
        trail::record(tx, self.session, Detail::Approval(event)).await
    }
}

/// Oldest first.
pub async fn load_many(db: impl PgExecutor<'_>, ids: &[Uuid]) -> Result<Vec<StoredApproval>> {
    let rows = sqlx::query!(
        r#"select id, session_id, fingerprint, subject, what, rule, asked_at, expires_at,
                  state as "state: Sql<ApprovalState>", answered_by, answered_at, reason, always, is_delivered
           from approvals where id = any($1) order by id"#,
        ids
    );
    let stored = rows.fetch_all(db).await?.into_iter().map(|row| {
        let record = ApprovalRecord {
            id: row.id.into(),
            what: row.what,
            fingerprint: row.fingerprint,
            state: row.state.0,
            asked_at: row.asked_at,
            answered_by: row.answered_by,
            answered_at: row.answered_at,
            reason: row.reason,
            always: row.always,
            used: row.is_delivered && row.state.0 == ApprovalState::Approved,
        };
        Ok(StoredApproval {
            record,
            session: row.session_id.into(),
            subject: serde_json::from_value(row.subject)?,
            rule: row.rule,
            expires_at: row.expires_at,
            is_delivered: row.is_delivered,
        })
    });
    stored.collect()
}

pub async fn load(db: impl PgExecutor<'_>, id: ApprovalId) -> Result<Option<StoredApproval>> {
    Ok(load_many(db, &[id.0]).await?.pop())
}

/// A session's approvals that wait, or whose outcome the guest has not met with. Oldest first.
pub async fn open_of(tx: &mut PgConnection, session: SessionId) -> Result<Vec<StoredApproval>> {
    let ids = sqlx::query_scalar!(
        "select id from approvals where session_id = $1 and state <> 'withdrawn' and not is_delivered
         order by state = 'pending' desc, id desc limit $2",
        session.0,
        MAX_ANSWERS,
    );
    let ids = ids.fetch_all(&mut *tx).await?;
    load_many(tx, &ids).await
}

/// All of a session's approvals, oldest first.
pub async fn records_of(db: &PgPool, session: SessionId) -> Result<Vec<ApprovalRecord>> {
    let ids = sqlx::query_scalar!("select id from approvals where session_id = $1", session.0);
    let mut records = Vec::new();
    // Each subject may be large, and none is kept.
    for ids in ids.fetch_all(db).await?.chunks(MAX_ANSWERS as usize) {
        records.extend(load_many(db, ids).await?.into_iter().map(|stored| stored.record));
    }
    records.sort_by_key(|record| record.id);
    Ok(records)
}

/// The answers that these sessions' hosts need, newest first: those that still stand, and those that a host awaits.
pub async fn answers_for(
    db: &PgPool,
    sessions: &[Uuid],
) -> Result<HashMap<SessionId, Vec<Answer>>> {
    let mut answers = HashMap::<SessionId, Vec<Answer>>::new();
    if sessions.is_empty() {
        return Ok(answers);
    }
    let ids = sqlx::query_scalar!(
        r#"select a.id as "id!" from session_facts f, lateral (
               select id from approvals where session_id = f.session_id and state <> 'pending' and (
                   fingerprint = any(f.awaited) or case state
                       when 'approved' then not is_delivered and answered_at > $2 else answered_at > $3 end)
               order by answered_at desc limit $4
           ) a where f.session_id = any($1)"#,
        sessions,
        crate::platform::clock::now() - YES_LIFETIME,
        crate::platform::clock::now() - NO_LIFETIME,
        MAX_ANSWERS,
    );
    for stored in load_many(db, &ids.fetch_all(db).await?).await?.iter().rev() {
        answers.entry(stored.session).or_default().extend(stored.answer());
    }
    Ok(answers)
}

/// `None` if the question is known, is a repeat of one that waits, or is past the day's limit.
pub async fn insert(
    tx: &mut PgConnection,
    session: SessionId,
    question: &Question,
) -> Result<Option<StoredApproval>> {
    let inserted = sqlx::query!(
        "insert into approvals (id, session_id, fingerprint, subject, what, rule, asked_at, expires_at)
         select $1, $2, $3, $4, $5, $6, $7, $8
         where (select count(*) from approvals where session_id = $2 and asked_at > now() - interval '1 day') < $9
         on conflict do nothing",
        question.id.0,
        session.0,
        question.fingerprint,
        database::without_nul(&question.subject)?,
        paddock_text::approval::what_for_record(&question.subject),
        question.rule,
        question.asked_at,
        question.expires_at,
        MAX_PER_DAY,
    );
    if inserted.execute(&mut *tx).await?.rows_affected() == 0 {
        return Ok(None);
    }
    let Some(stored) = load(&mut *tx, question.id).await? else { return Ok(None) };
    stored
        .note_in_trail(tx, SESSION, "requested", Some(format!("by the rule {}", stored.rule)))
        .await?;
    Ok(Some(stored))
}

/// The caller has read `pending` under its session's lock.
pub async fn settle(
    tx: &mut PgConnection,
    pending: &StoredApproval,
    settlement: Settlement<'_>,
) -> Result<()> {
    let Settlement { state, by, reason, always } = settlement;
    sqlx::query!(
        "update approvals set state = $2, answered_by = $3, answered_at = now(), reason = $4, always = $5
         where id = $1",
        pending.record.id.0,
        Sql(state) as _,
        by,
        reason,
        &always,
    )
    .execute(&mut *tx)
    .await?;
    let added =
        (!always.is_empty()).then(|| format!("always, by allowing {}", always.join(" and ")));
    let actor = by.unwrap_or(crate::identity::principal::SYSTEM_NAME);
    pending.note_in_trail(tx, actor, &wire_name(&state), reason.or(added)).await
}

/// Takes in which outcomes a session's guest has met with. A guest that was told of a timeout has not used a late yes.
pub async fn note_deliveries(
    tx: &mut PgConnection,
    session: SessionId,
    deliveries: &[Delivery],
) -> Result<()> {
    let ids = |went_through: bool| {
        Vec::from_iter(
            deliveries.iter().filter(|it| it.went_through == went_through).map(|it| it.id.0),
        )
    };
    let delivered = sqlx::query_scalar!(
        "update approvals set is_delivered = true
         where session_id = $1 and not is_delivered and state <> 'pending'
           and id = any(case when state = 'approved' then $2::uuid[] else $3::uuid[] end)
         returning id",
        session.0,
        &ids(true),
        &ids(false),
    );
    let delivered = delivered.fetch_all(&mut *tx).await?;
    for stored in load_many(&mut *tx, &delivered).await?.iter().filter(|it| it.record.used) {
        stored.note_in_trail(tx, SESSION, "used", None).await?;
    }
    Ok(())
}

/// Removes the approvals of deleted sessions, unless a run's report still lists them. The trail keeps its events.
pub async fn prune(db: impl PgExecutor<'_>) -> Result<()> {
    sqlx::query!(
        "delete from approvals a using sessions s
         where s.id = a.session_id and s.goal = 'deleted' and a.state <> 'pending'
           and not exists (select from runs where session_id = s.id)"
    )
    .execute(db)
    .await?;
    Ok(())
}
