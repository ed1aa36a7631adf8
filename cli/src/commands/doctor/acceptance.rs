//! `doctor --full`: the acceptance test of a host. It uses only the API, as any user's session would.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use paddock_client::{
    api::Client,
    check::{Check, Status},
};
use paddock_protocol::{
    DiskRate, Mebibytes, Name, Resources,
    api::{CreateSession, Fork, Page, Resize, Secret, Session, SetSecret},
    event::{Detail, Event},
    policy::{Rule, Verdict},
    secret::{Place, SecretValue},
};
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{
    names::{Names, in_own_team},
    probe::{self, DENIED, Probe, step},
};

const SECRET_VARIABLE: &str = "PADDOCK_DOCTOR_SECRET";
const SECRET_HEADER: &str = "X-Paddock-Doctor";
/// `/dev/shm` is only in memory, and a guest that has booted again has another boot id.
const FILL_MEMORY: &str = "head -c 16M /dev/urandom >/dev/shm/doctor";
const READ_MEMORY: &str = "cat /dev/shm/doctor /proc/sys/kernel/random/boot_id | cksum";
const EVENTS_LIMIT: Duration = Duration::from_secs(60);
const DISK_RATE: Mebibytes = Mebibytes(1);
const SLOW_WRITE: Mebibytes = Mebibytes(6);

pub async fn check(client: &Client, names: &Names, site: &Rule) -> Vec<Check> {
    let secret = match TestSecret::create(client, &names.secret, site).await {
        Ok(secret) => secret,
        Err(error) => return vec![Check::new("secrets", Status::Failed, Err(error))],
    };
    let mut checks = Vec::new();
    let request = CreateSession {
        secrets: vec![secret.name.clone()],
        ..probe::request(&names.session, Some(site))
    };
    if let Some(probe) = Probe::boot(client, request, Status::Failed, &mut checks).await {
        checks.extend(probe.check_egress(Some(site)).await);
        checks.push(step("secrets", secret.check(&probe, site)).await);
        checks.push(step("audit", check_audit(&probe)).await);
        checks.extend(check_memory(&probe, &names.fork).await);
        checks.extend(probe.delete().await);
        checks.push(step("limits", check_limits(client, &names.small_session)).await);
    }
    if let Err(error) = secret.client.delete(&["secrets", secret.name.as_str()]).await {
        checks.push(Check::new("secrets", Status::Warning, Err(error)));
    }
    checks
}

/// A random value that opens nothing, so the site may see it.
struct TestSecret {
    client: Client,
    name: Name,
    value: String,
}

impl TestSecret {
    async fn create(client: &Client, name: &Name, site: &Rule) -> Result<Self> {
        let client = in_own_team(client).await?;
        let secret =
            Self { client, name: name.clone(), value: Uuid::new_v4().simple().to_string() };
        let request = SetSecret {
            issuer: None,
            value: SecretValue::new(secret.value.clone()),
            to: vec![site.clone()],
            env: vec![SECRET_VARIABLE.to_owned()],
            place: Some(Place::Header(SECRET_HEADER.to_owned())),
            personal: None,
        };
        let _: Secret = secret.client.put(&["secrets", secret.name.as_str()], &request).await?;
        Ok(secret)
    }

