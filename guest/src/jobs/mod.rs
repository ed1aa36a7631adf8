//! Background processes and terminals. They belong to the agent, and channels only look on.

mod job;
mod output;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use paddock_protocol::{
    Name, api,
    guest::{Control, JobRequest, Process, Reply, SIGKILL},
};

use self::job::Job;
pub use self::job::Viewer;
use crate::channels::Missing;

/// Past either of these, the oldest that has ended is forgotten.
const MAX_JOBS: usize = 64;
const MAX_ENDED_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Jobs(Mutex<Vec<Arc<Job>>>);

impl Jobs {
    pub fn answer(&self, request: JobRequest) -> Result<Vec<api::Job>> {
        let job = match request {
            JobRequest::List => return Ok(self.all().iter().map(|job| job.describe()).collect()),
            JobRequest::Show(name) => self.find(&name)?,
            JobRequest::Start { name, owner, process, input } => {
                let job = self.start(name, owner, process, false)?;
                input.into_iter().for_each(|text| job.give_all_input(text.into()));
                job
            }
            JobRequest::Signal(name, number) => {
                self.find(&name).inspect(|job| job.obey(Control::Signal(number)))?
            }
            JobRequest::Resize(name, size) => {
                self.find(&name).inspect(|job| job.obey(Control::Resize(size)))?
            }
            JobRequest::EndInput(name) => {
                self.find(&name).inspect(|job| job.clone().end_input())?
            }
            JobRequest::Remove(name) => {
                let job = self.find(&name)?;
                job.obey(Control::Signal(SIGKILL));
                self.all().retain(|other| other.name != name);
                job.abandon();
                job
            }
        };
        Ok(vec![job.describe()])
    }

    pub fn supervise(&self, prefix: &str, signal: Option<u8>) -> Reply {
        let mut jobs = self.all().clone();
        jobs.retain(|job| job.name.as_str().starts_with(prefix));
        for (job, number) in jobs.iter().filter_map(|job| Some((job, signal?))) {
            job.obey(Control::Signal(number));
        }
        Reply::Jobs {
            output_bytes: jobs.iter().map(|job| job.describe().output_bytes).sum(),
            is_running: jobs.iter().any(|job| !job.has_ended()),
        }
    }

    pub fn watch(&self, name: &Name, offset: Option<u64>, viewer: Viewer) -> Result<()> {
        self.find(name)?.show(viewer, offset)
    }

    pub fn enter_terminal(
        &self,
        name: Option<Name>,
        owner: String,
        process: Process,
        viewer: Viewer,
    ) -> Result<()> {
        let is_wanted = |job: &&Arc<Job>| match &name {
            Some(name) => job.name == *name,
            None => job.is_login && job.owner == owner && !job.is_watched(),
        };
        let running = self
            .all()
            .iter()
            .filter(|job| !job.has_ended())
            .filter(is_wanted)
            .max_by_key(|job| job.last_seen())
            .cloned();
        let Some(job) = running else {
            return self.start(name, owner, process, true)?.show(viewer, Some(0));
        };
        process.terminal.iter().for_each(|terminal| job.obey(Control::Resize(terminal.size)));
        job.show(viewer, None)
    }

    pub fn start(
        &self,
        name: Option<Name>,
        owner: String,
        process: Process,
        is_login: bool,
    ) -> Result<Arc<Job>> {
        let mut jobs = self.all();
        let prefix = if process.terminal.is_some() { "tty" } else { "job" };
        let generated = (1..).filter_map(|number| format!("{prefix}{number}").parse().ok());
        let mut candidates = name
            .into_iter()
            .chain(generated.filter(|free: &Name| jobs.iter().all(|job| job.name != *free)));
        let name = candidates.next().ok_or_else(|| anyhow::anyhow!("no name is free"))?;
        ensure!(
            jobs.iter().all(|job| job.name != name || job.has_ended()),
            "{name} is still running. Choose another name, or end it with `paddock kill`"
        );
        jobs.retain(|job| job.name != name);
        let ended_bytes = |jobs: &[Arc<Job>]| {
            jobs.iter().filter(|job| job.has_ended()).map(|job| job.kept_bytes()).sum::<usize>()
        };
        while (jobs.len() >= MAX_JOBS || ended_bytes(&jobs) > MAX_ENDED_BYTES)
            && let Some(oldest) = jobs.iter().position(|job| job.has_ended())
        {
            jobs.remove(oldest);
        }
        ensure!(
            jobs.len() < MAX_JOBS,
            "the session already has {MAX_JOBS} terminals and background processes. End some first"
        );
        let job = Job::start(name, owner, process, is_login)?;
        jobs.push(job.clone());
        Ok(job)
    }

    pub fn find(&self, name: &Name) -> Result<Arc<Job>> {
        let found = self.all().iter().find(|job| job.name == *name).cloned();
        Ok(found.ok_or_else(|| {
            Missing(format!("the session has no process {name}. `paddock ps` lists them"))
        })?)
    }

    fn all(&self) -> MutexGuard<'_, Vec<Arc<Job>>> {
        let mut jobs = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Nobody comes back for a shell that they have logged out of.
        jobs.retain(|job| !(job.is_login && job.has_ended()));
        jobs
    }
}
