//! What a run does inside a session: commands whose output it reads, and jobs whose output it logs.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use paddock_protocol::{
    Name, SessionId,
    api::{ExecEnding, Job, SessionState},
    guest::{Command, JobRequest, Process, Target, Tool},
    shortage::{LAST_SHORTAGES, LastShortages},
};
use tokio::time::timeout;

use crate::{
    error::{Error, ErrorKind, GuestError, Result, RunError},
    platform::{app::App, objects::Content},
    sessions::{
        self,
        guest::{
            Attachment,
            text::{Piece, TextOutput},
        },
        settling::SETTLE_LIMIT,
    },
    workflows::runs::{locked::ACTOR, log, run::StoredRun, shortage},
};

pub const MAX_ANSWER_BYTES: usize = 64 << 20;
/// How long a guest has to say what it ran out of.
const SHORTAGES_LIMIT: Duration = Duration::from_secs(30);

pub struct Guest<'a> {
    app: &'a Arc<App>,
    run: &'a StoredRun,
    session: SessionId,
}

/// A command's whole input.
pub fn input(bytes: impl Into<Bytes>) -> impl Stream<Item = Result<Bytes>> {
    stream::iter([Ok(bytes.into())])
}

impl<'a> Guest<'a> {
    pub fn new(app: &'a Arc<App>, run: &'a StoredRun, session: SessionId) -> Self {
        Self { app, run, session }
    }

    /// Attaches to the guest. Waits out a pause, since a run must not end a pause.
    async fn open(&self, target: Target) -> Result<Attachment> {
        let is_awake = |it: &sessions::StoredSession| {
            !matches!(it.session.state, SessionState::Pausing | SessionState::Paused)
        };
        loop {
            let stored = sessions::wait(self.app, self.session, SETTLE_LIMIT, is_awake).await?;
            if is_awake(&stored) {
                return Ok(Attachment::unattended(
                    self.app.clone(),
                    ACTOR.to_owned(),
                    stored,
                    target,
                ));
            }
        }
    }

    /// A command's output, which ends in an error if the command fails or prints more than `limit`.
    pub async fn output(
        &self,
        process: Process,
        input: impl Stream<Item = Result<Bytes>>,
        limit: usize,
    ) -> Result<Content> {
        let attachment = self.open(Target::Process(process)).await?;
        attachment.feed(input).await?;
        Ok(stream::try_unfold((attachment, limit), move |(attachment, room)| async move {
            let Some(bytes) = attachment.result().await? else { return Ok(None) };
            let room = room.checked_sub(bytes.len()).ok_or_else(|| {
                RunError::step_failed(format!("it is larger than {} MiB", limit >> 20))
            })?;
            Ok(Some((bytes, (attachment, room))))
        })
        .boxed())
    }

    pub async fn bytes(
        &self,
        process: Process,
        input: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Vec<u8>> {
        self.output(process, input, MAX_ANSWER_BYTES).await?.map_ok(Vec::from).try_concat().await
    }

    pub async fn text(
        &self,
        process: Process,
        input: impl Stream<Item = Result<Bytes>>,
    ) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(process, input).await?).into_owned())
    }

    pub fn job_name(&self, phase: &str) -> Result<Name> {
        format!("{}{phase}", self.run.job_prefix()).parse().map_err(Error::internal)
    }

    /// `None` if the guest has no such job.
    pub async fn ask(&self, request: JobRequest) -> Result<Option<Job>> {
        match self.open(Target::Jobs(request)).await?.answer().await {
            Err(error) if error.is_not_found() => Ok(None),
            answer => answer.map(|[job]: [Job; 1]| Some(job)),
        }
    }

    /// Starts the job unless it has been started, and follows the job to its end, under `heading` in the log.
    pub async fn job(
        &self,
        phase: &str,
        heading: &str,
        process: Process,
        input: &str,
    ) -> Result<ExecEnding> {
        let name = self.job_name(phase)?;
        let begun = self.run.lock(&self.app.db).await?.run.attempt.job;
        if begun.as_deref() != Some(phase)
            && self.ask(JobRequest::Show(name.clone())).await?.is_none()
        {
            let process = Process { leaves_daemons: true, ..process };
            self.ask(JobRequest::Start {
                name: Some(name),
                owner: ACTOR.to_owned(),
                process,
                input: Some(input.to_owned()),
            })
            .await?;
        }
        let ending = self.follow(phase, heading).await.map_err(|error| match error.kind() {
            ErrorKind::Guest(GuestError::NotFound(_) | GuestError::Refused(_)) => {
                Error::from(RunError::JobLost)
            }
            _ => error,
        })?;
        if ending.exit_code != 0 {
            self.note_shortage(phase).await?;
        }
        Ok(ending)
    }

    /// Ends a failed job's output with what the guest ran out of, so that whoever quotes the output's last
    /// lines gives the cause.
    async fn note_shortage(&self, phase: &str) -> Result<()> {
        let ask = async {
            let job = self.ask(JobRequest::Show(self.job_name(phase).ok()?)).await.ok()??;
            let command = Command::Tool(Tool::Read { path: LAST_SHORTAGES.to_owned() });
            let file = self.open(Target::Process(Process { command, ..Process::default() })).await;
            let last = file.ok()?.answer::<LastShortages>().await.unwrap_or_default();
            Some((job.started_at, last))
        };
        let Ok(Some((started_at, last))) = timeout(SHORTAGES_LIMIT, ask).await else {
            return Ok(());
        };
        let size = sessions::load(&self.app.db, self.session).await?.session.size;
        let last_lines = log::last_lines(&log::tail(&self.app.db, self.run.id).await?);
        let text = shortage::explain(&last, started_at, &last_lines, size);
        // A step that is taken again finds its own note.
        let Some(text) = text.filter(|_| shortage::noted_in(&last_lines).is_none()) else {
            return Ok(());
        };
        let mut locked = self.run.lock(&self.app.db).await?;
        log::note(&mut locked.tx, self.run.id, &text).await?;
        locked.commit().await
    }

    /// Returns how much of the job's output the log has. A job that is new to the log gets its heading.
    async fn resume_log(&self, phase: &str, heading: &str) -> Result<i64> {
        let mut locked = self.run.lock(&self.app.db).await?;
        if locked.run.attempt.job.as_deref() == Some(phase) {
            return Ok(locked.run.job_offset);
        }
        locked.run.attempt.job = Some(phase.to_owned());
        locked.run.job_offset = 0;
        log::append(&mut locked.tx, self.run.id, &log::heading(heading)).await?;
        locked.commit().await.map(|()| 0)
    }

    /// Copies a job's output to the run's log, from where the log left off.
    pub async fn follow(&self, phase: &str, heading: &str) -> Result<ExecEnding> {
        let mut offset = self.resume_log(phase, heading).await?;
        let attachment = self
            .open(Target::Job { name: self.job_name(phase)?, offset: Some(offset as u64) })
            .await?;
        let mut output = TextOutput::new(&attachment);
        loop {
            let (text, length) = match output.next().await? {
                Piece::Text { text, length } => (text, length as u64),
                Piece::Cut(bytes) => {
                    let heading = log::heading(&format!("{bytes} bytes of output were not kept"));
                    (format!("\n{heading}"), bytes)
                }
                Piece::Exit(exit) => return Ok(exit.into()),
            };
            let reached = offset.saturating_add_unsigned(length);
            log::append_output(&self.app.db, self.run, offset..reached, &text).await?;
            offset = reached;
        }
    }
}
