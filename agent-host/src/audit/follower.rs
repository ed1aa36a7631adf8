//! Reads a guest's audit log into the spool, for as long as its VM runs.

use std::{convert::Infallible, fs::File, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use chrono::{TimeDelta, Utc};
use paddock_protocol::{
    SessionId,
    event::{Detail, Gap, Source},
    guest::{Frame, HEARTBEAT, Reply, Request},
    host_link::{HostEvent, LogMark},
    text::printable,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    auditd::{Parsed, Parser},
    shortage,
    watchdog::Watchdog,
};
use crate::{
    egress::names,
    platform::{rate_limit::RateLimiter, records, threads},
    spool::Spool,
    storage::Folder,
    vm::{Guest, Vm},
};

/// Beyond this rate, the log waits in the guest.
const BYTES_PER_SECOND: u64 = 2 << 20;
/// The least that an event is charged on top of its bytes, since a forged event can be very short.
const BYTES_PER_EVENT: usize = 1024;
const BYTES_PER_FRAME: usize = 128;
/// An event whose last record has not come within this time is recorded unfinished.
const QUIET: Duration = Duration::from_secs(2);
const MISSED_HEARTBEATS: u32 = 6;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The guest's clock orders its events among the host's, and is believed only this far back.
const MAX_BACKDATING: TimeDelta = TimeDelta::hours(1);

struct Follower {
    session: SessionId,
    folder: Folder,
    spool: Arc<Spool>,
    rate_limit: RateLimiter,
    /// Lifts the rate limit, for the few seconds that the VM has left.
    draining: watch::Receiver<bool>,
    log: Uuid,
    parser: Parser,
    /// How far the log is in the spool.
    spooled: watch::Sender<LogMark>,
    /// The present problem, which has been recorded as a gap.
    trouble: Option<String>,
    /// The reason for the first gap.
    first_gap: watch::Sender<Option<String>>,
    /// Runs out when the guest counts as silent.
    watchdog: Watchdog,
}

/// Follows one VM's log until this handle is dropped.
pub struct GuestAudit {
    session: SessionId,
    guest: Guest,
    spool: Arc<Spool>,
    progress: watch::Receiver<LogMark>,
    draining: watch::Sender<bool>,
    first_gap: watch::Receiver<Option<String>>,
    _task: AbortOnDropHandle<()>,
}

impl GuestAudit {
    /// Carries on from where an earlier supervisor left off.
    pub fn follow(session: SessionId, vm: &Vm, spool: Arc<Spool>) -> Self {
        let saved = records::load(&vm.folder.audit_cursor()).ok().flatten();
        let LogMark { log, offset } = saved.unwrap_or(LogMark { log: Uuid::now_v7(), offset: 0 });
        let (spooled, progress) = watch::channel(LogMark { log, offset });
        let draining = watch::Sender::new(false);
        let follower = Follower {
            draining: draining.subscribe(),
            session,
            folder: vm.folder.clone(),
            spool: spool.clone(),
            rate_limit: RateLimiter::new(BYTES_PER_SECOND, Duration::from_secs(10)),
            log,
            parser: Parser::at(offset as u64),
            spooled,
            trouble: None,
            first_gap: watch::Sender::default(),
            watchdog: Watchdog::new(silence_limit(&vm.guest)),
        };
        let first_gap = follower.first_gap.subscribe();
        let task =
            AbortOnDropHandle::new(tokio::spawn(follower.run_on_own_thread(vm.guest.clone())));
        Self { session, guest: vm.guest.clone(), spool, progress, draining, first_gap, _task: task }
    }

    /// Waits for the first gap, and returns the gap's reason.
    pub async fn until_gap(&mut self) -> String {
        let reason =
            self.first_gap.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        reason.unwrap_or_default()
    }

    /// Waits a while for the rest of the log, so that a snapshot holds little that is unread. Returns how far the
    /// log is in the spool.
    pub async fn catch_up(&mut self) -> LogMark {
        let _ = self.read_to_end().await;
        *self.progress.borrow()
    }

    /// Catches up before the VM is ended, or else records that part of the log is missing.
    pub async fn drain(&mut self) -> LogMark {
        if let Err(error) = self.read_to_end().await {
            let reason =
                format!("some of the guest's audit log may be lost with its VM: {error:#}");
            self.spool.record(self.session, Detail::Gap(Gap { reason, lost: None }));
        }
        *self.progress.borrow()
    }

    async fn read_to_end(&mut self) -> Result<()> {
        self.draining.send_replace(true);
        let drained = self.guest.deadlines.within(5.0, "its end was not read", async {
            let Reply::Length(length) = self.guest.call(|| Request::MeasureAudit).await? else {
                bail!("the guest did not say how long it is");
            };
            Ok(self.progress.wait_for(|spooled| spooled.offset as u64 >= length).await.map(drop)?)
        });
        let drained = drained.await;
        self.draining.send_replace(false);
        drained
    }
}

impl Follower {
    /// The follower writes to the disk, and parses as much as its guest chooses.
    async fn run_on_own_thread(self, guest: Guest) {
        let session = self.session;
        let spool = self.spool.clone();
        let first_gap = self.first_gap.clone();
        let Err(error) = threads::run(self.run(guest)).await;
        let reason = format!("the guest's audit log is no longer read: {error:#}");
        first_gap.send_modify(|first| _ = first.get_or_insert_with(|| reason.clone()));
        spool.record(session, Detail::Gap(Gap { reason, lost: None }));
    }

    async fn run(mut self, guest: Guest) -> Infallible {
        loop {
            let Err(error) = self.read(&guest).await;
            tracing::debug!(session = %self.session, "the audit link broke: {error:#}");
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn read(&mut self, guest: &Guest) -> Result<Infallible> {
        self.save_cursor();
        let mut saved = Instant::now();
        let request = Request::FollowAudit { offset: self.parser.offset() };
        let open = async {
            let mut link = guest.link().await;
            link.call(request).await.map(|reply| (link, reply))
        };
        let Some(opened) = self.watchdog.wait_for(open).await else {
            return self.note_silence().await;
        };
        let (mut link, reply) = opened?;
        if let Reply::Refused(reason) = reply {
            self.set_trouble(
                Source::Guest,
                format!("the guest's audit log cannot be read: {reason}"),
            )
            .await;
            bail!("{reason}");
        }
        loop {
            let frame = match self.parser.is_waiting() {
                true => Watchdog::new(QUIET).wait_for(link.receive()).await,
                false => self.watchdog.wait_for(link.receive()).await,
            };
            let parsed = match frame.transpose()? {
                None if self.parser.is_waiting() => self.parser.flush(),
                None => return self.note_silence().await,
                Some(Frame::Data { offset, bytes, .. }) if offset == self.parser.offset() => {
                    let parsed = self.parser.feed(&bytes);
                    let cost =
                        BYTES_PER_FRAME + bytes.len() + parsed.iter().map(cost_of).sum::<usize>();
                    tokio::select! {
                        () = self.rate_limit.acquire(cost) => {}
                        _ = self.draining.wait_for(|draining| *draining) => {}
                    }
                    parsed
                }
                Some(Frame::Reply(Reply::Heartbeat { trouble, lost })) => {
                    self.rate_limit.acquire(2 * BYTES_PER_EVENT).await;
                    match trouble {
                        Some(trouble) => {
                            self.set_trouble(
                                Source::Guest,
                                format!("the guest says that {trouble}"),
                            )
                            .await
                        }
                        None => self.trouble = None,
                    }
                    if lost > 0 {
                        self.gap(
                            Source::Guest,
                            "the guest's kernel dropped audit records".to_owned(),
                            Some(lost.into()),
                        )
                        .await;
                    }
                    Vec::new()
                }
                Some(Frame::Shortage(shortage)) => {
                    self.rate_limit.acquire(2 * BYTES_PER_EVENT).await;
                    vec![Parsed { detail: shortage::event(shortage), time: Utc::now(), end: None }]
                }
                Some(_) => {
                    self.set_trouble(
                        Source::Host,
                        "the guest's audit log was cut short or replaced".to_owned(),
                    )
                    .await;
                    self.log = Uuid::now_v7();
                    self.parser = Parser::at(0);
                    bail!("the log did not continue where it left off");
                }
            };
            self.store(parsed).await;
            self.watchdog.reset();
            self.spooled.send_replace(self.position());
            if saved.elapsed() > QUIET {
                self.save_cursor();
                saved = Instant::now();
            }
        }
    }

    async fn store(&self, parsed: Vec<Parsed>) {
        let now = Utc::now();
        let event = |Parsed { detail, time, end }| HostEvent {
            session: self.session,
            time: time.clamp(now - MAX_BACKDATING, now),
            source: Source::Guest,
            detail: self.complete(detail),
            mark: end.map(|end| LogMark { log: self.log, offset: end as i64 }),
        };
        let events: Vec<HostEvent> = parsed.into_iter().map(event).collect();
        self.append(&events).await;
    }

    async fn append(&self, events: &[HostEvent]) {
        while !events.is_empty() && self.spool.append_claims(events).is_err() {
            sleep(RETRY_PAUSE).await;
        }
    }

    /// A cursor that is behind only means reading more again, so a full disk need not stop the
    /// follower.
    fn save_cursor(&self) {
        if let Err(error) =
            records::save_until_reboot(&self.folder.audit_cursor(), &self.position())
        {
            tracing::warn!("{error:#}");
        }
    }

    fn position(&self) -> LogMark {
        LogMark { log: self.log, offset: self.parser.resume_offset() as i64 }
    }

    /// The guest knows a destination only by the address that the resolver made up.
    fn complete(&self, mut detail: Detail) -> Detail {
        match &mut detail {
            Detail::Socket(socket) => {
                let name = || {
                    names::look_up(
                        &File::open(self.folder.names()).ok()?,
                        socket.destination.parse().ok()?,
                    )
                };
                socket.destination =
                    name().map_or(socket.destination.clone(), |name| name.to_string());
            }
            Detail::Gap(gap) => self.raise(&gap.reason),
            _ => {}
        }
        detail
    }

    async fn note_silence(&mut self) -> Result<Infallible> {
        if !self.folder.frozen_marker().exists() {
            self.set_trouble(Source::Host, "the guest's audit heartbeat has stopped".to_owned())
                .await;
        }
        self.watchdog.reset();
        bail!("the guest is silent")
    }

    async fn set_trouble(&mut self, source: Source, reason: String) {
        let reason: String = printable(&reason).chars().take(200).collect();
        if self.trouble.replace(reason.clone()).as_ref() != Some(&reason) {
            self.gap(source, reason, None).await;
        }
    }

    async fn gap(&self, source: Source, reason: String, lost: Option<u64>) {
        self.raise(&reason);
        let detail = Detail::Gap(Gap { reason, lost });
        if source == Source::Host {
            return self.spool.record(self.session, detail);
        }
        self.append(&[HostEvent {
            session: self.session,
            time: Utc::now(),
            source,
            detail,
            mark: None,
        }])
        .await;
    }

    fn raise(&self, reason: &str) {
        self.first_gap.send_modify(|first| _ = first.get_or_insert_with(|| reason.to_owned()));
    }
}

/// A short record can stand for a long event, by naming a long path that came before.
fn cost_of(event: &Parsed) -> usize {
    BYTES_PER_EVENT.max(serde_json::to_vec(&event.detail).map_or(0, |json| json.len()))
}

/// A slow machine gets longer, but far less than for other deadlines, since heartbeats take next to
/// no work.
fn silence_limit(guest: &Guest) -> Duration {
    (HEARTBEAT * MISSED_HEARTBEATS).max(guest.deadlines.seconds(5.0))
}
