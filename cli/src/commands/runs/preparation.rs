//! What `run` and `check` share: the repository, its set-up and its check, from flags and `paddock.toml`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use clap::Args;
use paddock_client::{api::Client, output};
use paddock_flags::Create;
use paddock_protocol::{
    Name,
    api::{Run, RunLimits, StartRun},
    policy::{Preset, Repo, RepoAddress, Rule},
    run::{is_word, saved::EMPTY_BASE},
};
use paddock_text::abridged;
use reqwest::Method;

use super::{
    author,
    environment::{self, Choice, Environment},
    git, issue, lfs,
    options::Uncommitted,
    project::{self, Project, Source},
    trust,
};
use crate::commands::{input::can_ask, policies, templates::uploads::upload};

#[derive(Args, Default)]
pub struct Preparation {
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
    /// A shell command that installs dependencies, before the set-up. The command sees only
    /// manifests and lock files, and its result is cached until those change
    #[arg(long, value_name = "CMD")]
    install: Option<String>,
    /// Let --install see these files of the repository too, and install again when they change
    #[arg(long, alias = "install-files", value_name = "GLOB")]
    install_file: Vec<String>,
    /// A shell command to run before the agent
    #[arg(long, value_name = "CMD")]
    setup: Option<String>,
    /// Let the install and the set-up reach a destination. The agent cannot
    #[arg(long, value_name = "RULE")]
    setup_allow: Vec<Rule>,
    /// Let the install and the set-up download from a preset's destinations. The agent cannot
    #[arg(long, value_name = "NAME")]
    setup_preset: Vec<Preset>,
    /// Let the install and the set-up use a secret. Neither the agent nor the check can
    #[arg(long, value_name = "NAME")]
    setup_secret: Vec<Name>,
    /// A shell command that says whether the work is good. The check runs in a fresh session, with
    /// no secrets but those of --check-secret
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// Grant a secret to the check. The agent's code runs there, and can use the secret
    #[arg(long, value_name = "NAME")]
    check_secret: Vec<Name>,
    #[command(flatten)]
    environment: Choice,
}

/// A run that has not been sent yet.
pub struct Draft {
    pub request: StartRun,
    /// Empty if no `paddock.toml` applies.
    pub project: Project,
    pub source: Option<Source>,
    pub uncommitted: Option<Uncommitted>,
    pub environment: Option<Environment>,
}

impl Preparation {
    /// The draft has no agent or command yet.
    pub fn draft(self, session: Create, limits: RunLimits) -> Result<Draft> {
        let named = self.repo.map(|repo| Source::new(&repo, Path::new("")));
        if let Some(Source::Folder(folder)) = &named {
            git::refuse_link_out(folder)?;
        }
        let project = project_for(named.as_ref())?;
        let source = if named.is_some() { named } else { project.source()? };
        let mut session = session.request(policies::choose)?;
        let environment = project.complete(&mut session, self.environment)?;
        let limits = RunLimits { budget_usd: session.budget_usd.take(), ..limits };
        let file = &project.keys;
        // A prepared snapshot has had the file's install and set-up.
        let install = self.install.or(file.install.clone().filter(|_| session.from.is_none()));
        let install = install.filter(|script| !script.trim().is_empty());
        let listed_files = file.install_files.iter().filter(|_| install.is_some()).cloned();
        let request = StartRun {
            install_files: listed_files.chain(self.install_file).collect(),
            install,
            setup: self.setup.or(file.setup.clone().filter(|_| session.from.is_none())),
            session,
            base: self.base.or(file.base.clone()),
            submodules: [project.submodules()?, self.submodule].concat(),
            skip_submodules: [file.skip_submodules.clone(), self.skip_submodule].concat(),
            check: self.check.or(file.check.clone()),
            check_secrets: [file.check_secrets.clone(), self.check_secret].concat(),
            setup_allow: [file.setup_allow.clone(), self.setup_allow].concat(),
            setup_presets: [file.setup_presets.clone(), self.setup_preset].concat(),
            setup_secrets: [file.setup_secrets.clone(), self.setup_secret].concat(),
            limits: project.limits(limits)?,
            ..StartRun::default()
        };
        let uncommitted = self.uncommitted.or(file.uncommitted);
        Ok(Draft { request, source, uncommitted, project, environment })
    }
}

