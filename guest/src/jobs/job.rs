//! One job: a process, the end of its output, and the viewers that are attached.
//!
//! ```text
//!            the process exits             is replaced by name, or is the oldest past a limit
//! running ──────────────────────► ended ──────────────────────────────────────────────► forgotten
//!    └───────────────── is removed, which kills and abandons the process ──────────────────┘
//! ```
//!
//! A job waits for a viewer that would otherwise miss output, but not for long: a laptop that has
//! gone to sleep must not stop the job. A viewer that falls behind is told how much it missed.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use paddock_protocol::{
    Name, api,
    guest::{Channel, Command, Control, Exit, Item, Pipe, Process, SIGKILL},
};
use tokio::{
    sync::{Mutex, mpsc, watch},
    time::timeout,
};

use super::output::{Next, Output};
use crate::process::{self, Tree};

const SLOW_VIEWER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_COMMAND_CHARS: usize = 200;
const QUEUE_CAPACITY: usize = 16;
const SIGTERM: u8 = 15;

pub struct Job {
    pub name: Name,
    pub owner: String,
    pub is_login: bool,
    note: Option<String>,
    command: String,
    is_terminal: bool,
    started_at: DateTime<Utc>,
    tree: OnceLock<Tree>,
    state: watch::Sender<State>,
    /// `None` ends the input.
    input: Queue<Option<Bytes>>,
    controls: Queue<Control>,
}

struct State {
    output: Output,
    cursors: Vec<Cursor>,
    next_cursor_id: u64,
    /// When a viewer last left.
    last_seen: Instant,
    is_abandoned: bool,
}

pub struct Viewer {
    pub channel: Channel,
    /// How many connections carry the channel now.
    pub connections: watch::Receiver<usize>,
}

/// How far one viewer has read.
struct Cursor {
    id: u64,
    /// `None` once the job has given up waiting for the viewer.
    offset: Option<u64>,
    connections: watch::Receiver<usize>,
}

impl Cursor {
    fn is_lagging(&self, output: &Output) -> bool {
        self.offset.is_some_and(|offset| output.end - offset > output.capacity() as u64 / 2)
    }
}

struct Queue<T> {
    sender: mpsc::Sender<T>,
    receiver: Mutex<mpsc::Receiver<T>>,
}

impl<T> Queue<T> {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        Self { sender, receiver: Mutex::new(receiver) }
    }

    async fn push(&self, item: T) {
        // The queue owns its receiver, so sending cannot fail.
        let _ = self.sender.send(item).await;
    }

    fn push_unless_full(&self, item: T) {
        let _ = self.sender.try_send(item);
    }

    async fn pop(&self) -> Option<T> {
        self.receiver.lock().await.recv().await
    }
}

impl Job {
    pub fn start(
        name: Name,
        owner: String,
        mut process: Process,
        is_login: bool,
    ) -> Result<Arc<Self>> {
        let command = match &process.command {
            Command::Argv(argv) => argv.join(" "),
            Command::Shell(line) => String::from_utf8_lossy(line).into_owned(),
            Command::Tool(_) | Command::Sftp => "a tool of the agent's".to_owned(),
            Command::LoginShell => "login shell".to_owned(),
        };
        let size = process.terminal.as_ref().map(|terminal| terminal.size);
        let state = State {
            output: Output::new(size),
            cursors: Vec::new(),
            next_cursor_id: 0,
            last_seen: Instant::now(),
            is_abandoned: false,
        };
        process.env.insert("PADDOCK_PROCESS".to_owned(), name.to_string());
        let job = Arc::new(Self {
            name,
            owner,
            is_login,
            command: command.chars().take(MAX_COMMAND_CHARS).collect(),
            is_terminal: size.is_some(),
            note: process.note.take(),
            started_at: Utc::now(),
            tree: OnceLock::new(),
            state: watch::Sender::new(state),
            input: Queue::new(),
            controls: Queue::new(),
        });
        if let Some(tree) = process::start(process, job.clone())? {
            let _ = job.tree.set(tree);
        }
        Ok(job)
    }

