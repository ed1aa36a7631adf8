//! An agent and the answers to its questions. An agent that tries its request again meets with the answer by itself.
//! Any other is told, by an [instruction](crate::workflows::runs::instructions).

use std::time::Duration;

use paddock_protocol::api::{ApprovalState, SessionState};

use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{
        self,
        approvals::store::{self, StoredApproval},
        intent,
        policy::enforcement,
    },
    workflows::runs::{instructions::Instruction, run::StoredRun},
};

const POLL: Duration = Duration::from_secs(1);
/// How long an agent that is at work gets to try again by itself.
const RETRY_PATIENCE: Duration = Duration::from_secs(30);

/// The present attempt's questions that wait, or whose outcome the agent has neither met with nor been told.
async fn open(app: &App, run: &StoredRun) -> Result<Vec<StoredApproval>> {
    let mut open = store::open_of(&mut *app.db.acquire().await?, run.session()?).await?;
    open.retain(|it| {
        Some(it.record.asked_at) >= run.attempt.started_at
            && !run.attempt.instructions.has_answer(it.record.id)
    });
    Ok(open)
}

fn is_pending(approval: &StoredApproval) -> bool {
    approval.record.state == ApprovalState::Pending
}

/// Returns once the database has all that the host knows now. A host reports on each new generation.
async fn hear_from_host(app: &App, run: &StoredRun) -> Result<()> {
    let session = run.session()?;
    let mut tx = run.begin(&app.db).await?;
    let stored = intent::lock(&mut tx, session).await?;
    intent::revise(&mut tx, &stored, stored.goal, false).await?;
    tx.commit().await?;
    enforcement::enforced(app, &[session]).await
}

/// Returns whether an agent that is at work has let an answer lie for so long that it should be interrupted.
pub async fn is_ignored(app: &App, run: &StoredRun) -> Result<bool> {
    let untold = async || -> Result<Vec<_>> {
        let open = open(app, run).await?.into_iter().filter(|it| !is_pending(it));
        Ok(open.map(|it| it.record.id).collect())
    };
    let is_awake = async || -> Result<bool> {
        Ok(sessions::load(&app.db, run.session()?).await?.session.state == SessionState::Running)
    };
    let before = untold().await?;
    if before.is_empty() || !run.can_resume() || !is_awake().await? {
        return Ok(false);
    }
    clock::sleep(RETRY_PATIENCE).await;
    Ok(is_awake().await? && untold().await?.iter().any(|id| before.contains(id)))
}

/// For an agent that has exited. Its run is not over while a question waits, and its host puts it to sleep.
pub async fn await_all(app: &App, run: &StoredRun) -> Result<()> {
    if run.profile().is_none() || !sessions::load(&app.db, run.session()?).await?.policy.asks() {
        return Ok(());
    }
    hear_from_host(app, run).await?;
    while open(app, run).await?.iter().any(is_pending) {
        clock::sleep(POLL).await;
    }
    Ok(())
}

/// Makes an instruction of each answer that the agent does not know. An instruction that waits for the agent's next
/// launch is worded anew, since the agent may have made its request just before it was interrupted.
pub async fn tell(app: &App, run: &StoredRun) -> Result<()> {
    let now = run.refreshed(&app.db).await?;
    let mut ids = Vec::from_iter(open(app, &now).await?.iter().map(|it| it.record.id.0));
    ids.extend(now.attempt.instructions.pending().iter().filter_map(
        |instruction| match instruction {
            Instruction::Answer { id, .. } => Some(id.0),
            Instruction::FromPerson(_) | Instruction::WrapUp(_) => None,
        },
    ));
    if ids.is_empty() || run.profile().is_none() {
        return Ok(());
    }
    hear_from_host(app, run).await?;
    let mut answered = store::load_many(&app.db, &ids).await?;
    answered.retain(|it| {
        !is_pending(it) && (!it.is_delivered || now.attempt.instructions.has_answer(it.record.id))
    });
    let note = |run: &mut StoredRun| {
        answered.iter().for_each(|it| run.attempt.instructions.set_answer(it.record.id, words(it)))
    };
    run.update(&app.db, note).await
}

fn words(approval: &StoredApproval) -> String {
    let request = format!(
        "Your request needed a person's approval: {}.",
        paddock_text::approval::what(&approval.subject)
    );
    match approval.objection() {
        Some(objection) => format!("{request} It was not made: {objection}."),
        None if approval.is_delivered => {
            format!("{request} It was approved, and has been made. Do not make it again.")
        }
        None => format!(
            "{request} It has now been approved, but has not been made yet. Try again now, with exactly the same \
             request, and then carry on with your task."
        ),
    }
}
