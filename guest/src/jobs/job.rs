//! One job, and the channels that look on.
//!
//! A job waits for a viewer that would otherwise miss output, but not for long: a laptop that has
//! gone to sleep must not stop it. A viewer that falls behind is told how much it missed.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use paddock_protocol::{
    Name, api,
    guest::{Channel, Command, Control, Exit, Item, Pipe, Process},
};
use tokio::{
    sync::{Mutex, mpsc, watch},
    time::timeout,
};

use super::output::Output;
use crate::process;

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Job {
    pub name: Name,
    pub owner: String,
    pub is_login: bool,
    note: Option<String>,
    command: String,
    is_terminal: bool,
    started_at: DateTime<Utc>,
    pid: OnceLock<u32>,
    state: watch::Sender<State>,
    /// `None` ends the input.
    input: Queue<Option<Bytes>>,
    controls: Queue<Control>,
}

struct State {
    output: Output,
    places: Vec<Place>,
    next_place: u64,
    last_seen: Instant,
    is_abandoned: bool,
    /// Where [`Job::take_unread`] left off.
    read: u64,
}

pub struct Viewer {
    pub channel: Channel,
    /// How many connections carry it now.
    pub connections: watch::Receiver<usize>,
}

struct Place {
    id: u64,
    /// `None` once the job has given up waiting for it.
    offset: Option<u64>,
    connections: watch::Receiver<usize>,
}

struct Queue<T>(mpsc::Sender<T>, Mutex<mpsc::Receiver<T>>);