    async fn check(&self, probe: &Probe<'_>, site: &Rule) -> Result<String> {
        let variables = probe.run("env").await?;
        ensure!(!variables.contains(&self.value), "the guest has the secret's real value");
        probe.fetch(site, &format!(r#"--header "{SECRET_HEADER}: ${SECRET_VARIABLE}""#)).await?;
        let has_used_it = |detail: &Detail| matches!(detail, Detail::Http(http) if http.secrets.iter().any(|name| name == self.name.as_str()));
        wait_for_event(probe, has_used_it).await.context("the proxy did not put the secret in")?;
        Ok("the guest had a placeholder, and the proxy sent the value".to_owned())
    }
}

/// Returns all of the session's events, once one of them is as wanted.
async fn wait_for_event(
    probe: &Probe<'_>,
    is_wanted: impl Fn(&Detail) -> bool,
) -> Result<Vec<Event>> {
    let started = Instant::now();
    loop {
        let events: Vec<Event> = probe.client.all(&["events"], &[("session", probe.id())]).await?;
        if events.iter().any(|event| is_wanted(&event.detail)) {
            return Ok(events);
        }
        ensure!(
            started.elapsed() < EVENTS_LIMIT,
            "its event did not come within {} s",
            EVENTS_LIMIT.as_secs()
        );
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

async fn check_audit(probe: &Probe<'_>) -> Result<String> {
    let marker = Uuid::new_v4().to_string();
    probe.run(&format!("/bin/true {marker}")).await?;
    let is_denial = |detail: &Detail| matches!(detail, Detail::Connect(it) if it.verdict == Verdict::Denied && it.destination == DENIED);
    wait_for_event(probe, is_denial).await.context("the host did not record a denial")?;
    let is_command =
        |detail: &Detail| matches!(detail, Detail::Exec(exec) if exec.argv.contains(&marker));
    let events = wait_for_event(probe, is_command)
        .await
        .context("the guest's auditd did not report a command")?;
    for event in &events {
        if let Detail::Gap(gap) = &event.detail {
            anyhow::bail!("the trail has a gap: {}", gap.reason);
        }
    }
    Ok(format!("{} events with no gap, among them a command and the denial", events.len()))
}

async fn change<T: DeserializeOwned>(
    probe: &Probe<'_>,
    verb: &str,
    body: &impl Serialize,
) -> Result<T> {
    probe.client.post_and_wait_quietly(&["sessions", &probe.id(), verb], body).await
}

async fn check_memory(probe: &Probe<'_>, fork_name: &Name) -> Vec<Check> {
    let before = match probe.run(&format!("{FILL_MEMORY}; {READ_MEMORY}")).await {
        Ok(checksum) => checksum,
        Err(error) => return vec![Check::new("pause", Status::Failed, Err(error))],
    };
    let require_same_memory = async |probe: &Probe<'_>| {
        let after = probe.run(READ_MEMORY).await.context("its memory was lost")?;
        ensure!(
            after == before,
            "it has booted again, or a file that was only in its memory has changed"
        );
        Ok("its memory was intact".to_owned())
    };
    let pause = async {
        let paused: Session = change(probe, "pause", &Resize::default()).await?;
        Ok(format!("{} of memory was saved", paused.size.memory))
    };
    let resume = async {
        let _: Session = change(probe, "resume", &Resize::default()).await?;
        require_same_memory(probe).await
    };
    let mut checks = vec![step("pause", pause).await, step("resume", resume).await];
    let mut forks = Vec::new();
    let fork = async {
        let made: Page<Session> =
            change(probe, "fork", &Fork { names: vec![fork_name.clone()] }).await?;
        forks.extend(made.items.into_iter().map(|session| Probe { client: probe.client, session }));
        let fork = forks.first().context("the server made no fork")?;
        ensure!(fork.run("hostname").await? == fork.session.name, "it has its parent's name");
        require_same_memory(fork).await
    };
    checks.push(step("fork", fork).await);
    for fork in forks {
        checks.extend(fork.delete().await);
    }
    checks
}

/// The smallest VM reaches its limits soonest.
async fn check_limits(client: &Client, name: &Name) -> Result<String> {
    let Resources { cpus, memory, disk } = Resources::SMALLEST;
    let request = CreateSession {
        cpus: Some(cpus),
        memory_mib: Some(memory),
        disk_mib: Some(disk),
        disk_rate: DiskRate { mib_per_second: Some(DISK_RATE), operations_per_second: None },
        ..probe::request(name, None)
    };
    let probe = Probe::create(client, request).await?;
    let held = async {
        let found = probe.run("nproc").await?;
        ensure!(found == cpus.to_string(), "a VM of {cpus} CPU has {found}");
        let too_large = 2 * disk.0;
        let filled = probe
            .run(&format!("fallocate -l {too_large}M large && echo fits; rm -f large"))
            .await?;
        ensure!(filled.is_empty(), "a disk of {disk} took {too_large}M");
        let too_much = 2 * memory.0;
        let taken = probe
            .run(&format!("dd if=/dev/zero of=/dev/null bs={too_much}M count=1 && echo fits; true"))
            .await?;
        ensure!(taken.is_empty(), "a VM of {memory} took {too_much}M");
        let started = Instant::now();
        probe
            .run(&format!(
                "dd if=/dev/zero of=slow bs=256K count={} oflag=direct",
                SLOW_WRITE.0 * 4
            ))
            .await?;
        // The limiter starts with a second's worth in hand, and the last write is not waited for.
        let least = u64::from(SLOW_WRITE.0 / DISK_RATE.0 - 2);
        ensure!(
            started.elapsed().as_secs() >= least,
            "its disk wrote faster than {DISK_RATE} a second"
        );
        Ok("a small VM was held to its CPUs, memory, disk and disk rate".to_owned())
    }
    .await;
    match probe.delete().await {
        Some(failure) => held.and(Err(anyhow::anyhow!(failure.detail))),
        None => held,
    }
}
