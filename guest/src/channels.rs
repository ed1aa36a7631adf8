//! The channels that exist in this guest, and the connections that carry them for a while.
//!
//! ```text
//!       first attach               the last connection breaks
//! none ─────────────► attached ─────────────────────────────► detached
//!                        │     ◄───────────────────────────── │
//!                        │          the caller attaches       │ nobody attaches in time
//!                        └───── either end closes ─► closed ◄─┘
//! ```
//!
//! A closed channel is forgotten.

use std::{
    collections::HashMap,
    io::ErrorKind,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::{
    ChannelId,
    guest::{Attach, Channel, Exit, Frame, Link, Pipe, Reply, Target},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::timeout,
};

use crate::{
    forwarding::{self, Listeners},
    jobs::{Jobs, NoSuchJob, Viewer},
    process,
};

const MAX_CHANNELS: usize = 512;
/// How long a channel waits for its caller to come back. The server gives up sooner.
const DETACHED_TIMEOUT: Duration = Duration::from_secs(600);
/// Nobody can take a listener's connections while its caller is away, and the caller's next login
/// will want the port.
const DETACHED_LISTENER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Channels {
    entries: Mutex<HashMap<ChannelId, Entry>>,
    was_attached: AtomicBool,
    pub jobs: Jobs,
    listeners: Arc<Listeners>,
}

#[derive(Clone, Default)]
struct Entry {
    channel: Channel,
    connections: watch::Sender<usize>,
}

impl Entry {
    fn viewer(&self) -> Viewer {
        Viewer { channel: self.channel.clone(), connections: self.connections.subscribe() }
    }
}

impl Channels {
    pub async fn attach<S>(self: &Arc<Self>, mut link: Link<S>, attach: Attach) -> Result<()>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let Entry { channel, connections } =
            match self.find_or_open(attach.channel, attach.open).await {
                Ok(entry) => entry,
                Err(error) => {
                    let reply =
                        if error.is::<NoSuchJob>() { Reply::Missing } else { Reply::Refused };
                    return Ok(link.send(Frame::Reply(reply(format!("{error:#}")))).await?);
                }
            };
        connections.send_modify(|count| *count += 1);
        let carried =
            match link.send(Frame::Reply(Reply::Attached { received: channel.received() })).await {
                Ok(()) => channel.carry(link, attach.received).await,
                failed => failed,
            };
        connections.send_modify(|count| *count -= 1);
        self.was_attached.store(true, Relaxed);
        if carried.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidData) {
            // The caller is further on than this guest, which has been restored to an earlier time.
            channel.close();
        }
        Ok(carried?)
    }

    /// Whether a caller is attached, or has been since the last call.
    pub fn were_used(&self) -> bool {
        self.was_attached.swap(false, Relaxed)
            || self.entries().values().any(|entry| *entry.connections.borrow() > 0)
    }

    async fn find_or_open(
        self: &Arc<Self>,
        id: ChannelId,
        target: Option<Target>,
    ) -> Result<Entry> {
        // Connecting waits, so it cannot happen under the lock.
        let is_known = self.entries().contains_key(&id);
        let socket = match &target {
            Some(Target::Connect(address)) if !is_known => {
                Some(forwarding::connect(address).await?)
            }
            _ => None,
        };
        let mut entries = self.entries();
        if let Some(entry) = entries.get(&id) {
            return Ok(entry.clone());
        }
        let target = target.context("the command is gone, because the session restarted")?;
        ensure!(
            entries.len() < MAX_CHANNELS,
            "the session already has {MAX_CHANNELS} commands and connections. End some first"
        );
        let entry = Entry::default();
        let channel = entry.channel.clone();
        let viewer = entry.viewer();
        match target {
            Target::Process(spec) => _ = process::start(spec, channel)?,
            Target::Terminal { name, owner, process } => {
                self.jobs.attach_terminal(name, owner, process, viewer)?
            }
            Target::Job { name, offset } => self.jobs.find(&name)?.attach(viewer, offset)?,
            Target::NewJob { name, owner, process, has_input } => {
                let job = self.jobs.start(Some(name), owner, process, false)?;
                if !has_input {
                    job.clone().end_input();
                }
                job.attach(viewer, Some(0))?
            }
            Target::JobInput(name) => {
                _ = tokio::spawn(self.jobs.find(&name)?.append_input(channel))
            }
            Target::Unread(name) => reply_and_end(channel, self.jobs.find(&name)?.take_unread()?),
            Target::Jobs(request) => {
                reply_and_end(channel, serde_json::to_vec(&self.jobs.handle(request)?)?)
            }
            Target::Connect(_) => {
                let socket = socket.context("the connection has gone")?;
                tokio::spawn(forwarding::relay(socket, channel));
            }
            Target::Listen { port, everywhere } => {
                tokio::spawn(close_when_detached(viewer, DETACHED_LISTENER_TIMEOUT));
                self.listeners.listen(port, everywhere, channel)?;
            }
            Target::Accepted(number) => {
                _ = tokio::spawn(forwarding::relay(self.listeners.take(number)?, channel))
            }
        }
        entries.insert(id, entry.clone());
        tokio::spawn(self.clone().forget_when_finished(id, entry.clone()));
        Ok(entry)
    }

    async fn forget_when_finished(self: Arc<Self>, id: ChannelId, entry: Entry) {
        close_when_detached(entry.viewer(), DETACHED_TIMEOUT).await;
        self.entries().remove(&id);
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<ChannelId, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn reply_and_end(channel: Channel, bytes: Vec<u8>) {
    tokio::spawn(async move {
        channel.write(Pipe::Stdout, bytes.into()).await?;
        channel.end(Some(Exit::Code(0))).await
    });
}

/// Closes the channel once no connection has carried it for `limit`, and returns on any close.
async fn close_when_detached(Viewer { channel, mut connections }: Viewer, limit: Duration) {
    let abandoned = async {
        while timeout(limit, connections.wait_for(|count| *count > 0))
            .await
            .is_ok_and(|seen| seen.is_ok())
        {
            let _ = connections.wait_for(|count| *count == 0).await;
        }
    };
    tokio::select! {
        () = channel.closed() => {}
        () = abandoned => channel.close(),
    }
}
