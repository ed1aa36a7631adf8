//! `doctor`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_client::{
    api::Client,
    check::{Check, Status},
    output::{self, Format},
};
use paddock_protocol::{
    api::{
        CreateSession, Diagnostics, ExecRequest, ExecResult, Host, JobFailure, JobHealth,
        PolicyChoice, Restoration, ServerInfo, User, wire_name,
    },
    policy::{Policy, Rule},
};
use reqwest::StatusCode;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use super::sessions;

#[derive(Args)]
pub struct Doctor {
    #[cfg(daemons)]
    #[command(flatten)]
    location: paddock_local::Location,
    /// A web site for the new VM to fetch
    #[arg(long, value_name = "NAME", default_value = "example.com")]
    fetch: Rule,
    /// Do not boot a VM
    #[arg(long)]
    no_vm: bool,
}

impl Doctor {
    pub async fn run(self, format: Format) -> Result<u8> {
        let client = Client::logged_in();
        let mut checks = Vec::new();
        #[cfg(daemons)]
        {
            let is_laptop = client
                .as_ref()
                .is_ok_and(|client| !paddock_trust::tls::is_loopback(&client.login.url));
            checks.extend(paddock_local::checks(&self.location, is_laptop).await?);
        }
        match client {
            Ok(client) => {
                let of_server = check_server(&client).await;
                let is_healthy = of_server.iter().all(|check| check.status != Status::Failed);
                checks.extend(of_server);
                if is_healthy && !self.no_vm {
                    checks.extend(check_session(&client, self.fetch).await);
                }
            }
            Err(error) => checks.push(Check::new("login", Status::Warning, Err(error))),
        }
        format.show(&checks, |checks| {
            output::table(checks.iter().map(|check| {
                [wire_name(&check.status), check.name.to_owned(), check.detail.clone()]
            }));
        })?;
        Ok(checks.iter().any(|check| check.status == Status::Failed).into())
    }
}

async fn check_server(client: &Client) -> Vec<Check> {
    let check = |name, outcome| Check::new(name, Status::Failed, outcome);
    let (server, user): (ServerInfo, User) =
        match tokio::try_join!(client.get(&["server"]), client.get(&["me"])) {
            Ok(answers) => answers,
            Err(error) => return vec![check("server", Err(error))],
        };
    let mut checks = vec![
        check(
            "server",
            Ok(format!("{} at {}, as {}", server.version, client.login.url, user.name)),
        ),
        check("certificate", Ok(server.tls_fingerprint)),
        check("gateway", check_gateway(client, server.ssh_port).await),
    ];
    if user.admin {
        checks.extend(check_background(client).await);
        match client.all(&["hosts"], &()).await {
            Ok(hosts) => {
                checks.push(check("hosts", check_online(&hosts)));
                checks.extend(check_upgrades(&hosts));
            }
            Err(error) => checks.push(check("hosts", Err(error))),
        }
        checks.extend(check_restoration(client).await);
    }
    checks
}

async fn check_gateway(client: &Client, port: u16) -> Result<String> {
    let address = format!("{}:{port}", client.login.url.host_str().unwrap_or_default());
    let greet = async {
        let mut greeting = String::new();
        let stream = TcpStream::connect(&address).await?;
        BufReader::new(stream.take(255)).read_line(&mut greeting).await?;
        let is_ours = greeting.starts_with("SSH-2.0-") && greeting.trim_end().ends_with("Paddock");
        ensure!(is_ours, "another program answers there");
        Ok(format!("answers at {address}"))
    };
    let outcome =
        timeout(Duration::from_secs(10), greet).await.unwrap_or_else(|late| Err(late.into()));
    outcome.with_context(|| format!("open {address} in any firewall on the way"))
}

fn check_online(hosts: &[Host]) -> Result<String> {
    let online = hosts.iter().filter(|host| host.online).count();
    ensure!(online > 0, "none is online. Start one with `paddock up` or `paddock host serve`");
    Ok(format!("{online} of {} online", hosts.len()))
}

/// A warning while another host can take new sessions, and a failure once none can.
fn check_upgrades(hosts: &[Host]) -> Option<Check> {
    let outdated = hosts.iter().filter(|host| host.needs_upgrade);
    let names: Vec<&str> = outdated.map(|host| host.name.as_str()).collect();
    let has_room_elsewhere = hosts.iter().any(|host| host.online && !host.needs_upgrade);
    (!names.is_empty()).then(|| Check {
        name: "upgrade",
        status: if has_room_elsewhere { Status::Warning } else { Status::Failed },
        detail: format!(
            "a host that needs an upgrade gets no new sessions: {}. Install this release there, with `paddock install` or the playbook",
            names.join(", ")
        ),
    })
}

