//! `run` and `continue`. Both commands return once the run is seen to work, so that a run which
//! cannot start fails before the laptop closes.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Error, Result, bail, ensure};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format, Progress},
};
use paddock_protocol::{
    Name,
    api::{ContinueRun, Run, RunOutcome, RunState, StartRun},
    policy::{Repo, RepoAddress},
    run::is_word,
};
use paddock_text::RunText;
use reqwest::Method;

use super::{
    get_with_retries, git, lfs,
    options::{Limits, Prompt, Uncommitted},
    project::{self, Project, Source},
    trust,
};
use crate::commands::{completion, sessions::Create, templates::uploads::upload};

const QUEUE_WAIT_LIMIT: Duration = Duration::from_secs(5);
const NAMED_PATHS: usize = 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(after_help = "A paddock.toml at the top of your checkout can hold these options. \
    Those that grant, spend or send need `paddock trust` first.")]
pub struct Start {
    /// An HTTPS address, or a folder whose commits are sent, such as `.`
    #[arg(long, value_name = "URL|FOLDER")]
    repo: Option<String>,
    /// What to do with a folder's changes that are not committed. On a terminal, the default is to
    /// ask
    #[arg(long, value_name = "WHAT")]
    uncommitted: Option<Uncommitted>,
    /// The branch to start from [default: the repository's own]
    #[arg(long, value_name = "BRANCH")]
    base: Option<String>,
    /// Let the forge's token go to this private submodule. Any other is fetched without a token
    #[arg(long, value_name = "REPO", value_parser = project::parse_repo)]
    submodule: Vec<Repo>,
    /// Leave the submodule at this path empty
    #[arg(long, value_name = "PATH")]
    skip_submodule: Vec<String>,
    /// The agent: claude, codex, gemini, opencode, or one of your team's profiles
    #[arg(long, conflicts_with = "command")]
    agent: Option<Name>,
    /// The agent's model, or an alias such as sonnet [default: that of the agent's profile]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    prompt: Prompt,
    /// A shell command to run before the agent
    #[arg(long, value_name = "CMD")]
    setup: Option<String>,
    /// A shell command that says whether the work is good. The check runs in a fresh session, with
    /// no secrets but those of --check-secret
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// Grant a secret to the check. The agent's code runs there, and can use the secret
    #[arg(long, value_name = "NAME")]
    check_secret: Vec<Name>,
    /// Count these paths as tests too: the check must also pass with them as the base has them
    #[arg(long, value_name = "GLOB")]
    protect: Vec<String>,
    /// Let the run change these tests, for a task that is meant to
    #[arg(long, value_name = "GLOB")]
    unprotect: Vec<String>,
    /// Keep the snapshot after set-up, so that later runs can skip that with --from LABEL
    #[arg(long, value_name = "LABEL")]
    keep_prepared: Option<Name>,
    #[command(flatten)]
    limits: Limits,
    /// Return as soon as the run is accepted
    #[arg(long, short)]
    detach: bool,
    #[command(flatten, next_help_heading = "The session")]
    session: Create,
    /// Run this command instead of an agent
    #[arg(last = true, value_name = "CMD", help_heading = None)]
    command: Vec<String>,
}

impl Start {
    pub async fn run(self, format: Format) -> Result<()> {
        let named = self.repo.map(|repo| Source::new(&repo, Path::new("")));
        if let Some(Source::Folder(folder)) = &named {
            git::refuse_link_out(folder)?;
        }
        let project = project_for(named.as_ref())?;
        let source = if named.is_some() { named } else { project.source()? };
        let mut session = self.session.request()?;
        project.complete(&mut session);
        let limits = project.limits(self.limits.into())?;
        let prompt_file = self.prompt.file().and_then(|file| file.canonicalize().ok());
        let submodules = [project.submodules()?, self.submodule].concat();
        let checkout = match &source {
            Some(Source::Folder(folder)) => folder.as_path(),
            Some(Source::Address(_)) | None => Path::new("."),
        };
        let file = project.keys;
        let mut request = StartRun {
            // A prepared snapshot has had the file's set-up.
            setup: self.setup.or(file.setup.filter(|_| session.from.is_none())),
            session,
            repo: None,
            upload: None,
            lfs_upload: None,
            author_name: git::identity(checkout, "name"),
            author_email: git::identity(checkout, "email"),
            base: self.base.or(file.base),
            submodules,
            skip_submodules: [file.skip_submodules, self.skip_submodule].concat(),
            agent: self.agent.or(file.agent.filter(|_| self.command.is_empty())),
            model: self.model.or(file.model),
            prompt: self.prompt.read()?,
            command: self.command,
            check: self.check.or(file.check),
            check_secrets: [file.check_secrets, self.check_secret].concat(),
            protect: [file.protect, self.protect].concat(),
            unprotect: [file.unprotect, self.unprotect].concat(),
            keep_prepared: self.keep_prepared,
            limits,
        };
        request.check().map_err(Error::msg)?;
        let client = Client::logged_in()?.in_team(request.session.team.clone());
        match source {
            Some(Source::Folder(folder)) => {
                let choice = self.uncommitted.or(file.uncommitted);
                send_folder(&client, &folder, prompt_file, choice, &mut request).await?
            }
            Some(Source::Address(address)) => request.repo = Some(address),
            None => {}
        }
        let post = client
            .request(Method::POST, &["runs"])
            .header("idempotency-key", uuid::Uuid::new_v4().to_string());
        wait_until_under_way(&client, client.fetch(post.json(&request)).await?, self.detach, format)
            .await
    }
}

