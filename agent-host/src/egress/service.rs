//! The egress process's start, and its loop that takes the supervisor's requests.

use std::{
    collections::HashMap,
    fs,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use paddock_protocol::{Mebibytes, SessionId};
use tokio::{
    net::{TcpListener, UdpSocket, UnixListener},
    sync::watch,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    bandwidth::Bandwidth,
    certificates::Certificates,
    confinement,
    control::{self, Reply, Request},
    deadline, dns,
    ledger::Ledgers,
    logbook::LogbookFile,
    memory::{self, Memory},
    names::Names,
    questions::Questions,
    rejections,
    rules::Rules,
    session::Session,
    settings::{SETTINGS, SOCKET, SPOOL, Settings},
    tcp,
    throttle::Throttle,
    upstream::{self, Upstream},
};
use crate::{
    config::NameRange,
    lock,
    platform::{files, rate_limit::RateLimiter, records, sys},
    spool::Spool,
};

const DEFAULT_EVENTS_PER_SECOND: u32 = 500;
/// Stacks count against the limit on memory, though little of each is ever used.
const STACK: Mebibytes = Mebibytes(2);
const BLOCKING_THREADS: usize = 128;

struct Attached {
    session: Arc<Session>,
    network: u64,
    _end: DropGuard,
}

struct Service {
    events_per_second: u32,
    name_range: NameRange,
    spool: Arc<Spool>,
    upstream: Arc<Upstream>,
    certificates: Arc<Certificates>,
    ledgers: Ledgers,
    sessions: Arc<Mutex<HashMap<SessionId, Attached>>>,
}

/// Runs the egress process. The caller must be root, and must not have started any thread.
pub fn main(state_dir: &Path) -> Result<()> {
    let settings: Settings =
        records::load(&state_dir.join(SETTINGS))?.context("the supervisor starts this process")?;
    // Relative, because a socket's path has a short limit.
    std::env::set_current_dir(state_dir)?;
    files::ignore_not_found(fs::remove_file(SOCKET))?;
    let listener = std::os::unix::net::UnixListener::bind(SOCKET)?;
    listener.set_nonblocking(true)?;
    let workers = std::thread::available_parallelism()?.get();
    let roots = upstream::trusted_roots(&settings.operators_cas);
    let memory_limit = settings.network.memory_limit();
    let stacks = STACK.0 * (workers + BLOCKING_THREADS) as u32;
    confinement::enter(settings.uid, Mebibytes(memory_limit.0.saturating_add(stacks)))
        .context("cannot drop privileges")?;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(workers).max_blocking_threads(BLOCKING_THREADS);
    runtime.thread_stack_size(STACK.bytes() as usize).enable_all().build()?.block_on(async {
        let mut service = Service {
            name_range: settings.network.name_range.unwrap_or_default(),
            events_per_second: settings
                .network
                .events_per_second
                .map_or(DEFAULT_EVENTS_PER_SECOND, u32::from),
            spool: Spool::open(Path::new("/").join(SPOOL))?,
            upstream: Arc::new(Upstream::new(&settings, roots)?),
            certificates: Arc::new(Certificates::new()?),
            ledgers: Ledgers::default(),
            sessions: Arc::default(),
        };
        tokio::spawn(keep_memory_shared(service.sessions.clone(), memory_limit));
        let listener = UnixListener::from_std(listener)?;
        loop {
            let answered = match listener.accept().await {
                Ok((stream, _)) => {
                    control::serve_one(stream, |request, fds| service.handle(request, fds)).await
                }
                Err(error) => Err(error.into()),
            };
            if let Err(error) = answered {
                tracing::warn!("cannot answer the supervisor: {error:#}");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    })
}

async fn keep_memory_shared(sessions: Arc<Mutex<HashMap<SessionId, Attached>>>, limit: Mebibytes) {
    loop {
        tokio::time::sleep(memory::CHECK_INTERVAL).await;
        memory::reclaim_if_short(lock(&sessions).values().map(|it| &it.session.memory), limit);
    }
}

impl Service {
    fn handle(&mut self, request: Request, fds: Vec<OwnedFd>) -> Result<Reply> {
        match request {
            Request::Detach(session) => drop(lock(&self.sessions).remove(&session)),
            Request::Ping => {}
            Request::Attach { session, mut rules, authority, network, spent } => {
                deadline::close_if_late(&mut rules.spec);
                authority.map(|authority| self.certificates.issue_by(authority)).transpose()?;
                let known = lock(&self.sessions)
                    .get(&session)
                    .filter(|it| it.network == network)
                    .map(|it| it.session.clone());
                match known {
                    Some(known) => {
                        known.ledger.raise_to(spent);
                        known.update_rules(*rules);
                    }
                    None if fds.is_empty() => return Ok(Reply::NeedsSockets),
                    None => {
                        let session = self.serve(session, *rules, spent, fds)?;
                        let _end = session.ended.clone().drop_guard();
                        lock(&self.sessions)
                            .insert(session.id, Attached { session, network, _end });
                    }
                }
            }
        }
        Ok(Reply::Done)
    }

    fn serve(
        &mut self,
        id: SessionId,
        rules: Rules,
        spent: u64,
        fds: Vec<OwnedFd>,
    ) -> Result<Arc<Session>> {
        let fds: [OwnedFd; 6] = fds.try_into().map_err(|_| anyhow!("sockets are missing"))?;
        fds.iter().try_for_each(|fd| rustix::io::ioctl_fionbio(fd, true))?;
        let [proxy, dns_udp, dns_tcp, rejected, names, ledger] = fds;
        let proxy = TcpListener::from_std(proxy.into())?;
        let dns_tcp = TcpListener::from_std(dns_tcp.into())?;
        let dns_udp = UdpSocket::from_std(dns_udp.into())?;
        let rejected = sys::readable(rejected)?;
        let has_budget = rules.spec.spending_limit().is_some();
        let session = Arc::new(Session {
            id,
            bandwidth: Arc::new(Bandwidth::new(rules.spec.policy.limits.bandwidth)),
            throttle: Throttle::new(rules.spec.event_quota),
            questions: Questions::open(LogbookFile::of(Path::new("/"), id), &rules),
            rules: watch::Sender::new(Arc::new(rules)),
            certificates: self.certificates.clone(),
            names: Mutex::new(Names::load(names.into(), self.name_range)?),
            ledger: self
                .ledgers
                .open(ledger.into(), has_budget)
                .context("cannot read its ledger")?,
            rate_limit: RateLimiter::new(self.events_per_second.into(), Duration::from_secs(10)),
            spool: self.spool.clone(),
            upstream: self.upstream.clone(),
            memory: Memory::open()?,
            ended: CancellationToken::new(),
        });
        session.ledger.raise_to(spent);
        session.spawn(deadline::enforce(session.clone()));
        session.spawn(tcp::serve(session.clone(), proxy));
        session.spawn(dns::serve_udp(session.clone(), dns_udp));
        session.spawn(dns::serve_tcp(session.clone(), dns_tcp));
        session.spawn(rejections::record(session.clone(), rejected));
        Ok(session)
    }
}