    pub fn describe(&self) -> api::Job {
        let attached = self.is_attached();
        let output = &self.state.borrow().output;
        api::Job {
            name: self.name.clone(),
            command: self.command.clone(),
            owner: self.owner.clone(),
            pid: self.tree.get().map(|tree| tree.leader.as_raw_pid().unsigned_abs()),
            terminal: self.is_terminal,
            attached,
            started_at: self.started_at,
            output_bytes: output.end,
            ending: output.exit.map(Into::into),
            note: self.note.clone(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.state.borrow().output.exit.is_some()
    }

    pub fn memory_bytes(&self) -> usize {
        self.state.borrow().output.memory_bytes
    }

    pub fn is_attached(&self) -> bool {
        self.state.borrow().cursors.iter().any(|cursor| *cursor.connections.borrow() > 0)
    }

    pub fn last_seen(&self) -> Instant {
        self.state.borrow().last_seen
    }

    /// Gives a job that has just started the whole of its input.
    pub fn set_input(&self, bytes: Bytes) {
        self.input.push_unless_full(Some(bytes));
        self.input.push_unless_full(None);
    }

    pub fn end_input(self: Arc<Self>) {
        tokio::spawn(async move { self.input.push(None).await });
    }

    /// Adds a channel's data to the job's input, which stays open after the channel has ended.
    pub async fn append_input(self: Arc<Self>, channel: Channel) {
        let copy = async {
            while let Some(Item::Data(_, bytes)) = channel.receive().await {
                self.input.push(Some(bytes)).await;
            }
        };
        let mut state = self.state.subscribe();
        tokio::select! {
            () = copy => {}
            _ = state.wait_for(|state| state.output.exit.is_some()) => {}
            () = channel.closed() => {}
        }
        let _ = channel.end(Some(Exit::Code(0))).await;
    }

    /// The whole lines that have been written since the last call.
    pub fn take_unread(&self) -> Result<Vec<u8>> {
        let mut unread = None;
        self.state.send_modify(|state| unread = state.output.take_unread_lines());
        unread.context("some of its output was not read in time, and is lost")
    }

    pub fn send_control(&self, control: Control) {
        match control {
            Control::Resize(size) => self.state.send_modify(|state| state.output.resize(size)),
            // As with a service, a request to end goes to all of a running job's processes.
            Control::Signal(SIGTERM) if !self.has_ended() => {
                return self.tree.get().into_iter().for_each(Tree::terminate);
            }
            Control::Signal(_) => {}
            // The output is kept for other viewers.
            Control::CloseOutput => return,
        }
        self.controls.push_unless_full(control);
    }

    /// Kills all that the job has started, even if the job has ended, and closes its pipes.
    pub fn abandon(&self) {
        self.tree.get().into_iter().for_each(Tree::kill);
        self.state.send_modify(|state| {
            state.is_abandoned = true;
            state.output.exit.get_or_insert(Exit::Signal { number: SIGKILL, core_dumped: false });
        });
    }

    /// Sends a viewer the output from `offset` on. Without an offset, a terminal is redrawn first.
    pub fn attach(self: Arc<Self>, viewer: Viewer, offset: Option<u64>) -> Result<()> {
        let Viewer { channel, connections } = viewer;
        let end = self.state.borrow().output.end;
        ensure!(offset <= Some(end), "{} has written only {end} bytes so far", self.name);
        let mut id = 0;
        self.state.send_modify(|state| {
            id = state.next_cursor_id;
            state.next_cursor_id += 1;
            state.cursors.push(Cursor { id, offset, connections });
        });
        tokio::spawn(async move {
            let relay = async {
                tokio::join!(
                    self.relay_output(&channel, id, offset),
                    self.relay_input(&channel),
                    self.relay_controls(&channel)
                )
            };
            tokio::select! {
                biased;
                _ = relay => {}
                () = channel.closed() => {}
            }
            self.state.send_modify(|state| {
                state.cursors.retain(|cursor| cursor.id != id);
                state.last_seen = Instant::now();
            });
        });
        Ok(())
    }

    async fn relay_output(&self, channel: &Channel, cursor_id: u64, from: Option<u64>) {
        let mut changes = self.state.subscribe();
        let mut offset = from.unwrap_or(0);
        let mut must_redraw = from.is_none() && self.is_terminal;
        loop {
            let has_news = |state: &State| {
                must_redraw || state.output.end > offset || state.output.exit.is_some()
            };
            let next = match changes.wait_for(has_news).await {
                Ok(state) if must_redraw => state.output.redraw(),
                Ok(state) => state.output.next(offset),
                Err(_) => return,
            };
            match next {
                Next::Data { pipe, bytes, end } => {
                    let _ = channel.write(pipe, bytes).await;
                    offset = end;
                }
                Next::End(exit) => return drop(channel.end(exit).await),
            }
            must_redraw = false;
            self.state.send_modify(|state| {
                if let Some(cursor) = state.cursors.iter_mut().find(|it| it.id == cursor_id) {
                    cursor.offset = Some(offset);
                }
            });
        }
    }

    async fn relay_input(&self, channel: &Channel) {
        while let Some(item) = channel.receive().await {
            match item {
                Item::Data(_, bytes) => self.input.push(Some(bytes)).await,
                // A terminal's input ends by a key, and not because one of its viewers has no more.
                Item::End(_) if self.is_terminal => {}
                Item::End(_) => self.input.push(None).await,
            }
        }
    }

    async fn relay_controls(&self, channel: &Channel) {
        while let Some(control) = channel.receive_control().await {
            self.send_control(control);
        }
    }
}

impl process::Streams for Arc<Job> {
    async fn write(&self, pipe: Pipe, bytes: Bytes) {
        let mut changes = self.state.subscribe();
        let caught_up = changes
            .wait_for(|state| !state.cursors.iter().any(|cursor| cursor.is_lagging(&state.output)));
        drop(timeout(SLOW_VIEWER_TIMEOUT, caught_up).await);
        self.state.send_modify(|State { output, cursors, .. }| {
            for cursor in cursors.iter_mut().filter(|cursor| cursor.is_lagging(output)) {
                cursor.offset = None;
            }
            output.push(pipe, &bytes);
        });
    }

    async fn end(&self, exit: Exit) {
        self.state.send_modify(|state| state.output.exit = Some(exit));
    }

    async fn input(&self) -> Option<Bytes> {
        self.input.pop().await?
    }

    async fn control(&self) -> Option<Control> {
        self.controls.pop().await
    }

    async fn closed(&self) {
        drop(self.state.subscribe().wait_for(|state| state.is_abandoned).await);
    }
}
