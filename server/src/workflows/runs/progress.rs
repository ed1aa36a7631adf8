//! How far a run has come, as it is stored.

use chrono::{DateTime, Utc};
use paddock_protocol::{
    BuildId, Name, SessionId, SnapshotId,
    api::{Check, Confinement, Diffstat, ExecEnding, RiskyFile, RunLimits, RunOutcome},
};
use serde::{Deserialize, Serialize};

use super::{
    dependencies::InstallProgress, instructions::Instructions, outages::Outages,
    protected::Findings, retries::Series,
};
use crate::{error::Result, platform::requester};

/// An outcome, and the reason for it.
pub type Verdict = (RunOutcome, String);

/// What lasts from one attempt to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub started_at: Option<DateTime<Utc>>,
    pub environment: EnvironmentProgress,
    pub install: InstallProgress,
    /// The commit that the clone checked out.
    pub cloned_commit: Option<String>,
    pub setup: Option<Setup>,
    /// The snapshot that was taken before the agent first started.
    pub snapshot: Option<SnapshotId>,
    /// Set once the agent can start. From then on the session may hold work.
    pub base_commit: Option<String>,
    pub save: Option<Save>,
    /// A save that has work which `save` may lack.
    pub earlier_save: Option<Save>,
    /// Which of the session's wakes the last final save was for. A later wake may have brought changes.
    pub saved_wake: Option<i64>,
    pub inspection: Option<Inspection>,
    /// The check on the base commit.
    pub baseline: Option<Check>,
    /// The agent has been under way, so it has a conversation to resume.
    pub has_history: bool,
    /// The commit that the server last pushed.
    pub pushed: Option<String>,
    pub pull_request: Option<String>,
    pub publication: Publication,
    pub agents_artifacts: Artifacts,
    pub checks_artifacts: Artifacts,
    /// For the receipt: what the session was allowed when the run last ended.
    pub confinement: Option<Confinement>,
    /// The cost as of the run's last end, for when the events have been pruned.
    pub cost_usd: f64,
}

/// The files that `--artifact` has kept of one session.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Artifacts {
    /// In the object store: the contents of `files`, one after another.
    pub object: Option<String>,
    /// Each path, with its size.
    pub files: Vec<(String, u64)>,
    /// Why matching files are missing.
    pub omission: Option<String>,
}

/// The way to the template with the project's own environment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EnvironmentProgress {
    pub awaited: Option<AwaitedBuild>,
    /// How many builds the run has waited for.
    pub builds: u32,
    /// The sessions of those builds, whose denials count as the run's.
    pub builders: Vec<SessionId>,
    /// Set once the template is built.
    pub template: Option<Name>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AwaitedBuild {
    pub id: BuildId,
    /// Up to where the build's log is in the run's log.
    pub cursor: i64,
}

/// What is known of the run's branch at its forge.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Publication {
    /// `None` for the workspace's own name of the branch.
    pub branch: Option<String>,
    /// The secret of the last push.
    pub secret: Option<String>,
    /// The latest commits that the server has begun to push. The forge may have taken any of them.
    pub offered: Vec<String>,
    /// The branch's tip when it was last seen, if anyone else has committed to the branch.
    pub shared_tip: Option<String>,
    /// The commit that the pull request last described.
    pub proposed: Option<String>,
    /// The server has made the pull request a draft.
    pub is_draft: bool,
    /// The [`CiChanges::digest`] of the last result that a person has had pushed.
    pub approved_ci: Option<String>,
    /// The latest of the comments that cannot be resolved, and that the agent has been given.
    pub handed_over: Vec<String>,
}

/// What came of opening a run's pull request without a person.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PullRequestResult {
    Opened,
    /// Nothing was pushed, because the work changes these CI files.
    Held(Vec<String>),
    Failed(String),
}

/// What a result does to the files that tell a CI system what to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CiChanges {
    /// The first of those files.
    pub paths: Vec<String>,
    /// Of the paths and the new contents of them all.
    pub digest: String,
}

/// What the set-up left.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub base_commit: String,
    /// The first of the files that the set-up made or changed in the repository.
    pub files: Vec<String>,
    /// In the object store: the whole record, which each save is given.
    pub object: String,
}

