//! The supervisor's side of the egress process: keeps the process running, and attaches sessions.

use std::{
    fs::{self, File},
    net::IpAddr,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{MetadataExt, chown},
    },
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use paddock_protocol::{
    SessionId,
    host_link::{Authority, Desired},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    control::{self, Reply, Request},
    logbook::{self, LogbookFile},
    rules::Rules,
    settings::{HOME, SETTINGS, SOCKET, SPOOL, Settings},
};
use crate::{
    config::Config,
    network::{Namespace, Sockets, firewall::EgressGuard, host_table::HostTable},
    platform::{deadlines::Deadlines, jail::connect_in_jail, process::Process, records, threads},
};

const RECORD: &str = "egress-process.json";
const AUTHORITY: &str = "authority.json";
const RESTART_PAUSE: Duration = Duration::from_millis(500);
/// A process that answers nothing for this many seconds is replaced. A process that is starting
/// gets longer.
const SILENCE_LIMIT: u32 = 5;
const START_LIMIT: u32 = 15;

pub struct EgressHandle {
    state_dir: PathBuf,
    program: PathBuf,
    deadlines: Deadlines,
    /// The watch also fires when the process has been replaced.
    authority: watch::Sender<Option<Authority>>,
    operators_cas: String,
    crashes: AtomicU32,
    answers: AtomicU64,
}

impl EgressHandle {
    /// Adopts the running process if it is the same build with the same settings, and otherwise
    /// replaces the process. `program` is the `paddock` binary.
    pub async fn start(
        config: &Config,
        program: PathBuf,
        operators_cas: String,
        deadlines: Deadlines,
    ) -> Result<Arc<Self>> {
        let state_dir = config.state_dir.clone();
        let settings = settings(config, &program, &operators_cas)?;
        let guard = EgressGuard {
            uid: settings.uid,
            network: settings.network.clone(),
            proxy: settings.proxy,
        };
        tokio::spawn(HostTable::load(guard).await?.keep_loaded());
        let authority =
            watch::Sender::new(records::load(&state_dir.join(AUTHORITY)).ok().flatten());
        let egress = Arc::new(Self {
            state_dir,
            program,
            deadlines,
            authority,
            operators_cas,
            crashes: AtomicU32::new(0),
            answers: AtomicU64::new(0),
        });
        for folder in [egress.spool(), egress.state_dir.join(HOME).join(logbook::FOLDER)] {
            fs::create_dir_all(&folder)?;
            chown(folder, Some(settings.uid), Some(settings.uid))?;
        }

        let saved = egress.state_dir.join(SETTINGS);
        let is_recorded = Process::adopt(&egress.state_dir.join(RECORD)).is_some();
        if !is_recorded || records::load(&saved).ok().flatten().as_ref() != Some(&settings) {
            Self::stop(&egress.state_dir).await?;
            records::save(&saved, &settings)?;
        }
        let process = egress.adopt_or_spawn()?;
        tokio::spawn(egress.clone().keep_running(process));
        tokio::spawn(egress.clone().keep_authority_saved(egress.authority.subscribe()));
        Ok(egress)
    }

    pub async fn stop(state_dir: &Path) -> Result<()> {
        // A process whose record is lost would otherwise serve its old rules for good.
        let listener = connect_in_jail(&state_dir.join(SOCKET)).await.ok();
        let by_socket = || Process::peer_of(listener.as_ref()?);
        match Process::adopt(&state_dir.join(RECORD)).or_else(by_socket) {
            Some(process) => process.kill().await,
            None => Ok(()),
        }
    }

    pub fn spool(&self) -> PathBuf {
        self.state_dir.join(HOME).join(SPOOL)
    }

    pub fn logbook(&self, session: SessionId) -> LogbookFile {
        LogbookFile::of(&self.state_dir.join(HOME), session)
    }

