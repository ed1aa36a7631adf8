//! Commands in one of a build's sessions, with their output in the build's log.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use paddock_protocol::{
    SessionId,
    api::ExecEnding,
    guest::{Channel, Command, Exit, Process, Target, Tool},
};

use super::{denials, log::Log};
use crate::{
    error::{Result, TemplateError},
    platform::app::App,
    sessions::{
        self,
        guest::{
            Attachment,
            text::{Piece, TextOutput},
        },
    },
};

#[derive(Clone, Copy)]
pub struct Guest<'a> {
    pub app: &'a Arc<App>,
    pub actor: &'a str,
    pub session: SessionId,
    pub log: &'a Log,
}

pub fn as_root(command: Command) -> Process {
    let user = Some("root".to_owned());
    Process { command, user, cwd: Some("/".to_owned()), ..Process::default() }
}

impl Guest<'_> {
    pub async fn start(&self, process: Process) -> Result<Attachment> {
        let stored = sessions::load(&self.app.db, self.session).await?;
        let target = Target::Process(process);
        let actor = self.actor.to_owned();
        Ok(Attachment::start(self.app.clone(), actor, stored, target, Channel::default()))
    }

    pub async fn tool(&self, tool: Tool, input: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        self.run(as_root(Command::Tool(tool)), input).await
    }

    /// Succeeds only once the input has been read to its end, which is when a layer's digest is known.
    pub async fn run(
        &self,
        process: Process,
        input: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        let is_tool = matches!(process.command, Command::Tool(_));
        let attachment = self.start(process).await?;
        let follow = async {
            let mut output = TextOutput::new(&attachment);
            let mut tail = OutputTail::default();
            let exit = loop {
                match output.next().await? {
                    Piece::Text { text, .. } => {
                        tail.push(&text);
                        self.log.output(&text).await?;
                    }
                    Piece::Cut(_) => {}
                    Piece::Exit(exit) => break exit,
                }
            };
            attachment.channel.close();
            let hint = match exit {
                Exit::Code(0) => return Ok(()),
                _ if tail.tells_of_full_disk() => {
                    ". The disk is full. Raise `disk` in the template, or give `--disk`".to_owned()
                }
                _ if is_tool => format!(". {}", tail.last_line()),
                _ => denials::explain(self.app, self.session).await?,
            };
            let status = ExecEnding::from(exit).exit_code;
            Err(TemplateError::build_failed(format!("it ended with status {status}{hint}")))
        };
        tokio::try_join!(attachment.feed(input), follow).map(drop)
    }
}

/// The end of a step's output, which is kept even where the log had no room for it.
#[derive(Default)]
struct OutputTail(String);

impl OutputTail {
    /// Enough bytes to reach back from a package manager's summary to the error that caused the summary.
    const BYTES: usize = 4096;

    fn push(&mut self, text: &str) {
        self.0.push_str(text);
        self.0.drain(..self.0.floor_char_boundary(self.0.len().saturating_sub(Self::BYTES)));
    }

    /// Go's programs write the message in lower case.
    fn tells_of_full_disk(&self) -> bool {
        self.0.to_ascii_lowercase().contains("no space left")
    }

    fn last_line(&self) -> String {
        self.0.trim_end().lines().last().unwrap_or_default().chars().take(300).collect()
    }
}
