//! What a run does inside a session: commands whose output it reads, and jobs whose output it logs.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use paddock_protocol::{
    Name, SessionId,
    api::{ExecEnding, Job, SessionState},
    guest::{JobRequest, MAX_CHUNK, Pipe, Process, Target},
};
use paddock_text::encoding::decodable_len;
use tokio::time::{Instant, timeout_at};

use super::{ACTOR, StoredRun, log};
use crate::{
    error::{Error, Result},
    platform::{app::App, objects::Content},
    sessions::{
        self,
        guest::{Attachment, Output},
        lifecycle::SETTLE_LIMIT,
    },
};

pub const MAX_ANSWER_BYTES: usize = 64 << 20;
/// Output goes to the log this often, and this much at a time. That also slows a flood.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_BYTES: usize = 256 * 1024;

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

    /// Waits out a pause, since it is not for a run to end one.
    async fn open(&self, target: Target) -> Result<Attachment> {
        let is_awake = |it: &sessions::Stored| {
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
        let (attachment, mut input) = (self.open(Target::Process(process)).await?, pin!(input));
        while let Some(bytes) = input.try_next().await? {
            for chunk in bytes.chunks(MAX_CHUNK) {
                let _ = attachment.channel.write(Pipe::Stdin, bytes.slice_ref(chunk)).await;
            }
        }
        let _ = attachment.channel.end(None).await;
        Ok(stream::try_unfold((attachment, limit), move |(attachment, room)| async move {
            let Some(bytes) = attachment.result().await? else { return Ok(None) };
            let room = room
                .checked_sub(bytes.len())
                .ok_or_else(|| Error::invalid(format!("it is larger than {} MiB", limit >> 20)))?;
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

    /// Starts the job unless that has been done, and follows it to its end, under `heading` in the log.
    pub async fn job(
        &self,
        phase: &str,
        heading: &str,
        process: Process,
        input: &str,
    ) -> Result<ExecEnding> {
        let name = self.job_name(phase)?;
        let begun = self.run.lock(&self.app.db).await?.run.attempt.job;
        if begun.as_deref() != Some(phase) {
            if self.ask(JobRequest::Show(name.clone())).await?.is_none() {
                let process = Process { leaves_daemons: true, ..process };
                self.ask(JobRequest::Start {
                    name: Some(name),
                    owner: ACTOR.to_owned(),
                    process,
                    input: Some(input.to_owned()),
                })
                .await?;
            }
            let mut locked = self.run.lock(&self.app.db).await?;
            locked.run.attempt.job = Some(phase.to_owned());
            locked.run.job_offset = 0;
            log::append(&mut locked.tx, self.run.id, &log::heading(heading)).await?;
            locked.commit().await?;
        }
        self.follow(phase).await.map_err(|error| match error.code() {
            "not_found" | "exec_refused" => {
                Error::conflict("not_running", "its VM or its host was restarted")
            }
            _ => error,
        })
    }

    /// Copies a job's output to the run's log, from where that left off.
    pub async fn follow(&self, phase: &str) -> Result<ExecEnding> {
        let mut offset = self.run.lock(&self.app.db).await?.run.job_offset;
        let attachment = self
            .open(Target::Job { name: self.job_name(phase)?, offset: Some(offset as u64) })
            .await?;
        let mut pending = Vec::new();
        loop {
            let mut next = Some(attachment.output().await);
            let flush_at = Instant::now() + FLUSH_INTERVAL;
            while let Some(Ok(Output::Data(_, bytes))) = &next {
                pending.extend_from_slice(bytes);
                if pending.len() >= FLUSH_BYTES {
                    tokio::time::sleep_until(flush_at).await;
                    next = None;
                } else {
                    next = timeout_at(flush_at, attachment.output()).await.ok();
                }
            }
            let end = if next.is_none() { decodable_len(&pending) } else { pending.len() };
            let ready: Vec<u8> = pending.drain(..end).collect();
            let (mut text, mut length) =
                (String::from_utf8_lossy(&ready).into_owned(), ready.len() as i64);
            if let Some(Ok(Output::Cut(bytes))) = next {
                text += &format!(
                    "\n{}",
                    log::heading(&format!("{bytes} bytes of output were not kept"))
                );
                length = length.saturating_add_unsigned(bytes);
            }
            let reached = offset.saturating_add(length);
            log::append_output(
                &self.app.db,
                self.run,
                std::mem::replace(&mut offset, reached)..reached,
                &text,
            )
            .await?;
            if let Some(Output::Exit(exit)) = next.transpose()? {
                return Ok(exit.into());
            }
        }
    }
}