async fn check_restoration(client: &Client) -> Option<Check> {
    let Restoration { sessions, keys } = client.get(&["restoration"]).await.ok()?;
    (sessions.len() + keys.users.len() > 0).then(|| Check {
        name: "restore",
        status: Status::Warning,
        detail: format!(
            "{} sessions, and the keys of {} users, wait for an admin. `paddock adopt` lists them",
            sessions.len(),
            keys.users.len()
        ),
    })
}

async fn check_background(client: &Client) -> Vec<Check> {
    let Diagnostics { object_store_error, jobs, job_failures } =
        match client.get(&["diagnostics"]).await {
            Ok(diagnostics) => diagnostics,
            Err(error) => return vec![Check::new("jobs", Status::Warning, Err(error))],
        };
    let store = match object_store_error {
        None => Ok("the object store takes writes".to_owned()),
        Some(cause) => Err(anyhow::anyhow!(
            "the object store cannot be written, so runs' work and snapshots cannot be saved there ({cause}). Make room in it, or check `[s3]` in server.toml"
        )),
    };
    let mut checks = vec![Check::new("objects", Status::Failed, store)];
    checks.extend(jobs.iter().filter(|job| job.is_overdue).map(describe_overdue));
    if job_failures.is_empty() && jobs.iter().all(|job| !job.is_overdue) {
        let detail = format!("all {} are on time, and none has failed", jobs.len());
        checks.push(Check::new("jobs", Status::Warning, Ok(detail)));
    }
    checks.extend(job_failures.iter().map(describe_failure));
    checks
}

fn describe_overdue(JobHealth { job, last_success_at, .. }: &JobHealth) -> Check {
    let since = last_success_at
        .map_or("the server started".to_owned(), |time| time.format("%F %R UTC").to_string());
    let detail =
        format!("{job}: the job is overdue, with no success since {since}. See the server's log");
    Check { name: "jobs", status: Status::Warning, detail }
}

fn describe_failure(failure: &JobFailure) -> Check {
    let JobFailure { job, subject, error, first_failed_at, .. } = failure;
    let subject = subject.as_deref().unwrap_or("the whole job");
    let since = first_failed_at.format("%F %R UTC");
    let detail = format!("{job}: {subject} has failed since {since}: {error}");
    Check { name: "jobs", status: Status::Warning, detail }
}

/// Nothing answers to this name, so even a broken proxy would send it nothing.
const DENIED: &str = "paddock-doctor.invalid";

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

async fn check_session(client: &Client, site: Rule) -> Vec<Check> {
    let check = |name, outcome| Check::new(name, Status::Failed, outcome);
    let boot = async {
        let team = client
            .get::<User>(&["me"])
            .await?
            .teams
            .first()
            .and_then(|membership| membership.team.parse().ok());
        let policy =
            Some(PolicyChoice::Inline(Policy { allow: vec![site.clone()], ..Policy::default() }));
        client
            .create_session(&CreateSession {
                team,
                policy,
                ttl_seconds: Some(3600),
                ..CreateSession::default()
            })
            .await
    };
    let session = match boot.await {
        Ok(session) => session,
        Err(error) => return vec![check("vm", Err(error))],
    };
    let id = session.id.to_string();
    let fetch = async |name: &str| {
        let argv = ["curl", "--silent", "--show-error", "--include", &format!("https://{name}")]
            .map(String::from)
            .into();
        let answer: ExecResult = client
            .post(&["sessions", &id, "exec"], &ExecRequest { argv, ..ExecRequest::default() })
            .await?;
        ensure!(answer.ending.exit_code == 0, "{}", answer.stderr.trim());
        Ok(ProxyRefusal::find(&answer.stdout))
    };
    let allowed = fetch(&site.to_string()).await.and_then(|refusal| match refusal {
        Some(refusal) => {
            let cause = refusal.message.trim_end_matches('.');
            Err(anyhow::anyhow!("{cause}. `--fetch` tries another site"))
        }
        None => Ok(format!("it fetched {site}")),
    });
    let denied = fetch(DENIED).await.and_then(|refusal| {
        ensure!(refusal.is_some_and(|refusal| refusal.is_denial), "{DENIED} was not denied");
        Ok(format!("it was denied {DENIED}"))
    });
    let booted =
        sessions::delete(client, &id, false).await.map(|_| format!("one ran on {}", session.host));
    vec![check("vm", booted), check("egress", allowed), check("denial", denied)]
}