/// What starts afresh with each attempt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempt {
    pub number: i64,
    pub prompt: Option<String>,
    pub resumes: bool,
    pub series: Series,
    /// The [`Progress::result`] that the attempt started from.
    pub result_before: Option<String>,
    /// What the failed check of the attempt before has printed.
    pub failed_check: Option<String>,
    /// The pull request's failed CI checks, for after the prompt.
    pub ci_report: Option<String>,
    pub instructions: Instructions,
    /// Who asked for the run. The trail is told once the run has a session.
    pub requester: Option<requester::Saved>,
    pub limits: RunLimits,
    pub started_at: Option<DateTime<Utc>>,
    pub deadline: Option<DateTime<Utc>>,
    /// What earlier attempts had cost.
    pub cost_before_usd: f64,
    pub waiting_for: Option<String>,
    /// The guest's job whose output the log is following. If the guest has no such job, the job was lost.
    pub job: Option<String>,
    pub is_under_way: bool,
    /// The workspace has yet to be brought up to date with the run's branch at the forge.
    pub must_catch_up: bool,
    /// What the agent is told of others' commits, after its prompt.
    pub notice: Option<String>,
    pub outages: Outages,
    /// What webhooks have been told needs attention.
    pub alerts: Vec<String>,

    /// Why the server wants the attempt ended.
    pub stop: Option<Verdict>,
    /// How the agent's job ended, or else why it was given up on.
    pub exit: Option<Result<ExecEnding, Verdict>>,
    /// How the agent's part went, before its work is looked at.
    pub ending: Option<Verdict>,
    /// When the session was sealed. From then on the agent could reach nothing.
    pub sealed_at: Option<DateTime<Utc>>,
    pub last_words: Option<String>,

    pub final_save: FinalSave,
    /// Why the latest save failed.
    pub save_error: Option<String>,
    /// The result, as last saved.
    pub commit: Option<String>,
    pub has_kept_artifacts: bool,

    /// The session that is rescuing or checking the work.
    pub helper: Option<SessionId>,
    /// Nothing has run in `helper` but the inspection.
    pub is_helper_clean: bool,
    pub helpers_started: u32,
    pub is_inspected: bool,
    /// Why the work could not be inspected, and so not checked either.
    pub inspection_error: Option<String>,
    pub check: Option<Check>,
    /// The end of what `check` has printed, if it failed. The report has only the last lines.
    pub check_output: Option<String>,
    pub check_with_base_tests: Option<Check>,
    /// The last lines of a set-up that failed when it ran again, over the work.
    pub setup_failure: Option<String>,

    /// The deadline had passed when the next attempt was due.
    pub is_out_of_time: bool,
    pub pull_request: Option<PullRequestResult>,

    /// The attempt had ended, and its session is being saved again.
    pub reopening: Option<Reopening>,
    /// The result is no longer the one that the agent left.
    pub is_changed_afterwards: bool,
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinalSave {
    #[default]
    Due,
    /// The session's own VM could not save everything.
    NeedsRescue,
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reopening {
    /// A person is at work in the session, which therefore stays awake and keeps its egress.
    pub leaves_awake: bool,
    /// The result when the attempt had ended.
    pub commit: Option<String>,
}

/// One version of the saved work. The guest's word decides what is in a save, so every field is a claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Save {
    pub saved_at: DateTime<Utc>,
    /// In the object store: the bundle. `None` if nothing is new.
    pub object: Option<String>,
    /// The contents of the LFS files in the bundle.
    pub lfs: Option<LfsArchive>,
    /// The result. `None` if it is the base commit.
    pub commit: Option<String>,
    /// The names and commits of all else that was saved.
    pub others: Vec<(String, String)>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LfsArchive {
    /// In the object store.
    pub object: String,
    /// How many of the archive's first files belong to the result.
    pub in_result: usize,
}

/// What a save says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// The other work of this name could be the result as well.
    Candidate(String),
    /// A rebase, a merge or the like was left half done.
    Unfinished(String),
    /// This submodule or other repository has work, which the result cannot hold.
    Elsewhere(String),
    /// The only work is in the stash.
    Stashed,
    /// The result does not descend from the base commit.
    Unrelated,
    /// The repository's own history was gone, so its files were saved against the base.
    HistoryLost,
    Unsaved(String),
    /// The set-up changed this file, and the agent changed it further or moved it.
    Mixed(String),
    /// This path is new in the workspace, and in no checkout.
    Outside(String),
    /// The result ends in a commit that the save made, without running this hook.
    HookSkipped(String),
}

