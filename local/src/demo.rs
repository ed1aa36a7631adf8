//! The session `demo`, in which `up` runs a command to show that everything works.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Progress},
    ssh::Gateway,
};
use paddock_protocol::api::{CreateSession, ProblemCode, Session, SessionState};

pub const DEMO: &str = "demo";
const DEMO_COMMAND: &str =
    r#"echo "Hello from $(hostname), a Firecracker VM running Linux $(uname -r)""#;

pub async fn run(client: &Client, gateway: &Gateway, host: &str) -> Result<()> {
    let name = format!("{DEMO}.default");
    let existing = match client.get::<Session>(&["sessions", &name]).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => None,
        found => Some(found?)
            .filter(|demo| !matches!(demo.state, SessionState::Deleting | SessionState::Deleted)),
    };
    if let Some(demo) = existing.as_ref().filter(|demo| demo.host != host && !demo.host_online) {
        output::note(&format!(
            "{DEMO} is on the host {}, which is offline. `paddock rm {DEMO}` frees the name.",
            demo.host
        ));
        return Ok(());
    }
    if existing.as_ref().is_some_and(|demo| demo.state == SessionState::Stopped) {
        output::note(&format!("{DEMO} is stopped. `paddock start {DEMO}` boots it."));
        return Ok(());
    }
    if existing.is_none() {
        let request = CreateSession {
            name: Some(DEMO.parse()?),
            team: Some("default".parse()?),
            ..Default::default()
        };
        client.create_session(&request).await?;
    }
    let mut ssh = gateway.ssh(&name);
    ssh.arg(DEMO_COMMAND).stdin(Stdio::null());
    let title = format!("Running a command over SSH in {DEMO}");
    let run = async {
        let run = tokio::process::Command::from(ssh).output().await.context("cannot run ssh")?;
        ensure!(
            run.status.success(),
            "ssh failed: {}",
            String::from_utf8_lossy(&run.stderr).trim()
        );
        Ok(run.stdout)
    };
    String::from_utf8_lossy(&Progress::around(title, run).await?).lines().for_each(output::line);
    Ok(())
}
