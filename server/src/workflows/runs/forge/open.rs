//! `paddock pr`. Whatever the forge can tell beforehand is asked before anything is pushed.

use std::time::Duration;

use paddock_protocol::{
    Name,
    api::{OpenPullRequest, RunOutcome, RunState, SessionState, User},
    event::Action,
    run::saved::EMPTY_BASE,
};
use paddock_text::{pull_request, pull_request::Evidence};

use super::{
    api::Api,
    branch::{self, Pushes, Tip},
    client::Client,
    git::{Pack, Remote, Service},
    kind::{Description, Kind, Pull, PullState},
    lfs,
    permission::{check_ceiling, is_unavailable, refused, unavailable},
};
use crate::{
    catalog::secrets::forges::git_user,
    error::Result,
    platform::{app::App, clock, leases::Lease},
    workflows::runs::{
        locked::Locked,
        machine::Event,
        progress::Progress,
        reopen::{self, Before},
        report,
        run::{self, StoredRun},
    },
};

const RECHECK_LIMIT: Duration = Duration::from_secs(3600);

/// Pushes the run's result, and opens or updates its pull request. Calls for one run take turns, so each
/// finds what the one before has done.
pub async fn open(app: &App, user: &User, run: &StoredRun, request: OpenPullRequest) -> Result<()> {
    let (client, repo) = connect(app, user, run, request.secret.as_ref()).await?;
    let publish = Box::pin(async {
        let run = up_to_date(app, user, run).await?;
        let proposal = Proposal::new(app, user, &run, &client, repo).await?;
        proposal.publish(request.title.as_deref()).await
    });
    take_turn(app, run).await?.hold(publish).await
}

/// Like [`open`], as the last step of a run that has yet to end.
pub(super) async fn open_unattended(app: &App, owner: &User, run: &StoredRun) -> Result<()> {
    let (client, repo) = connect(app, owner, run, None).await?;
    let publish = Box::pin(async {
        let run = run.refreshed(&app.db).await?;
        Proposal::new(app, owner, &run, &client, repo).await?.publish(None).await
    });
    take_turn(app, run).await?.hold(publish).await
}

/// Also returns the repository's address.
pub(super) async fn connect<'a>(
    app: &App,
    user: &User,
    run: &'a StoredRun,
    secret: Option<&Name>,
) -> Result<(Client, &'a str)> {
    let name = &run.name;
    let repo = run.plan.request.repo.as_ref().ok_or_else(|| {
        refused(format!("{name} has no origin. `paddock pull {name}`, and push it yourself"))
    })?;
    check_ceiling(app, run, repo, &run.published_branch()).await?;
    Ok((Client::for_run(app, run, user.id, repo, secret.map(Name::as_str)).await?, repo))
}

async fn take_turn(app: &App, run: &StoredRun) -> Result<Lease> {
    let name = format!("pull request {}", run.id);

    app.leases
        .take_within(&name, RECHECK_LIMIT)
        .await?
        .ok_or_else(|| refused(format!("another `paddock pr {}` is still at work", run.name)))
}

/// One result of a run, on its way to the forge.
struct Proposal<'a> {
    app: &'a App,
    user: &'a User,
    run: &'a StoredRun,
    commit: &'a String,
    client: &'a Client,
    api: Api<'a>,
}

impl<'a> Proposal<'a> {
    async fn new(
        app: &'a App,
        user: &'a User,
        run: &'a StoredRun,
        client: &'a Client,
        repo: &str,
    ) -> Result<Self> {
        let commit = run.progress.head_commit().ok_or_else(|| report::no_result(run))?;
        Ok(Self { app, user, run, commit, client, api: Api::discover(client, repo).await? })
    }

    fn is_unattended(&self) -> bool {
        self.run.state != RunState::Ended
    }

    async fn publish(&self, title: Option<&str>) -> Result<()> {
        let Self { app, run, api, .. } = self;
        let address = api.location.address();
        api.require_scope().await?;
        let remote = self.list().await?;
        let mut branch = run.published_branch();
        let mut tip = Pushes::of(&app.db, run).await?.classify(remote.branches.get(&branch));
        if tip == Tip::Foreign && !self.builds_on(&remote.branches[&branch]) {
            branch = branch::first_free(&run.name, &remote.branches);
            tip = Tip::Absent;
        }
        // The clone has refused the default branch too, but that was a guest's word, and settings change.
        if run.plan.request.branch.is_some() {
            api.require_not_default(&branch)?;
        }
        check_ceiling(app, run, &address, &branch).await?;
        let existing = api.find_open(&branch).await?;
        if existing.is_none() {
            self.require_news().await?;
        }
        let shared_tip = remote.branches.get(&branch).filter(|_| tip != Tip::Own);
        if shared_tip.is_some_and(|it| !self.builds_on(it)) {
            return Err(refused(format!(
                "{branch} has commits that this run did not push, and its result does not build on them. `paddock continue {}` takes them in",
                run.name
            )));
        }
        // A reviewer may have given an open pull request another base.
        let base = match existing {
            Some(_) => String::new(),
            None => self.base(&remote, &branch).await?,
        };
        self.push(&remote, &branch, shared_tip).await?;
        let pull = self.describe(existing, &branch, &base, title).await;
        pull.map_err(|error| {
            let same_kind = if is_unavailable(&error) { unavailable } else { refused };
            same_kind(format!("{branch} was pushed, but {error}"))
        })
    }

