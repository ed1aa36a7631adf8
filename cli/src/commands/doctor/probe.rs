//! A session that exists only to be tested.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use paddock_client::{
    api::Client,
    check::{Check, Status},
    error::problem_code,
    output::Progress,
};
use paddock_protocol::{
    Name,
    api::{CreateSession, ExecRequest, ExecResult, PolicyChoice, ProblemCode, Session},
    policy::{Policy, Rule},
    text::shell_word,
};
use reqwest::StatusCode;

use super::names::own_team;
use crate::commands::sessions;

/// Nothing answers to this name, so even a broken proxy would send it nothing.
pub(super) const DENIED: &str = "paddock-doctor.invalid";
const COMMAND_SECONDS: u32 = 150;
/// A probe that is left behind, say by a lost connection, is deleted after this long.
const LIFETIME_SECONDS: u32 = 3600;

/// Boots a VM of the default size, which fetches any `site`, and is denied another.
///
/// `when_full` is the status if there is no room for the VM.
pub async fn check(
    client: &Client,
    name: &Name,
    site: Option<&Rule>,
    when_full: Status,
) -> Vec<Check> {
    let mut checks = Vec::new();
    let Some(probe) = Probe::boot(client, request(name, site), when_full, &mut checks).await else {
        return checks;
    };
    checks.extend(probe.check_egress(site).await);
    checks.extend(probe.delete().await);
    checks
}

/// Asks for a session of the default size, which may reach `site` alone.
pub(super) fn request(name: &Name, site: Option<&Rule>) -> CreateSession {
    let policy = Policy { allow: site.into_iter().cloned().collect(), ..Policy::default() };
    CreateSession {
        name: Some(name.clone()),
        policy: Some(PolicyChoice::Inline(policy)),
        ttl_seconds: Some(LIFETIME_SECONDS),
        ..CreateSession::default()
    }
}

pub(super) async fn step(name: &'static str, work: impl Future<Output = Result<String>>) -> Check {
    let _progress = Progress::start(format!("Checking {name}"));
    let started = Instant::now();
    Check::timed(name, started, work.await)
}

pub(super) struct Probe<'a> {
    pub client: &'a Client,
    pub session: Session,
}

impl<'a> Probe<'a> {
    pub async fn create(client: &'a Client, request: CreateSession) -> Result<Self> {
        let request = CreateSession { team: own_team(client).await?, ..request };
        Ok(Self { client, session: client.create_session(&request).await? })
    }

    /// Like [`Self::create`], with the outcome as a check.
    pub async fn boot(
        client: &'a Client,
        request: CreateSession,
        when_full: Status,
        checks: &mut Vec<Check>,
    ) -> Option<Self> {
        let started = Instant::now();
        let (probe, outcome) = match Self::create(client, request).await {
            Ok(probe) => {
                let detail = format!("one of {} ran on {}", probe.session.size, probe.session.host);
                (Some(probe), Ok(detail))
            }
            Err(error)
                if matches!(
                    problem_code(&error),
                    Some(ProblemCode::NoCapacity | ProblemCode::OverQuota)
                ) =>
            {
                checks.push(Check::new("vm", when_full, Err(error)));
                return None;
            }
            Err(error) => (None, Err(error)),
        };
        checks.push(Check::timed("vm", started, outcome));
        probe
    }

    pub fn id(&self) -> String {
        self.session.id.to_string()
    }

    /// Returns what the script printed.
    pub async fn run(&self, script: &str) -> Result<String> {
        let argv = ["sh", "-ec", script].map(String::from).into();
        let request =
            ExecRequest { argv, timeout_seconds: Some(COMMAND_SECONDS), ..ExecRequest::default() };
        let answer: ExecResult =
            self.client.post(&["sessions", &self.id(), "exec"], &request).await?;
        ensure!(!answer.ending.timed_out, "a command did not end within {COMMAND_SECONDS} s");
        let status = answer.ending.exit_code;
        ensure!(status == 0, "a command ended with {status}: {}", answer.stderr.trim());
        Ok(answer.stdout.trim().to_owned())
    }

    /// `flags` go to curl, through the shell.
    pub async fn fetch(&self, site: &Rule, flags: &str) -> Result<String> {
        let fetched = match self.request(&site.to_string(), flags).await {
            Ok(None) => Ok(format!("it fetched {site}")),
            Ok(Some(refusal)) => Err(anyhow!(refusal.message)),
            Err(error) => Err(error),
        };
        fetched.with_context(|| format!("it could not fetch {site} (`--fetch` tries another site)"))
    }

    async fn request(&self, name: &str, flags: &str) -> Result<Option<ProxyRefusal>> {
        let url = shell_word(&format!("https://{name}"));
        let response =
            self.run(&format!("curl --silent --show-error --include {flags} {url}")).await?;
        Ok(ProxyRefusal::find(&response))
    }

    pub async fn check_egress(&self, site: Option<&Rule>) -> Vec<Check> {
        let mut checks = Vec::new();
        if let Some(site) = site {
            checks.push(step("egress", self.fetch(site, "")).await);
        }
        let denial = async {
            let refusal = self.request(DENIED, "").await?;
            ensure!(refusal.is_some_and(|refusal| refusal.is_denial), "{DENIED} was not denied");
            Ok(format!("it was denied {DENIED}"))
        };
        checks.push(step("denial", denial).await);
        checks
    }

    /// Only a failure is worth a line.
    pub async fn delete(self) -> Option<Check> {
        let started = Instant::now();
        let error = sessions::delete(self.client, &self.id(), false).await.err()?;
        Some(Check::timed("delete", started, Err(error)))
    }
}

/// An answer that the egress proxy gave in place of the destination's.
struct ProxyRefusal {
    /// The status is 403. A destination that is allowed and cannot be reached gives 502.
    is_denial: bool,
    message: String,
}

impl ProxyRefusal {
    /// `response` has the status line, the headers and the body, as curl prints them.
    fn find(response: &str) -> Option<Self> {
        let message = response.lines().find(|line| line.starts_with("paddock: "))?.to_owned();
        let status = response.split_whitespace().nth(1)?;
        Some(Self { is_denial: status == StatusCode::FORBIDDEN.as_str(), message })
    }
}
