//! The steps that the driver takes. Each step can be taken again, and stores its own event.

mod access;
pub mod agent;
mod answers;
pub mod artifacts;
pub mod check;
mod clone;
mod environment;
mod git;
pub mod guest;
pub mod helper;
pub mod install;
mod interruption;
pub mod outage;
pub mod prepare;
pub mod retry;
pub mod save;
mod seal;

use paddock_protocol::SessionId;

use crate::{
    error::Result,
    platform::app::App,
    sessions::{self, policy::enforcement, settling},
};

/// Waits until the session runs, and its host enforces every request that has been made of the session.
async fn until_running(app: &App, session: SessionId) -> Result<sessions::StoredSession> {
    enforcement::enforced(app, &[session]).await?;
    settling::settle(app, session, paddock_protocol::api::SessionState::Running).await
}