/// As much of `paddock.toml` as applies to a run on the repository that `--repo` has named.
fn project_for(named: Option<&Source>) -> Result<Project> {
    let Some(project) = Project::find(Path::new("."))? else { return Ok(Project::default()) };
    let path = project.path();
    if named.is_some_and(|source| !project.is_for(source)) {
        output::note(&format!(
            "{} is for another repository. Only its `deny`, `budget` and `timeout` apply",
            path.display()
        ));
        return Ok(project.into_restrictions());
    }
    trust::require(&project)?;
    output::note(&format!("Using {}", path.display()));
    Ok(project)
}

async fn send_folder(
    client: &Client,
    folder: &Path,
    prompt_file: Option<PathBuf>,
    choice: Option<Uncommitted>,
    request: &mut StartRun,
) -> Result<()> {
    ensure!(
        request.base.is_none(),
        "a folder's present branch is what is sent. Check the base out, or give the repository's address"
    );
    // These two files say what the run is to do, and are not what it works on.
    let project_file = folder.canonicalize().ok().map(|top| top.join(project::FILE));
    let exempt = Vec::from_iter(prompt_file.into_iter().chain(project_file));
    let local = git::pack(folder, &exempt, |paths| {
        Ok(choice.map_or_else(|| ask_about_uncommitted(paths), Ok)? == Uncommitted::Send)
    })?;
    request.upload = Some(upload(client, "the repository", Ok(local.bundle)).await?);
    if let Some(archive) = lfs::pack(folder, &local.commit)? {
        request.lfs_upload = Some(upload(client, "the LFS files", Ok(archive)).await?);
    }
    // The origin is for a pull request and for relative submodules. Any login in it is left out.
    let origin = local.origin.and_then(|url| RepoAddress::of_submodule(&url, None));
    request.repo = origin.map(|address| address.to_string());
    request.base = local.branch.filter(|branch| is_word(branch));
    Ok(())
}

fn ask_about_uncommitted(paths: &[String]) -> Result<Uncommitted> {
    let mut named = paths[..paths.len().min(NAMED_PATHS)].join(", ");
    if paths.len() > NAMED_PATHS {
        named += &format!(" and {} more", paths.len() - NAMED_PATHS);
    }
    let situation = format!("the folder has changes that are not committed: {named}");
    let remedy = "Commit them, or add `--uncommitted send` or `--uncommitted leave`";
    ensure!(std::io::stdin().is_terminal(), "{situation}. {remedy}");
    output::note(&format!("paddock: {situation}"));
    output::note("Send them with the run, or leave them here? [send/leave]");
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    match answer.trim().to_ascii_lowercase().as_str() {
        "s" | "send" => Ok(Uncommitted::Send),
        "l" | "leave" => Ok(Uncommitted::Leave),
        _ => bail!("nothing was started. {remedy}"),
    }
}

#[derive(Args)]
pub struct Continue {
    /// The run's name
    #[arg(add = completion::runs())]
    name: String,
    #[command(flatten)]
    prompt: Prompt,
    #[command(flatten)]
    limits: Limits,
    /// Return as soon as the attempt is accepted
    #[arg(long, short)]
    detach: bool,
}

impl Continue {
    pub async fn run(self, format: Format) -> Result<()> {
        let request = ContinueRun { prompt: self.prompt.read()?, limits: self.limits.into() };
        request.check().map_err(Error::msg)?;
        let client = Client::logged_in()?;
        wait_until_under_way(
            &client,
            client.post(&["runs", &self.name, "continue"], &request).await?,
            self.detach,
            format,
        )
        .await
    }
}

async fn wait_until_under_way(
    client: &Client,
    mut run: Run,
    detach: bool,
    format: Format,
) -> Result<()> {
    let id = run.id.to_string();
    let name = run.name.clone();
    if !detach {
        let mut progress = Progress::start(format!("Starting {name}"));
        let mut queued_since = None;
        let mut is_stuck_in_queue = |run: &Run| {
            run.state == RunState::Queued
                && queued_since.get_or_insert_with(Instant::now).elapsed() > QUEUE_WAIT_LIMIT
        };
        let is_blocked = |run: &Run| run.state <= RunState::Running && run.reason.is_some();
        while !run.under_way
            && run.state != RunState::Ended
            && !is_stuck_in_queue(&run)
            && !is_blocked(&run)
        {
            progress.detail(match run.state {
                RunState::Installing => "preparing the agent, which takes minutes the first time",
                RunState::Queued => "in the queue",
                RunState::Cloning => "cloning",
                RunState::SettingUp => "setting up",
                RunState::Running if run.agent.is_some() => "waiting for its first model call",
                RunState::Running => "starting the command",
                _ => "saving and checking",
            });
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            run = get_with_retries(client, &["runs", &id], &()).await?;
        }
        let reason = run.reason.as_deref().unwrap_or("other runs are ahead of it");
        if run.outcome.is_some_and(|outcome| outcome != RunOutcome::Succeeded) && !run.under_way {
            bail!("{name} {}: {reason}\n`paddock logs {name}` has all of its output", run.status());
        }
        progress.done();
        output::note(&match run.state {
            RunState::Cloning | RunState::SettingUp => {
                format!("{name} has not started its work yet. It waits because {reason}")
            }
            RunState::Running if !run.under_way => format!(
                "{name} has had no answer from its model yet, and keeps trying until its deadline. It waits because {reason}"
            ),
            RunState::Queued => format!(
                "{name} is queued, so nothing of it has been tried yet. It waits because {reason}"
            ),
            _ => format!(
                "{name} is under way, and no longer needs this machine. See `paddock logs -f {name}` and `paddock report`"
            ),
        });
    }
    format.show(&run, |run| output::line(&run.name))
}
