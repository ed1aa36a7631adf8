//! A scripted guest agent. It speaks the real channel, and keeps jobs as the real agent does.

mod script;
mod workspace;

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use paddock_protocol::{
    ChannelId, Name, SnapshotId,
    api::Job,
    guest::{
        Attach, Channel, Closed, Command, Exit, Frame, JobRequest, Link, Pipe, Reply, Request,
        Target,
    },
};
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};

pub use self::script::{Script, Scripts};
use self::workspace::{Effect, Workspace};
use crate::platform::clock;

#[derive(Clone)]
pub struct Guest {
    scripts: Scripts,
    state: watch::Sender<State>,
}

struct State {
    workspace: Workspace,
    jobs: BTreeMap<Name, Effect>,
    channels: HashMap<ChannelId, Channel>,
    /// The command and the input of each job that was started.
    launches: Vec<(Command, String)>,
}

/// Where a channel's output comes from.
enum Source {
    Finished(Effect),
    Job { name: Name, offset: usize },
}

impl Guest {
    pub fn new(name: &str, scripts: Scripts) -> Self {
        let workspace = Workspace::new(name);
        let state = State {
            workspace,
            jobs: BTreeMap::new(),
            channels: HashMap::new(),
            launches: Vec::new(),
        };
        Self { scripts, state: watch::Sender::new(state) }
    }

    pub fn has_running_job(&self) -> bool {
        self.state.borrow().jobs.values().any(|job| job.exit.is_none())
    }

    pub fn has_working_agent(&self) -> bool {
        let state = self.state.borrow();
        state.jobs.iter().any(|(name, job)| name.as_str().ends_with("agent") && job.exit.is_none())
    }

    pub fn last_launch(&self) -> Option<(Command, String)> {
        self.state.borrow().launches.last().cloned()
    }

    pub fn end_jobs(&self, exit: Exit) {
        self.state.send_modify(|state| {
            state.jobs.values_mut().for_each(|job| job.exit = job.exit.or(Some(exit)));
        });
    }

    /// Jobs and channels are in memory, and are lost with it.
    pub fn power_off(&self) {
        self.state.send_modify(|state| {
            state.jobs.clear();
            state.channels.clear();
        });
    }

    pub fn save_as(&self, snapshot: SnapshotId) {
        self.scripts.note_snapshot(snapshot, &self.state.borrow().workspace.script_name);
    }

    pub fn restore(&self, snapshot: SnapshotId, is_rescue: bool) {
        self.power_off();
        self.state.send_modify(|state| {
            if let Some(name) = self.scripts.name_in(snapshot) {
                state.workspace = Workspace::new(&name);
            }
            state.workspace.is_rescue = is_rescue;
        });
    }

    /// Serves one connection from the server.
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let (mut link, request) = Link::accept(stream).await?;
        let Request::Attach(attach) = request else { panic!("only a host asks for {request:?}") };
        let Attach { channel: id, received, open } = *attach;
        let known = self.state.borrow().channels.get(&id).cloned();
        let Some(channel) = known.or_else(|| self.open(id, open?)) else {
            return link.send(Frame::Reply(Reply::Missing("there is no such job".into()))).await;
        };
        link.send(Frame::Reply(Reply::Attached { received: channel.received() })).await?;
        let mut changes = self.state.subscribe();
        tokio::select! {
            carried = channel.carry(link, received) => carried,
            _ = changes.wait_for(|state| !state.channels.contains_key(&id)) => Ok(()),
        }
    }

    /// `None` if the target is a job that does not exist.
    fn open(&self, id: ChannelId, target: Target) -> Option<Channel> {
        let script = self.scripts.get(&self.state.borrow().workspace.script_name);
        let mut source = None;
        self.state.send_modify(|state| source = state.start(&script, target));
        let source = source?;
        let channel = Channel::default();
        self.state.send_modify(|state| drop(state.channels.insert(id, channel.clone())));
        tokio::spawn(discard_input(channel.clone()));
        tokio::spawn(self.clone().write_output(channel.clone(), source));
        Some(channel)
    }

    async fn write_output(self, channel: Channel, source: Source) -> Result<(), Closed> {
        match source {
            Source::Finished(Effect { output, exit }) => {
                let pipe = if exit == Some(Exit::Code(0)) { Pipe::Stdout } else { Pipe::Stderr };
                channel.write(pipe, output.into()).await?;
                channel.end(exit).await
            }
            Source::Job { name, offset } => {
                let output = self.state.borrow().jobs.get(&name).ok_or(Closed)?.output.clone();
                channel.write(Pipe::Stdout, output[offset..].to_owned().into()).await?;
                let exit_in = |state: &State| state.jobs.get(&name)?.exit;
                let mut changes = self.state.subscribe();
                let exit = exit_in(&changes.wait_for(|it| exit_in(it).is_some()).await.unwrap());
                channel.end(exit).await
            }
        }
    }
}

async fn discard_input(channel: Channel) {
    while channel.receive().await.is_some() {}
}

impl State {
    fn start(&mut self, script: &Script, target: Target) -> Option<Source> {
        Some(match target {
            Target::Process(process)
            | Target::Terminal { process, .. }
            | Target::NewJob { process, .. } => {
                Source::Finished(self.workspace.process(script, &process))
            }
            Target::Job { name, offset } => {
                self.jobs.get(&name)?;
                Source::Job { name, offset: offset.unwrap_or(0) as usize }
            }
            Target::Jobs(request) => {
                let names = self.manage(script, request)?;
                let jobs = names.into_iter().map(|name| self.describe(name));
                Source::Finished(Effect::success(json!(jobs.collect::<Option<Vec<_>>>()?)))
            }
            _ => return None,
        })
    }

    /// Returns the names of the jobs concerned.
    fn manage(&mut self, script: &Script, request: JobRequest) -> Option<Vec<Name>> {
        let name = match request {
            JobRequest::List => return Some(self.jobs.keys().cloned().collect()),
            JobRequest::Start { name, process, input, .. } => {
                self.launches.push((process.command, input.unwrap_or_default()));
                let name = name.expect("the scripted guest makes up no names");
                self.jobs.insert(name.clone(), self.workspace.job(script, name.as_str()));
                name
            }
            JobRequest::Signal(name, number) => {
                let exit = &mut self.jobs.get_mut(&name)?.exit;
                exit.get_or_insert(Exit::Signal { number, core_dumped: false });
                name
            }
            JobRequest::Show(name)
            | JobRequest::Resize(name, _)
            | JobRequest::EndInput(name)
            | JobRequest::Remove(name) => name,
        };
        Some(vec![name])
    }

    fn describe(&self, name: Name) -> Option<Job> {
        let job = self.jobs.get(&name)?;
        Some(Job {
            name,
            command: String::new(),
            owner: String::new(),
            pid: None,
            terminal: false,
            attached: false,
            started_at: clock::now(),
            output_bytes: job.output.len() as u64,
            ending: job.exit.map(Into::into),
            note: None,
        })
    }
}