impl Draft {
    /// Has the run clone a folder's origin, where the folder would be sent. `what` needs that, such as "a schedule".
    pub fn use_origin(&mut self, what: &str) -> Result<()> {
        if let Some(Source::Folder(folder)) = &self.source {
            let origin = origin_address(git::origin(folder));
            let origin = origin.with_context(|| format!("{what} needs a repository's address, and the folder has no origin. Give `--repo URL`"))?;
            output::note(&format!(
                "{what} starts from {origin}, and not from the folder's own commits"
            ));
            self.source = Some(Source::Address(origin));
        }
        Ok(())
    }

    /// Sends what the run needs from this machine, once the request is seen to be sound.
    pub async fn upload(&mut self, prompt_file: Option<PathBuf>) -> Result<Client> {
        let request = &mut self.request;
        request.check().map_err(Error::msg)?;
        let client = Client::logged_in()?.in_team(request.session.team.clone());
        author::fill_in(&client, self.source.as_ref(), request).await?;
        match &self.source {
            Some(Source::Folder(folder)) => {
                send_folder(&client, folder, prompt_file, &mut self.uncommitted, request).await?
            }
            Some(Source::Address(address)) => request.repo = Some(address.clone()),
            // The server takes the issue's repository. What a paddock.toml grants is for its own checkout alone.
            None if request.issue.is_some() => {
                request.repo = origin_address(self.project.origin.clone())
            }
            None => {
                bail!("say which repository with `--repo`, or run `paddock init` in its checkout")
            }
        }
        if let Some(environment) = &self.environment {
            let uncommitted = self.uncommitted.unwrap_or(Uncommitted::Leave);
            request.environment = Some(Box::new(environment.send(&client, uncommitted).await?));
        }
        Ok(client)
    }

    pub async fn submit(&mut self, client: &Client) -> Result<Run> {
        if let Some(definition) = &self.request.environment {
            environment::start_with_logins(client, &self.request.session, definition).await?;
        }
        let post = async |request: &StartRun| {
            let post = client.request(Method::POST, &["runs"]).json(request);
            client.fetch(post.header("idempotency-key", uuid::Uuid::new_v4().to_string())).await
        };
        issue::ask_if_refused(client, &mut self.request, post).await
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
    choice: &mut Option<Uncommitted>,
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
        let answer = choice.map_or_else(|| ask_about_uncommitted(paths), Ok)?;
        if answer == Uncommitted::Leave {
            output::note(&format!(
                "These changes are not committed, and are left out: {}",
                abridged(paths)
            ));
        }
        Ok(*choice.insert(answer) == Uncommitted::Send)
    })?;
    ensure!(
        !request.pr
            || local.origin.is_none()
            || local.commit == EMPTY_BASE
            || git::is_pushed(folder, &local.commit),
        "a pull request needs the commit that the run starts from, and the origin lacks that. Commit and `git push` first, or add `--no-pr`"
    );
    request.upload = Some(upload(client, "the repository", Ok(local.bundle)).await?);
    if let Some(archive) = lfs::pack(folder, &local.commit)? {
        request.lfs_upload = Some(upload(client, "the LFS files", Ok(archive)).await?);
    }
    // The origin is for a pull request and for relative submodules.
    request.repo = origin_address(local.origin);
    request.base = local.branch.filter(|branch| is_word(branch));
    Ok(())
}

/// Any login in the remote's address is left out.
fn origin_address(remote: Option<String>) -> Option<String> {
    RepoAddress::of_submodule(&remote?, None).map(|address| address.to_string())
}

fn ask_about_uncommitted(paths: &[String]) -> Result<Uncommitted> {
    let situation = format!("the folder has changes that are not committed: {}", abridged(paths));
    let remedy = "Commit them, or add `--uncommitted send` or `--uncommitted leave`";
    ensure!(can_ask(), "{situation}. {remedy}");
    output::note(&format!("paddock: {situation}"));
    output::note("Send them with the run, or leave them here? [send/leave]");
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    match answer.trim().to_ascii_lowercase().as_str() {
        "s" | "send" => Ok(Uncommitted::Send),
        "l" | "leave" => Ok(Uncommitted::Leave),
        _ => bail!("nothing was started. {remedy}"),
    }
}
