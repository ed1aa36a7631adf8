//! Cutting a run's session off from everything, before its work is saved.

use paddock_protocol::host_link::Goal;

use super::until_running;
use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{intent, settling},
    workflows::runs::{run::StoredRun, setback::unless_retriable},
};

/// Cuts the session off from everything, and takes it out of any pause. Returns why the session was left
/// without a running VM, if it was. A session that someone has stopped stays stopped.
pub async fn wake_sealed(app: &App, run: &StoredRun) -> Result<Result<(), String>> {
    let session = run.session()?;
    let mut locked = run.lock(&app.db).await?;
    let is_stopped = intent::lock(&mut locked.tx, session).await?.goal == Goal::Stopped;
    if !leaves_awake(run) {
        let goal = (!is_stopped).then_some(Goal::Running);
        // With a deadline, the host does not mistake the session for an ended run's and pause it as idle.
        let deadline = clock::now() + settling::SETTLE_LIMIT;
        let seal = locked.supervise(session, goal, |run| {
            run.is_sealed = true;
            run.deadline.get_or_insert(deadline);
        });
        if let Err(why) = unless_retriable(seal.await)? {
            return Ok(Err(why));
        }
        locked.run.attempt.sealed_at.get_or_insert(clock::now());
    }
    locked.commit().await?;
    match is_stopped {
        true => Ok(Err("its session is stopped".to_owned())),
        false => unless_retriable(until_running(app, session).await.map(drop)),
    }
}

pub fn leaves_awake(run: &StoredRun) -> bool {
    run.attempt.reopening.as_ref().is_some_and(|it| it.leaves_awake)
}
