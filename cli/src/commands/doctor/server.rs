//! What the doctor learns from the server, with no VM.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use paddock_client::{
    api::Client,
    check::{Check, Status},
};
use paddock_protocol::{
    api::{Diagnostics, Host, JobFailure, JobHealth, Orphans, Restoration, ServerInfo, User},
    firecracker::{PINNED, Version},
};
use paddock_text::{HostText, rounded_size};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::TcpStream,
    time::timeout,
};

pub async fn check(client: &Client) -> Vec<Check> {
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
                checks.extend(
                    hosts.iter().filter_map(|host| check_firecracker(&host.name, &host.vmm)),
                );
                checks.extend(hosts.iter().filter_map(check_store));
            }
            Err(error) => checks.push(check("hosts", Err(error))),
        }
        checks.extend(check_restoration(client).await);
        checks.extend(check_orphans(client).await);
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
    let status = if has_room_elsewhere { Status::Warning } else { Status::Failed };
    let detail = format!(
        "a host that needs an upgrade gets no new sessions: {}. Install this release there, with `paddock install` or the playbook",
        names.join(", ")
    );
    (!names.is_empty()).then(|| Check::with_status("upgrade", status, detail))
}

fn check_firecracker(host: &str, vmm: &str) -> Option<Check> {
    let version: Version = vmm.strip_prefix("firecracker ")?.split(' ').next()?.parse().ok()?;
    let detail = format!(
        "{host} runs Firecracker {version}, in which an interrupted snapshot can leave a guest unreachable. Remove `firecracker_dir` there to use {}",
        PINNED.version
    );
    version
        .loses_vsock_on_resume()
        .then(|| Check::with_status("firecracker", Status::Warning, detail))
}

fn check_store(host: &Host) -> Option<Check> {
    host.store.as_ref().filter(|store| host.online && store.free.0 < store.size.0 / 10)?;
    let detail = format!(
        "that of {} is nearly full: {}. Remove some of that, or raise `store_size`",
        host.name,
        host.room()
    );
    Some(Check::with_status("store", Status::Warning, detail))
}

async fn check_orphans(client: &Client) -> Option<Check> {
    let listed = client.get(&["orphans"]).await.context("the server did not list them");
    let Orphans { count, bytes, .. } = match listed {
        Ok(orphans) => orphans,
        Err(error) => return Some(Check::new("orphans", Status::Warning, Err(error))),
    };
    let size = rounded_size(bytes);
    let detail = format!(
        "the database does not know {count} of the stored files, which take {size}. `paddock orphan ls` lists them"
    );
    (count > 0).then(|| Check::with_status("orphans", Status::Warning, detail))
}

async fn check_restoration(client: &Client) -> Option<Check> {
    let Restoration { sessions, keys } = client.get(&["restoration"]).await.ok()?;
    let detail = format!(
        "{} sessions, and the keys of {} users, wait for an admin. `paddock adopt` lists them",
        sessions.len(),
        keys.users.len()
    );
    (sessions.len() + keys.users.len() > 0)
        .then(|| Check::with_status("restore", Status::Warning, detail))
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
    Check::with_status("jobs", Status::Warning, detail)
}

fn describe_failure(failure: &JobFailure) -> Check {
    let JobFailure { job, subject, error, first_failed_at, .. } = failure;
    let subject = subject.as_deref().unwrap_or("the whole job");
    let since = first_failed_at.format("%F %R UTC");
    let detail = format!("{job}: {subject} has failed since {since}: {error}");
    Check::with_status("jobs", Status::Warning, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_versions_that_lose_a_guests_link_get_a_warning() {
        let vmms = [
            "firecracker 1.16.0",
            "firecracker 1.16.1 (emulated)",
            "firecracker 1.16.2",
            "stand-in",
        ];
        assert_eq!(
            vmms.map(|vmm| check_firecracker("host", vmm).is_some()),
            [true, true, false, false]
        );
    }
}
