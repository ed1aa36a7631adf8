//! An investigator's copy of a session in quarantine. The session itself is not woken. The copy is private, is told
//! of no policy or secret, and cannot be copied further.

use paddock_protocol::{
    SessionId, SnapshotId,
    api::{CopyEvidence, Rank, User},
    host_link::RestoreMode,
};

use super::quarantine::require_rank;
use crate::{
    catalog::amendment,
    error::{ContainmentError, Error, Result},
    identity::principal::Principal,
    platform::{app::App, sql_enum::Sql},
    sessions::{
        admission, create,
        draft::{Draft, SessionKind, Settings},
        intent, lookup,
        names::generate_name,
        snapshots,
        store::{restores, snapshots::Purpose},
        stored::StoredSession,
        volumes,
    },
};

/// Orders the copy, and the snapshot that the copy starts from.
pub async fn copy(
    app: &App,
    user: &User,
    reference: &str,
    request: CopyEvidence,
) -> Result<(SnapshotId, SessionId)> {
    let original =
        lookup::find_despite_quarantine(&app.db, user, reference, StoredSession::control).await?;
    let id = original.session.id;
    require_investigator(app, user, &original).await.map_err(|error| error.concerning(id))?;
    let name = request
        .name
        .map_or_else(|| generate_name("evidence").parse(), Ok)
        .map_err(Error::internal)?;
    if request.disk_only {
        let as_evidence = |draft: &mut Draft| {
            draft.settings.private = true;
            draft.settings.evidence_of = Some(id);
        };
        return create::rescue_with(
            app,
            &Principal::Person(user.clone()),
            id,
            Some(name),
            as_evidence,
        )
        .await;
    }
    create::check_name(&name)?;
    let mut tx = app.db.begin().await?;
    amendment::lock_shared_for(&mut tx, id).await?;
    let original = intent::lock(&mut tx, id).await?;
    let snapshot = snapshots::order(&mut tx, &original, user.id, "evidence", Purpose::Fork).await?;
    let draft = Draft {
        team: original.team,
        owner: user.id,
        name: name.to_string(),
        origin: original.origin_at(snapshot)?,
        size: original.session.size,
        kind: SessionKind::Copy,
        settings: Settings {
            private: true,
            evidence_of: Some(id),
            volumes: volumes::private_copies(&original.session.volumes),
            ..Settings::default()
        },
    };
    let copy = admission::admit(&mut tx, &draft).await?;
    restores::order(&mut tx, copy, snapshot, RestoreMode::Whole).await?;
    let into = format!("into {name}, {copy}");
    let from = format!("as evidence of {}, {id}", original.session.name);
    intent::record(&mut tx, &user.name, id, "quarantine.copy", Some(into)).await?;
    intent::record(&mut tx, &user.name, copy, "session.create", Some(from)).await?;
    tx.commit().await?;
    Ok((snapshot, copy))
}

/// An investigator is whoever could lift every quarantine that covers the session.
async fn require_investigator(app: &App, user: &User, stored: &StoredSession) -> Result<()> {
    let covering = sqlx::query!(
        r#"select q.rank as "rank: Sql<Rank>", q.notice, q.user_id = $2 and q.actor_id <> $2 as is_of_caller
           from quarantined_sessions join quarantines q on q.id = quarantine_id
           where quarantined_sessions.session_id = $1"#,
        stored.session.id.0,
        user.id.0,
    );
    let covering = covering.fetch_all(&app.db).await?;
    if covering.is_empty() {
        return Err(ContainmentError::NotQuarantined { name: stored.session.name.clone() }.into());
    }
    covering.iter().try_for_each(|quarantine| {
        require_rank(user, Some(stored.team), quarantine.rank.0, &quarantine.notice)?;
        ContainmentError::unless_free(
            quarantine.is_of_caller.filter(|it| *it).map(|_| &*quarantine.notice),
        )
    })
}
