//! `paddock tell`: storing an instruction for a run's agent. The run's driver delivers it.

use paddock_protocol::{
    RunId,
    api::{RunState, TellRun, User},
};
use sqlx::PgPool;

use super::{continuation, instructions::Instruction, locked::Locked, run};
use crate::error::{Error, Result, RunError};

const MAX_INSTRUCTIONS: usize = 50;

pub async fn tell(db: &PgPool, user: &User, id: RunId, request: TellRun) -> Result<()> {
    request.check().map_err(Error::invalid)?;
    continuation::require_may_direct(db, user, &run::load(db, id).await?).await?;
    let mut locked = Locked::take(db, id).await?;
    let run = &mut locked.run;
    let name = &run.name;
    let refuse = |why: String| Err(RunError::NotAtWork(why).into());
    if run.profile().is_none() {
        return refuse(format!("{name} runs a plain command, so it has no agent to tell"));
    } else if run.state == RunState::Ended {
        return refuse(format!("{name} has ended. Use `paddock continue {name} --prompt TEXT`"));
    } else if run.state > RunState::Running || run.attempt.stop.is_some() {
        return refuse(format!(
            "the agent of {name} has stopped, and its work is being saved and checked. Try again if another \
             attempt starts, or else use `paddock continue {name} --prompt TEXT`"
        ));
    } else if run.attempt.instructions.all.len() >= MAX_INSTRUCTIONS {
        return Err(Error::invalid(format!(
            "one attempt takes at most {MAX_INSTRUCTIONS} instructions"
        )));
    }
    run.attempt.instructions.all.push(Instruction::FromPerson(request.text.clone()));
    locked.record(&user.name, "run.tell", request.text).await?;
    locked.commit().await
}