    async fn list(&self) -> Result<Remote<'_>> {
        let location = &self.api.location;
        let user = git_user(location.kind.secret(), &location.site);
        Remote::list(self.client, &location.address(), user, Service::Push).await
    }

    fn builds_on(&self, commit: &String) -> bool {
        let inspection = self.run.progress.current_inspection();
        commit == self.commit || inspection.is_some_and(|it| it.ancestors.contains(commit))
    }

    /// Work that a reviewer has merged or turned down is not proposed a second time.
    async fn require_news(&self) -> Result<()> {
        let progress = &self.run.progress;
        let is_proposed = progress.publication.proposed.as_ref() == Some(self.commit);
        let Some(address) = progress.pull_request.as_ref().filter(|_| is_proposed) else {
            return Ok(());
        };
        let name = &self.run.name;
        match self.api.find_by_address(address).await?.map(|pull| pull.state) {
            Some(PullState::Merged) => {
                Err(refused(format!("{address} has been merged, and {name} has no newer work")))
            }
            Some(PullState::Closed) => Err(refused(format!(
                "{address} has been closed, and {name} has no newer work. Reopen the pull request there, or run `paddock continue {name}`"
            ))),
            Some(PullState::Open) | None => Ok(()),
        }
    }

    /// The branch to merge into, which is made if the repository was empty.
    async fn base(&self, remote: &Remote<'_>, branch: &str) -> Result<String> {
        let Self { app, run, api, .. } = self;
        let named = run.plan.request.base.as_ref();
        let base = named.or(api.default_branch.as_ref()).filter(|it| *it != branch);
        let base = base.map_or("main", String::as_str);
        let address = api.location.address();
        let others = Vec::from_iter(remote.branches.keys().filter(|it| *it != branch));
        if remote.branches.contains_key(base) {
            return Ok(base.to_owned());
        } else if run.progress.cloned_commit.as_deref() == Some(EMPTY_BASE) {
            check_ceiling(app, run, &address, base).await?;
            self.record(base).await?;
            return remote.push_empty_base(base).await.map(|()| base.to_owned());
        }
        match (named, &others[..]) {
            // The clone too takes the only branch in place of a default that does not exist.
            (None, [only]) => Ok(only.to_string()),
            _ => Err(refused(format!(
                "{address} has no branch {}, which the run started from. Push that branch, and try again",
                self.client.quote(base)
            ))),
        }
    }

    /// The commit is noted before it is pushed, since the server may die before it hears the answer.
    async fn push(
        &self,
        remote: &Remote<'_>,
        branch: &str,
        shared_tip: Option<&String>,
    ) -> Result<()> {
        let Self { app, run, commit, .. } = *self;
        let mut pack = None;
        if remote.branches.get(branch) != Some(commit) {
            pack = Some(Pack::of_bundle(report::result_bundle(app, run).await?).await?);
        }
        self.record(branch).await?;
        if pack.is_some() {
            lfs::upload(app, run, self.client, remote, branch).await?;
        }
        self.remember(|progress| {
            let publication = &mut progress.publication;
            publication.branch = Some(branch.to_owned());
            publication.secret = Some(self.client.token.secret.clone());
            publication.shared_tip = shared_tip.cloned();
            publication.offer(commit);
            if !self.is_unattended() {
                let changes =
                    run.progress.current_inspection().and_then(|it| it.ci_changes.as_ref());
                publication.approved_ci = changes.map(|it| it.digest.clone());
            }
        })
        .await?;
        if let Some(pack) = pack
            && let Err(error) = remote.push(branch, commit, &pack).await
        {
            // The push may have worked all the same, or a push that a dead server had begun.
            let Ok(now) = self.list().await else { return Err(error) };
            if now.branches.get(branch) != Some(commit) {
                let offered = run.progress.publication.offered.clone();
                self.remember(|progress| progress.publication.offered = offered).await?;
                return Err(error);
            }
        }
        self.remember(|progress| progress.pushed = Some(commit.clone())).await
    }

    /// Opens or updates the pull request.
    async fn describe(
        &self,
        existing: Option<Pull>,
        branch: &str,
        base: &str,
        title: Option<&str>,
    ) -> Result<()> {
        let api = &self.api;
        let description = self.description(existing.as_ref(), branch, title).await?;
        let is_draft = description.is_draft;
        // Noted first, so that a draft which a dead server has made is not taken for a person's.
        let was_draft = self.run.progress.publication.is_draft;
        self.remember(|progress| progress.publication.is_draft |= is_draft).await?;
        let pull = match existing {
            Some(pull) => {
                if api.kind() == Kind::GitHub
                    && pull.is_draft != is_draft
                    && (is_draft || was_draft)
                {
                    api.set_draft_on_github(&pull, is_draft).await?;
                }
                api.update(&pull, &description).await?
            }
            None => match api.create(branch, base, &description).await {
                Ok(pull) => pull,
                // The forge may have opened the pull request and then failed, or a person may have been first.
                Err(error) => api.find_open(branch).await.ok().flatten().ok_or(error)?,
            },
        };
        self.remember(|progress| {
            progress.publication.proposed = Some(self.commit.clone());
            progress.publication.is_draft = is_draft;
            progress.pull_request = Some(pull.address);
        })
        .await
    }

    /// Work that needs review is a draft, unless a person has asked for its pull request.
    async fn description(
        &self,
        existing: Option<&Pull>,
        branch: &str,
        title: Option<&str>,
    ) -> Result<Description> {
        let Self { app, user, run, ref api, .. } = *self;
        let mut judged = run.clone();
        if self.is_unattended() {
            judged.apply(Event::Judged);
        }
        let mut report = report::of(app, user, &judged).await?;
        report.run.branch = branch.to_owned();
        report.run.ended_at.get_or_insert(clock::now());
        report
            .run
            .warnings
            .retain(|warning| !["ci_changed", "pr_failed"].contains(&warning.code.as_str()));
        let prompts = report::prompts(&app.db, run).await?;
        let audit_key = app.keys.signing.audit()?.current.public().to_string();
        let diff_sha256 =
            run.progress.current_inspection().and_then(|it| it.diff_sha256.as_deref());
        let mut body =
            pull_request::body(&report, &prompts, Evidence { audit_key: &audit_key, diff_sha256 });
        if run.plan.request.branch.is_some() {
            body =
                pull_request::beside_others(existing.map_or("", |pull| &pull.body), run.id, &body);
        }
        let is_own_draft =
            run.progress.publication.is_draft && existing.is_some_and(|pull| pull.is_draft);
        let is_draft = report.run.outcome != Some(RunOutcome::Succeeded)
            && (self.is_unattended() || is_own_draft);
        let former = existing.map(|pull| match is_own_draft || is_draft {
            true => pull.title.trim_start_matches(api.kind().draft_prefix()),
            false => &pull.title,
        });
        Ok(Description {
            title: pull_request::title(&report.run, &prompts, title.or(former)),
            body,
            is_draft,
        })
    }

    /// Fails if the run has been continued since its result was read.
    async fn record(&self, branch: &str) -> Result<()> {
        let address = self.api.location.address();
        let detail = format!("{branch} to {address}, with the secret {}", self.client.token.secret);
        let mut locked = self.run.lock(&self.app.db).await?;
        let action = Action::new(&self.user.name, "run.pull_request", Some(detail));
        locked.record_use(action, &self.client.token.secret).await?;
        locked.commit().await
    }

    /// Stores what has happened at the forge, even if the run has been continued meanwhile.
    async fn remember(&self, change: impl FnOnce(&mut Progress)) -> Result<()> {
        let mut locked = Locked::take(&self.app.db, self.run.id).await?;
        change(&mut locked.run.progress);
        locked.commit().await
    }
}