/// Facts about a result, from a VM in which none of the agent's code had run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inspection {
    /// The commit that these facts are about.
    pub commit: Option<String>,
    /// The commit's tree.
    pub tree: Option<String>,
    /// The newer commit of the base branch that the work has taken in, and that these facts are counted from.
    pub merge_base: Option<String>,
    /// Some of the commits that the result descends from: the newest, and the shared branch's tip if it is one.
    pub ancestors: Vec<String>,
    pub diffstat: Diffstat,
    pub risky_files: Vec<RiskyFile>,
    /// In the object store: the diff, unless the diff is empty or too large.
    pub object: Option<String>,
    pub diff_sha256: Option<String>,
    pub ci_changes: Option<CiChanges>,
    /// In the object store: a bundle of the result alone, if the save's bundle holds other work too.
    pub result_object: Option<String>,
    pub tests: Findings,
}

impl Save {
    pub fn unsaved(&self) -> Vec<&str> {
        self.noted(|note| if let Note::Unsaved(path) = note { Some(path) } else { None })
    }

    pub fn mixed(&self) -> Vec<&str> {
        self.noted(|note| if let Note::Mixed(path) = note { Some(path) } else { None })
    }

    pub fn noted(&self, text_of: fn(&Note) -> Option<&String>) -> Vec<&str> {
        self.notes.iter().filter_map(text_of).map(String::as_str).collect()
    }

    fn is_damaged(&self) -> bool {
        self.notes.iter().any(|note| matches!(note, Note::Unsaved(_) | Note::HistoryLost))
    }

    /// Whether work that `older` has may be missing here, without the agent having replaced that work.
    pub fn is_worse_than(&self, older: &Self) -> bool {
        let is_emptied = self.object.is_none() || (self.commit.is_none() && older.commit.is_some());
        older.object.is_some() && (is_emptied || (self.is_damaged() && !older.is_damaged()))
    }
}

impl Publication {
    const MAX_OFFERED: usize = 50;
    const MAX_HANDED_OVER: usize = 1000;

    pub fn note_handed_over(&mut self, comments: Vec<String>) {
        self.handed_over.splice(..0, comments);
        self.handed_over.truncate(Self::MAX_HANDED_OVER);
    }

    pub fn offer(&mut self, commit: &str) {
        self.offered.retain(|it| it != commit);
        self.offered.insert(0, commit.to_owned());
        self.offered.truncate(Self::MAX_OFFERED);
    }
}

impl Progress {
    pub fn head_commit(&self) -> Option<&String> {
        self.save.as_ref()?.commit.as_ref()
    }

    /// `None` if the work has changed since it was inspected.
    pub fn current_inspection(&self) -> Option<&Inspection> {
        self.inspection.as_ref().filter(|it| it.commit.as_ref() == self.head_commit())
    }

    /// Stands for the files of the result, so a commit that changes no file leaves it as it is. `None` for the base's.
    pub fn result(&self) -> Option<&String> {
        match self.current_inspection() {
            Some(inspection) if inspection.diffstat.files == 0 => None,
            inspection => inspection.and_then(|it| it.tree.as_ref()).or(self.head_commit()),
        }
    }

    /// The names of all that the run has in the object store.
    pub fn objects(&self) -> Vec<String> {
        let saves = [&self.save, &self.earlier_save].into_iter().flatten();
        let lfs = saves.clone().filter_map(|save| Some(save.lfs.as_ref()?.object.clone()));
        let saves = saves.map(|save| &save.object);
        let inspected = self.inspection.iter().flat_map(|it| [&it.object, &it.result_object]);
        let record = self.setup.iter().map(|setup| setup.object.clone());
        let inputs = self.install.inputs.iter().map(|inputs| inputs.object.clone());
        let artifacts = [&self.agents_artifacts.object, &self.checks_artifacts.object];
        saves
            .chain(inspected)
            .chain(artifacts)
            .flatten()
            .cloned()
            .chain(lfs)
            .chain(record)
            .chain(inputs)
            .collect()
    }
}
