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
use paddock_protocol::SessionId;
use rustix::{
    process::{Gid, Uid},
    thread,
};
use tokio::{
    net::{TcpListener, UdpSocket, UnixListener},
    sync::watch,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    bandwidth::Bandwidth,
    certificates::Certificates,
    control::{self, Reply, Request},
    deadline, dns,
    ledger::Ledgers,
    names::Names,
    rejections,
    rules::Rules,
    session::Session,
    settings::{HOME, SETTINGS, SOCKET, SPOOL, Settings},
    tcp,
    throttle::Throttle,
    upstream::{self, Upstream},
};
use crate::{
    config::NameRange,
    platform::{files, process::raise_open_file_limit, rate_limit::RateLimiter, records, sys},
    spool::Spool,
};

const DEFAULT_EVENTS_PER_SECOND: u32 = 500;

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
    sessions: HashMap<SessionId, Attached>,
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
    drop_privileges(settings.uid).context("cannot drop privileges")?;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(workers).enable_all().build()?.block_on(async {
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
            sessions: HashMap::new(),
        };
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

fn drop_privileges(uid: u32) -> Result<()> {
    raise_open_file_limit()?;
    rustix::process::chroot(HOME)?;
    rustix::process::chdir("/")?;
    // With one thread, these calls change the whole process.
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(uid))?;
    thread::set_thread_uid(Uid::from_raw(uid))?;
    Ok(thread::set_no_new_privs(true)?)
}

impl Service {
    fn handle(&mut self, request: Request, fds: Vec<OwnedFd>) -> Result<Reply> {
        match request {
            Request::Detach(session) => drop(self.sessions.remove(&session)),
            Request::Ping => {}
            Request::Attach { session, mut rules, authority, network, spent } => {
                deadline::close_if_late(&mut rules.spec);
                authority.map(|authority| self.certificates.issue_by(authority)).transpose()?;
                match self.sessions.get(&session).filter(|known| known.network == network) {
                    Some(known) => {
                        known.session.ledger.raise_to(spent);
                        known.session.update_rules(*rules);
                    }
                    None if fds.is_empty() => return Ok(Reply::NeedsSockets),
                    None => {
                        let session = self.serve(session, *rules, spent, fds)?;
                        let _end = session.ended.clone().drop_guard();
                        self.sessions.insert(session.id, Attached { session, network, _end });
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
        let has_budget = rules.spec.run.as_ref().is_some_and(|run| run.budget.is_some());
        let session = Arc::new(Session {
            id,
            bandwidth: Arc::new(Bandwidth::new(rules.spec.policy.limits.bandwidth)),
            throttle: Throttle::new(rules.spec.event_quota),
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
