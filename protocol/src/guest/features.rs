//! What an agent can do beyond the first release.
//!
//! A paused session and a snapshot keep the agent that they booted with. Such an agent drops a
//! connection whose request it cannot read, and skips a field that it does not know. So an agent lists
//! its features in its greeting, and a [`Link`](super::Link) sends no frame that needs another feature.
//!
//! To add a request, a tool, or a field that must not be skipped: add a [`Feature`], list it in
//! [`Features::current`], and return it from the `needs` of the message.

use std::{collections::BTreeSet, io};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::{Command, Control, HomePath, JobRequest, Process, Request, Target, Tool};

/// As an error, a feature is one that the agent lacks. Its text completes "the agent cannot".
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error,
)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    #[error("find a path that starts with `~`")]
    HomePaths,
    #[error("tell a command that its output was closed")]
    CloseOutput,
    #[error("unpack an image's layers")]
    DeclaredCompression,
    #[error("sync a folder")]
    Sync,
    #[error("build a template with its user and its folder")]
    ImageConfig,
    #[error("keep its clock in time")]
    AdjustClock,
    #[error("say how much of its memory is free")]
    MeasureMemory,
}

impl Feature {
    /// The feature whose lack made a link fail with `error`.
    pub fn missing_in(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

/// The first release declares none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Features(BTreeSet<Feature>);

impl Features {
    /// What this release's agent has.
    pub fn current() -> Self {
        Self(BTreeSet::from([
            Feature::HomePaths,
            Feature::CloseOutput,
            Feature::DeclaredCompression,
            Feature::Sync,
            Feature::ImageConfig,
            Feature::AdjustClock,
            Feature::MeasureMemory,
        ]))
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.0.contains(&feature)
    }

    /// Fails if an agent with these features lacks any of `needs`.
    pub(super) fn require(&self, needs: Vec<Feature>) -> io::Result<()> {
        match needs.into_iter().find(|feature| !self.has(*feature)) {
            Some(missing) => Err(io::Error::new(io::ErrorKind::Unsupported, missing)),
            None => Ok(()),
        }
    }
}

/// A newer agent may declare more than this release knows.
impl<'de> Deserialize<'de> for Features {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let declared = Vec::<Value>::deserialize(deserializer)?;
        Ok(Self(declared.iter().filter_map(|name| Feature::deserialize(name).ok()).collect()))
    }
}

// The matches below have no wildcard, so that the compiler asks what a new variant or field needs.

impl Request {
    pub(super) fn needs(&self) -> Vec<Feature> {
        match self {
            Self::Attach(attach) => attach.open.iter().flat_map(Target::needs).collect(),
            Self::AdjustClock(_) => vec![Feature::AdjustClock],
            Self::MeasureMemory => vec![Feature::MeasureMemory],
            Self::Identify(_)
            | Self::Sync
            | Self::Settle(_)
            | Self::PowerOff
            | Self::FollowAudit { .. }
            | Self::MeasureAudit
            | Self::IsBusy
            | Self::Jobs { .. } => Vec::new(),
        }
    }
}

impl Target {
    fn needs(&self) -> Vec<Feature> {
        match self {
            Self::Process(process)
            | Self::Terminal { process, .. }
            | Self::NewJob { process, .. }
            | Self::Jobs(JobRequest::Start { process, .. }) => process.needs(),
            Self::Jobs(
                JobRequest::List
                | JobRequest::Show(_)
                | JobRequest::Signal(..)
                | JobRequest::Resize(..)
                | JobRequest::EndInput(_)
                | JobRequest::Remove(_),
            )
            | Self::Job { .. }
            | Self::JobInput(_)
            | Self::Unread(_)
            | Self::Connect(_)
            | Self::Listen { .. }
            | Self::Accepted(_) => Vec::new(),
        }
    }
}

impl Process {
    fn needs(&self) -> Vec<Feature> {
        let Self {
            command,
            user: _,
            cwd: _,
            env: _,
            terminal: _,
            timeout_seconds: _,
            leaves_daemons: _,
            note: _,
            git: _,
        } = self;
        let for_command = match command {
            Command::Tool(tool) => tool.needs(),
            Command::LoginShell | Command::Shell(_) | Command::Argv(_) | Command::Sftp => None,
        };
        let names_home = self.clone().paths_mut().any(|path| HomePath::parse(path).is_some());
        for_command.into_iter().chain(names_home.then_some(Feature::HomePaths)).collect()
    }
}

impl Tool {
    fn needs(&self) -> Option<Feature> {
        match self {
            Self::Sync { path: _ } => Some(Feature::Sync),
            Self::ApplyLayer { .. } => Some(Feature::DeclaredCompression),
            Self::AdoptImage
            | Self::Buildah { arguments: _ }
            | Self::GiveWorkspace { user: _ }
            | Self::Configure(_) => Some(Feature::ImageConfig),
            Self::Unpack { path: _ }
            | Self::Pack { path: _ }
            | Self::Read { path: _ }
            | Self::Write { path: _, mode: _, modified_at: _, seal: _ }
            | Self::Stat { path: _ }
            | Self::List { path: _, after: _, limit: _ }
            | Self::MakeFolder { path: _ }
            | Self::Move { from: _, to: _ }
            | Self::Remove { path: _, recursive: _ }
            | Self::Usage
            | Self::Watch { path: _, recursive: _ } => None,
        }
    }
}

impl Control {
    pub(super) fn needs(self) -> Option<Feature> {
        match self {
            Self::CloseOutput => Some(Feature::CloseOutput),
            Self::Resize(_) | Self::Signal(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::*;
    use crate::{
        ChannelId,
        guest::{Attach, Channel, Frame, Link},
    };

    /// A link to an agent that has sent this greeting, and the agent's end of that link.
    async fn greeted_with(hello: &str) -> (Link<DuplexStream>, DuplexStream) {
        let (ours, mut agent) = tokio::io::duplex(4096);
        agent.write_u32(1 + hello.len() as u32).await.unwrap();
        agent.write_all(format!("\0{hello}").as_bytes()).await.unwrap();
        (Link::connect(ours).await.unwrap(), agent)
    }

    fn reading(path: &str) -> Frame {
        let command = Command::Tool(Tool::Read { path: path.to_owned() });
        let open = Some(Target::Process(Process { command, ..Process::default() }));
        let attach = Attach { channel: ChannelId::generate(), received: 0, open };
        Frame::Request(Box::new(Request::Attach(Box::new(attach))))
    }

    #[tokio::test]
    async fn the_first_releases_agent_is_sent_nothing_that_it_would_misread() {
        let (mut link, mut agent) = greeted_with(r#"{"hello": {"version": 1}}"#).await;
        let refusal = link.send(reading("~/notes")).await.unwrap_err();
        assert_eq!(Feature::missing_in(&refusal), Some(Feature::HomePaths));
        link.send(reading("plain")).await.unwrap();

        let channel = Channel::default();
        channel.send_control(Control::CloseOutput);
        let refusal = channel.carry(link, 0).await.unwrap_err();
        assert_eq!(Feature::missing_in(&refusal), Some(Feature::CloseOutput));

        let mut sent = Vec::new();
        agent.read_to_end(&mut sent).await.unwrap();
        let sent = String::from_utf8_lossy(&sent);
        assert!(sent.contains("plain") && !sent.contains("notes") && !sent.contains("control"));
    }

    #[tokio::test]
    async fn a_newer_agents_unknown_features_are_skipped() {
        let hello = r#"{"hello": {"version": 1, "features": ["telepathy", "home_paths", 7]}}"#;
        let (mut link, _agent) = greeted_with(hello).await;
        link.send(reading("~/notes")).await.unwrap();
    }
}