impl<T> Queue<T> {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel(16);
        Self(sender, Mutex::new(receiver))
    }

    async fn next(&self) -> Option<T> {
        self.1.lock().await.recv().await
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
            places: Vec::new(),
            next_place: 0,
            last_seen: Instant::now(),
            is_abandoned: false,
            read: 0,
        };
        process.env.insert("PADDOCK_PROCESS".to_owned(), name.to_string());
        let job = Arc::new(Self {
            name,
            owner,
            is_login,
            command: command.chars().take(200).collect(),
            is_terminal: size.is_some(),
            note: process.note.take(),
            started_at: Utc::now(),
            pid: OnceLock::new(),
            state: watch::Sender::new(state),
            input: Queue::new(),
            controls: Queue::new(),
        });
        if let Some(pid) = process::start(process, job.clone())? {
            let _ = job.pid.set(pid.as_raw_pid().unsigned_abs());
        }
        Ok(job)
    }

    pub fn describe(&self) -> api::Job {
        let attached = self.is_watched();
        let output = &self.state.borrow().output;
        api::Job {
            name: self.name.clone(),
            command: self.command.clone(),
            owner: self.owner.clone(),
            pid: self.pid.get().copied(),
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

    pub fn kept_bytes(&self) -> usize {
        self.state.borrow().output.cost
    }

    pub fn is_watched(&self) -> bool {
        self.state.borrow().places.iter().any(|place| *place.connections.borrow() > 0)
    }

    pub fn last_seen(&self) -> Instant {
        self.state.borrow().last_seen
    }

    pub fn give_all_input(&self, bytes: Bytes) {
        let _ = (self.input.0.try_send(Some(bytes)), self.input.0.try_send(None));
    }

    pub fn end_input(self: Arc<Self>) {
        tokio::spawn(async move { self.input.0.send(None).await });
    }

    pub async fn feed(self: Arc<Self>, channel: Channel) {
        let feed = async {
            while let Some(Item::Data(_, bytes)) = channel.receive().await {
                let _ = self.input.0.send(Some(bytes)).await;
            }
        };
        let mut state = self.state.subscribe();
        tokio::select! { () = feed => {} _ = state.wait_for(|state| state.output.exit.is_some()) => {} () = channel.closed() => {} }
        let _ = channel.end(Some(Exit::Code(0))).await;
    }

    pub fn take_unread(&self) -> Result<Vec<u8>> {
        let (mut unread, mut is_whole) = (Vec::new(), true);
        self.state.send_modify(|State { output, read, .. }| {
            is_whole = *read >= output.start();
            *read = output.start().max(*read);
            while let Some((_, bytes)) =
                output.read(*read + unread.len() as u64).filter(|_| is_whole)
            {
                unread.extend(bytes);
            }
            unread.truncate(
                unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1),
            );
            *read += unread.len() as u64;
        });
        ensure!(is_whole, "some of its output was not read in time, and is lost");
        Ok(unread)
    }

    pub fn obey(&self, control: Control) {
        if let Control::Resize(size) = control {
            self.state.send_modify(|state| state.output.resize(size));
        }
        let _ = self.controls.0.try_send(control);
    }

    /// Lets go of the pipes, which something outside its process group may still hold.
    pub fn abandon(&self) {
        self.state.send_modify(|state| {
            state.is_abandoned = true;
            state.output.exit.get_or_insert(Exit::Signal { number: 9, core_dumped: false });
        });
    }

    pub fn show(
        self: Arc<Self>,
        Viewer { channel, connections }: Viewer,
        offset: Option<u64>,
    ) -> Result<()> {
        let (end, mut id) = (self.state.borrow().output.end, 0);
        ensure!(offset <= Some(end), "{} has written only {end} bytes so far", self.name);
        self.state.send_modify(|state| {
            id = state.next_place;
            state.next_place += 1;
            state.places.push(Place { id, offset, connections });
        });
        tokio::spawn(async move {
            let all = async {
                tokio::join!(
                    self.send_output(&channel, id, offset),
                    self.take_input(&channel),
                    self.take_controls(&channel)
                )
            };
            tokio::select! {
                biased;
                _ = all => {}
                () = channel.closed() => {}
            }
            self.state.send_modify(|state| {
                state.places.retain(|place| place.id != id);
                state.last_seen = Instant::now();
            });
        });
        Ok(())
    }

    async fn send_output(&self, channel: &Channel, id: u64, from: Option<u64>) {
        let (mut changes, mut offset) = (self.state.subscribe(), from.unwrap_or(0));
        let mut must_draw = from.is_none() && self.is_terminal;
        loop {
            let next = {
                let has_news = |state: &State| {
                    must_draw || state.output.end > offset || state.output.exit.is_some()
                };
                let Ok(state) = changes.wait_for(has_news).await else { return };
                let output = &state.output;
                match output.read(offset) {
                    _ if must_draw => {
                        Ok((Pipe::Stdout, output.drawing().unwrap_or_default(), output.end))
                    }
                    Some((pipe, bytes)) => Ok((pipe, bytes.clone(), offset + bytes.len() as u64)),
                    None if offset < output.start() => Ok((
                        Pipe::Cut,
                        Bytes::copy_from_slice(&(output.start() - offset).to_be_bytes()),
                        output.start(),
                    )),
                    None => Err(output.exit),
                }
            };
            let (pipe, bytes, reached) = match next {
                Ok(next) => next,
                Err(exit) => return drop(channel.end(exit).await),
            };
            let _ = channel.write(pipe, bytes).await;
            (offset, must_draw) = (reached, false);
            self.state.send_modify(|state| {
                state
                    .places
                    .iter_mut()
                    .filter(|place| place.id == id)
                    .for_each(|place| place.offset = Some(offset));
            });
        }
    }

    async fn take_input(&self, channel: &Channel) {
        while let Some(item) = channel.receive().await {
            match item {
                Item::Data(_, bytes) => _ = self.input.0.send(Some(bytes)).await,
                // A terminal's input ends by a key, and not because one of its viewers has no more.
                Item::End(_) if self.is_terminal => {}
                Item::End(_) => _ = self.input.0.send(None).await,
            }
        }
    }

    async fn take_controls(&self, channel: &Channel) {
        while let Some(control) = channel.receive_control().await {
            self.obey(control);
        }
    }
}

impl process::Ends for Arc<Job> {
    async fn write(&self, pipe: Pipe, bytes: Bytes) {
        let is_behind = |output: &Output, place: &Place| {
            place.offset.is_some_and(|offset| output.end - offset > output.limit() as u64 / 2)
        };
        let mut changes = self.state.subscribe();
        let caught_up = changes
            .wait_for(|state| !state.places.iter().any(|place| is_behind(&state.output, place)));
        drop(timeout(PATIENCE, caught_up).await);
        self.state.send_modify(|State { output, places, .. }| {
            places
                .iter_mut()
                .filter(|place| is_behind(output, place))
                .for_each(|place| place.offset = None);
            output.push(pipe, &bytes);
        });
    }

    async fn end(&self, exit: Exit) {
        self.state.send_modify(|state| state.output.exit = Some(exit));
    }

    async fn input(&self) -> Option<Bytes> {
        self.input.next().await?
    }

    async fn control(&self) -> Option<Control> {
        self.controls.next().await
    }

    async fn closed(&self) {
        drop(self.state.subscribe().wait_for(|state| state.is_abandoned).await);
    }
}
