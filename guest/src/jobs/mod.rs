//! Background processes and terminals. Jobs belong to the agent, so they outlive the channels that
//! attach to them.

mod job;
mod output;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use paddock_protocol::{
    Name, api,
    guest::{Control, JobRequest, Process, Reply},
};

use self::job::Job;
pub use self::job::Viewer;

/// Past either limit, the oldest job that has ended is forgotten.
const MAX_JOBS: usize = 64;
const MAX_ENDED_BYTES: usize = 32 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the session has no process {0}. `paddock ps` lists them")]
pub struct NoSuchJob(Name);

#[derive(Default)]
pub struct Jobs(Mutex<Vec<Arc<Job>>>);

impl Jobs {
    pub fn handle(&self, request: JobRequest) -> Result<Vec<api::Job>> {
        let job = match request {
            JobRequest::List => return Ok(self.lock().iter().map(|job| job.describe()).collect()),
            JobRequest::Show(name) => self.find(&name)?,
            JobRequest::Start { name, owner, process, input } => {
                let job = self.start(name, owner, process, false)?;
                if let Some(text) = input {
                    job.set_input(text.into());
                }
                job
            }
            JobRequest::Signal(name, number) => {
                self.find(&name).inspect(|job| job.send_control(Control::Signal(number)))?
            }
            JobRequest::Resize(name, size) => {
                self.find(&name).inspect(|job| job.send_control(Control::Resize(size)))?
            }
            JobRequest::EndInput(name) => {
                self.find(&name).inspect(|job| job.clone().end_input())?
            }
            JobRequest::Remove(name) => {
                let job = self.find(&name)?;
                self.lock().retain(|other| other.name != name);
                job.abandon();
                job
            }
        };
        Ok(vec![job.describe()])
    }

    /// Sums up the jobs whose names start with `prefix`, after sending them `signal`.
    pub fn summarize(&self, prefix: &str, signal: Option<u8>) -> Reply {
        let mut jobs = self.lock().clone();
        jobs.retain(|job| job.name.as_str().starts_with(prefix));
        if let Some(number) = signal {
            jobs.iter().for_each(|job| job.send_control(Control::Signal(number)));
        }
        Reply::Jobs {
            output_bytes: jobs.iter().map(|job| job.describe().output_bytes).sum(),
            is_running: jobs.iter().any(|job| !job.has_ended()),
        }
    }

    /// Attaches to the named terminal, or to the login that the owner left last. Starts one if need be.
    pub fn attach_terminal(
        &self,
        name: Option<Name>,
        owner: String,
        process: Process,
        viewer: Viewer,
    ) -> Result<()> {
        let is_wanted = |job: &&Arc<Job>| match &name {
            Some(name) => job.name == *name,
            None => job.is_login && job.owner == owner && !job.is_attached(),
        };
        let running = self
            .lock()
            .iter()
            .filter(|job| !job.has_ended())
            .filter(is_wanted)
            .max_by_key(|job| job.last_seen())
            .cloned();
        let Some(job) = running else {
            return self.start(name, owner, process, true)?.attach(viewer, Some(0));
        };
        if let Some(terminal) = process.terminal {
            job.send_control(Control::Resize(terminal.size));
        }
        job.attach(viewer, None)
    }

    pub fn start(
        &self,
        name: Option<Name>,
        owner: String,
        process: Process,
        is_login: bool,
    ) -> Result<Arc<Job>> {
        let mut jobs = self.lock();
        let prefix = if process.terminal.is_some() { "tty" } else { "job" };
        let name = name.or_else(|| unused_name(&jobs, prefix)).context("no name is free")?;
        ensure!(
            jobs.iter().all(|job| job.name != name || job.has_ended()),
            "{name} is still running. Choose another name, or end it with `paddock kill`"
        );
        jobs.retain(|job| job.name != name);
        evict_ended(&mut jobs);
        ensure!(
            jobs.len() < MAX_JOBS,
            "the session already has {MAX_JOBS} terminals and background processes. End some first"
        );
        let job = Job::start(name, owner, process, is_login)?;
        jobs.push(job.clone());
        Ok(job)
    }

    pub fn find(&self, name: &Name) -> Result<Arc<Job>, NoSuchJob> {
        let found = self.lock().iter().find(|job| job.name == *name).cloned();
        found.ok_or_else(|| NoSuchJob(name.clone()))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Job>>> {
        let mut jobs = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Nobody comes back for a shell that they have logged out of.
        jobs.retain(|job| !(job.is_login && job.has_ended()));
        jobs
    }
}

fn unused_name(jobs: &[Arc<Job>], prefix: &str) -> Option<Name> {
    let mut names = (1..).filter_map(|number| format!("{prefix}{number}").parse().ok());
    names.find(|name: &Name| jobs.iter().all(|job| job.name != *name))
}

/// Makes room for one more job, as far as jobs that have ended can give way.
fn evict_ended(jobs: &mut Vec<Arc<Job>>) {
    let ended_bytes = |jobs: &[Arc<Job>]| {
        jobs.iter().filter(|job| job.has_ended()).map(|job| job.memory_bytes()).sum::<usize>()
    };
    while (jobs.len() >= MAX_JOBS || ended_bytes(jobs) > MAX_ENDED_BYTES)
        && let Some(oldest) = jobs.iter().position(|job| job.has_ended())
    {
        jobs.remove(oldest);
    }
}