/// Returns the run once whatever a person has done in its session has been saved and checked.
async fn up_to_date(app: &App, user: &User, run: &StoredRun) -> Result<StoredRun> {
    let name = &run.name;
    let mut locked = Locked::take(&app.db, run.id).await?;
    let session = reopen::session_with_work(&mut locked.tx, &locked.run).await?;
    let woken = session.filter(|it| {
        reopen::has_woken(&locked.run, it) || it.session.state == SessionState::Running
    });
    match (locked.run.state, woken) {
        (RunState::Ended, None) => return Ok(locked.run),
        (RunState::Ended, Some(session)) if !session.session.host_online => {
            return Err(refused(format!(
                "the session of {name} may have work that is not saved, and its host is offline. `paddock pull {name}` gets what was saved"
            )));
        }
        (RunState::Ended, Some(session)) => {
            locked.reopen(&user.name, &session, Before::PullRequest).await?
        }
        _ if locked.run.attempt.reopening.is_some() => {}
        _ => return Err(refused(format!("{name} has not ended. See `paddock wait {name}`"))),
    }
    locked.commit().await?;
    let run = run::wait(app, run.id, RECHECK_LIMIT, |run| run.state == RunState::Ended).await?;
    match (run.state, &run.attempt.save_error) {
        (RunState::Ended, None) => Ok(run),
        (RunState::Ended, Some(why)) => Err(refused(format!(
            "nothing was pushed, because the session of {name} could not be saved: {why}"
        ))),
        _ => Err(refused(format!(
            "nothing was pushed, because {name} is still being checked again. Run `paddock wait {name}`, and try again"
        ))),
    }
}
