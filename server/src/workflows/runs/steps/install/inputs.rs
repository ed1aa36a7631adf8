//! Reading an install's files from a checkout, and finding out whose they are.

use std::sync::Arc;

use futures_util::stream;
use paddock_protocol::text::quoted;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::command;
use crate::{
    error::{Error, Result, RunError},
    platform::app::App,
    workflows::{
        runs::{
            dependencies::{Inputs, Recipe, Selection, archive::Files},
            log,
            run::{REPO, StoredRun},
            steps::{
                git,
                guest::{Guest, input},
                save::commit_id,
            },
        },
        shell::{bash_script, script},
    },
};

/// Prints HEAD, and the last commit of its own line that changed any of the paths on its input.
const COMMITS: &str = r#"set -e; cd "$1"; git rev-parse HEAD
    { echo --; cat; } | git --literal-pathspecs rev-list --max-count=1 --first-parent HEAD --stdin"#;

pub struct Found {
    pub archive: Vec<u8>,
    paths: Vec<String>,
    unmatched_globs: Vec<String>,
    count: usize,
    has_lfs_pointer: bool,
}

pub async fn read(guest: &Guest<'_>, recipe: &Recipe) -> Result<Found> {
    let list =
        script(r#"git -C "$1" -c core.fsmonitor= ls-files -z --recurse-submodules"#, &[REPO]);
    let tracked = guest.text(list, stream::empty()).await?;
    let selection = Selection::new(&recipe.files)?;
    // The guest decides how many paths there are to match.
    let chosen = spawn_blocking(move || {
        let tracked = tracked.split_terminator('\0').filter(|path| !path.contains('\n'));
        let tracked = Vec::from_iter(tracked.map(String::from));
        let paths = Vec::from_iter(tracked.iter().filter(|path| selection.covers(path)).cloned());
        (selection.unmatched(&paths), paths, tracked)
    });
    let (unmatched_globs, paths, tracked) = chosen.await.map_err(Error::internal)?;

    let names: String = paths.iter().flat_map(|path| [path, "\0"]).collect();
    let output = guest.bytes(bash_script(include_str!("read.sh"), &[REPO]), input(names)).await;
    let output =
        output.map_err(|error| error.about("cannot read the set of files for the install"))?;
    let uses_cargo = recipe.command.contains("cargo");
    let packed = spawn_blocking(move || {
        let changed = || RunError::step_failed("the install's files changed while they were read");
        let mut files = Files::parse(&output).ok_or_else(changed)?;
        let count = files.count();
        if uses_cargo {
            files.add_cargo_targets(&tracked);
        }
        let has_lfs_pointer = files.has_lfs_pointer();
        Ok(Found { archive: files.pack()?, paths, unmatched_globs, count, has_lfs_pointer })
    });
    packed.await.map_err(Error::internal)?
}

/// Reads the files from the run's first clone, and keeps them in the object store.
pub async fn store(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let guest = Guest::new(app, run, run.session()?);
    let recipe = command::recipe(run)?;
    let mut found = read(&guest, &recipe).await?;
    if found.has_lfs_pointer && git::check_out_lfs(app, &guest, run).await? == 0 {
        found = read(&guest, &recipe).await?;
    }
    let commits = guest.text(script(COMMITS, &[REPO]), input(found.paths.join("\n"))).await?;
    let commits: Vec<String> = commits.lines().take(2).map(commit_id).collect::<Result<_>>()?;
    let commit = commit_id(commits.first().map_or("", String::as_str))?;
    let is_agents = is_agents_work(app, run, &commits).await?;

    let digest = hex::encode(Sha256::digest(&found.archive));
    let draft = app.objects.draft(input(found.archive)).await?;
    let object = run.put_object(app, "install", &draft).await?;
    let mut locked = run.lock(&app.db).await?;
    locked.run.progress.install.inputs = Some(Inputs { object, digest, commit, is_agents });
    let note = format!("install: sees {} of the repository's files", found.count);
    log::note(&mut locked.tx, run.id, &note).await?;
    for glob in &found.unmatched_globs {
        let note = format!("install: {} matches no tracked file", quoted(glob));
        log::note(&mut locked.tx, run.id, &note).await?;
    }
    locked.commit().await
}

/// Whether the run starts from an agent's branch, or a run of the team has made one of `commits`. The
/// ancestors of a result that has taken in a newer base include people's commits, and so do not count.
async fn is_agents_work(app: &App, run: &StoredRun, commits: &[String]) -> Result<bool> {
    if run.starting_branch().is_some_and(|base| base.starts_with("agent/")) {
        return Ok(true);
    }
    let is_known = sqlx::query_scalar!(
        r#"select exists (
               select from runs r join run_attempts a on a.run_id = r.id where r.team_id = $1 and (
                   a.progress ->> 'commit' = any($2)
                   or jsonb_path_query_array(r.progress, '$.save.others[*][1]') ?| $2
                   or (r.progress #> '{inspection,ancestors}' ?| $2 and r.progress #>> '{inspection,merge_base}' is null))
           ) as "is_known!""#,
        run.team.0,
        commits,
    );
    Ok(is_known.fetch_one(&app.db).await?)
}