    /// Changes when every session must be attached again.
    pub fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.authority.subscribe()
    }

    pub fn crashes(&self) -> u32 {
        self.crashes.load(Relaxed)
    }

    pub fn set_authority(&self, authority: Authority) {
        self.authority.send_replace(Some(authority));
    }

    /// Saves the authority apart from the control loop, which must not wait for a disk.
    async fn keep_authority_saved(
        self: Arc<Self>,
        mut changes: watch::Receiver<Option<Authority>>,
    ) {
        while changes.changed().await.is_ok() {
            let Some(authority) = changes.borrow_and_update().clone() else { continue };
            let path = self.state_dir.join(AUTHORITY);
            let saved = threads::run(async move { records::save(&path, &authority) }).await;
            if let Err(error) = saved.flatten() {
                tracing::error!("{error:#}");
            }
        }
    }

    /// What a guest must trust, as PEM.
    pub fn trusted_cas(&self) -> String {
        let authority = self.authority.borrow();
        format!(
            "{}{}",
            self.operators_cas,
            authority.as_ref().map_or("", |authority| &authority.root)
        )
    }

    /// Returns once the session's traffic is served by its spec. Safe to repeat. `files` keep the
    /// addresses that the guest was given, and the session's ledger.
    pub async fn attach(
        &self,
        desired: &Desired,
        network: &Namespace,
        files: [PathBuf; 2],
    ) -> Result<()> {
        let rules = Box::new(Rules::new(desired.spec.clone(), desired.secret_values.clone()));
        let authority = self.authority.borrow().clone();
        let request = Request::Attach {
            session: desired.session,
            rules,
            authority,
            network: network.id()?,
            spent: desired.orders.spent,
        };
        if self.call(&request, &[]).await? == Reply::NeedsSockets {
            let Sockets { proxy, dns_udp, dns_tcp, rejections } = network.listen().await?;
            let [names, ledger] = files.map(|path| {
                File::options().read(true).write(true).create(true).truncate(false).open(path)
            });
            let fds = [proxy, dns_udp, dns_tcp, rejections, names?.into(), ledger?.into()];
            self.call(&request, &fds.each_ref().map(AsFd::as_fd)).await?;
        }
        Ok(())
    }

    /// Closes the session's listeners and connections. Nothing needs to wait long for the reply: a
    /// process that is gone serves nobody, and a process that is stuck finds the request when it
    /// wakes, or is killed.
    pub async fn detach(&self, session: SessionId) {
        let _ =
            timeout(self.deadlines.seconds(1.0), self.call(&Request::Detach(session), &[])).await;
    }

    /// If the process is replaced in the meantime, the new process is asked.
    async fn call(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Reply> {
        let call = async {
            loop {
                if let Ok(stream) = connect_in_jail(&self.state_dir.join(SOCKET)).await
                    && let Ok(answer) = control::call(stream, request, fds).await
                {
                    self.answers.fetch_add(1, Relaxed);
                    return answer.map_err(|refusal| anyhow!(refusal));
                }
                sleep(self.deadlines.seconds(0.01)).await;
            }
        };
        self.deadlines.within(15.0, "the egress process did not answer", call).await
    }

    fn adopt_or_spawn(&self) -> Result<Process> {
        let record = self.state_dir.join(RECORD);
        if let Some(process) = Process::adopt(&record) {
            return Ok(process);
        }
        let mut command = Command::new(&self.program);
        command.args(["host", "egress"]).arg(&self.state_dir);
        // Each arena of glibc's allocator may keep as much as it once held.
        command.env("MALLOC_ARENA_MAX", "2");
        let log = std::io::stderr().as_fd().try_clone_to_owned()?;
        Process::spawn(&command, log, &record).context("cannot start the egress process")
    }

    /// Counts pings and not time, so that a supervisor which was itself suspended blames nobody.
    async fn until_stuck(&self) {
        let second = self.deadlines.seconds(1.0);
        let mut tries_left = START_LIMIT;
        while tries_left > 0 {
            let before = self.answers.load(Relaxed);
            let _ = tokio::join!(timeout(second, self.call(&Request::Ping, &[])), sleep(second));
            let has_answered = self.answers.load(Relaxed) != before;
            tries_left = if has_answered { SILENCE_LIMIT } else { tries_left - 1 };
        }
    }

    async fn keep_running(self: Arc<Self>, mut process: Process) {
        loop {
            tokio::select! {
                () = process.exited() => {}
                () = self.until_stuck() => {
                    tracing::error!("the egress process does not answer, and is killed");
                    if let Err(error) = process.kill().await {
                        tracing::error!("{error:#}");
                    }
                }
            }
            tracing::error!("the egress process ended. Nothing gets out until it is back");
            sleep(RESTART_PAUSE).await;
            let egress = self.clone();
            match threads::run(async move { egress.adopt_or_spawn() }).await.flatten() {
                Ok(replacement) => process = replacement,
                Err(error) => tracing::error!("{error:#}"),
            }
            self.crashes.fetch_add(1, Relaxed);
            self.authority.send_modify(|_| {});
        }
    }
}

pub fn system_resolvers() -> Result<Vec<IpAddr>> {
    let (system, _) = hickory_resolver::system_conf::read_system_conf()
        .context("/etc/resolv.conf names no resolver. Set `resolvers` under [egress]")?;
    Ok(system.name_servers().iter().map(|server| server.ip).collect())
}

fn settings(config: &Config, program: &Path, operators_cas: &str) -> Result<Settings> {
    let mut network = config.egress.clone();
    if network.resolvers.is_empty() {
        network.resolvers = system_resolvers()?;
    }
    let proxy = network.proxy.as_ref().map(|url| url.socket_addrs(|| None)).transpose();
    let proxy = proxy.context("cannot resolve `proxy`")?.and_then(|all| all.into_iter().min());
    let built = fs::metadata(program)?;
    Ok(Settings {
        uid: config.first_uid,
        proxy,
        operators_cas: operators_cas.to_owned(),
        network,
        hosts: fs::read_to_string("/etc/hosts").unwrap_or_default(),
        program: format!("{} {} {}", built.ino(), built.len(), built.mtime()),
    })
}
