//! `paddock pull`: everything that a run has saved, as branches of the user's checkout.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    api::{Run, RunState},
    run::saved::{OTHER_REFS, WORK_REF, is_other_name, other_branch},
};
use reqwest::Method;

use super::{find, get_with_retries, git, history, lfs, note_staleness};
use crate::commands::completion;

#[derive(Args)]
pub struct Pull {
    /// The run's name
    #[arg(add = completion::runs())]
    name: String,
    /// Save the git bundle instead. The bundle also has any other branches, and the stash. The
    /// contents of any LFS files go to FILE.lfs.tar
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

impl Pull {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, run) = find(&self.name).await?;
        note_staleness(&run);
        let has_earlier = run.earlier_saved_at.is_some();
        let only_earlier = has_earlier && run.head_commit.is_none() && run.other_work.is_empty();
        if let Some(file) = &self.bundle {
            if has_earlier && !only_earlier {
                output::note(
                    "paddock: there is also an earlier save, which `pull` brings without --bundle",
                );
            }
            return save_to(&client, &run, only_earlier, file).await;
        }
        git::top_folder(".".as_ref())
            .context("run this in a checkout of the repository, or use --bundle")?;
        if let Some(base) = run.base_commit.as_ref().filter(|_| has_work(&run)) {
            history::obtain(base)?;
        }
        let mut branches = Vec::new();
        if !only_earlier {
            branches.extend(fetch(&client, &run, false).await?);
        }
        if has_earlier {
            branches.extend(fetch(&client, &run, true).await?);
        }
        // Scripts read one branch from the output, so the rest go beside it.
        for branch in branches.iter().skip(1) {
            output::note(&format!("Also brought {branch}"));
        }
        if let Some(why) = &run.save_error {
            output::note(&format!("paddock: some work may be only in the session: {why}"));
        }
        format.show(&run, |_| branches.iter().take(1).for_each(|branch| output::line(branch)))
    }
}

fn has_work(run: &Run) -> bool {
    run.head_commit.is_some() || !run.other_work.is_empty() || run.earlier_saved_at.is_some()
}

/// Downloads a save's bundle, and the archive of its LFS contents. Returns whether there are such contents.
async fn download(
    client: &Client,
    run: &Run,
    earlier: bool,
    bundle: &Path,
    archive: &Path,
) -> Result<bool> {
    let id = run.id.to_string();
    for (part, file) in [("bundle", bundle), ("lfs", archive)] {
        let request = client.request(Method::GET, &["runs", &id, part]);
        client.download(request.query(&[("earlier", earlier)]), file).await?;
    }
    let has_lfs = archive.metadata()?.len() > 0;
    if has_lfs && run.state != RunState::Ended {
        let now: Run = get_with_retries(client, &["runs", &id], &()).await?;
        if now.head_commit != run.head_commit {
            output::note(
                "paddock: the run has just saved again, so LFS files may be missing. Pull again",
            );
        }
    }
    Ok(has_lfs)
}

async fn save_to(client: &Client, run: &Run, earlier: bool, file: &Path) -> Result<()> {
    let archive = file.with_added_extension("lfs.tar");
    if download(client, run, earlier, file, &archive).await? {
        let archive = archive.display();
        output::note(&format!("The LFS files are in {archive}. Unpack that in .git/lfs/objects"));
        return Ok(());
    }
    Ok(fs::remove_file(archive)?)
}

/// Returns the branches that were fetched, the result first.
async fn fetch(client: &Client, run: &Run, earlier: bool) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let bundle = folder.path().join("work.bundle");
    let archive = folder.path().join("lfs.tar");
    if download(client, run, earlier, &bundle, &archive).await? {
        lfs::unpack(&archive).context("cannot store the contents of the LFS files")?;
    }
    let mut refs = git::bundle_refs(&bundle)?;
    refs.sort_by_key(|(name, _)| name != WORK_REF);
    if earlier && let Some(result) = &run.head_commit {
        refs.retain(|(_, commit)| !git::is_ancestor(commit, result));
    }
    let wanted = refs.into_iter().filter_map(|(name, _)| {
        let other = name.strip_prefix(OTHER_REFS).filter(|other| is_other_name(other));
        let branch = match (other, earlier) {
            (None, _) if name != WORK_REF => return None,
            (None, false) => run.branch.clone(),
            (None, true) => other_branch(&run.branch, "earlier"),
            (Some(other), false) => other_branch(&run.branch, other),
            (Some(other), true) => other_branch(&run.branch, &format!("earlier-{other}")),
        };
        Some((name, branch))
    });
    let wanted = Vec::from_iter(wanted);
    if !wanted.is_empty() {
        let mut fetched = git::fetch_branches(&bundle, &wanted);
        if fetched.is_err() && obstacle(run, &wanted).is_none() && history::complete() {
            fetched = git::fetch_branches(&bundle, &wanted);
        }
        fetched
            .map_err(|error| obstacle(run, &wanted).unwrap_or(error))
            .with_context(|| format!("cannot update {}", run.branch))?;
    }
    Ok(wanted.into_iter().map(|(_, branch)| branch).collect())
}

/// Why a fetch has failed, if the checkout is the cause. Git's own words list refs that it has not changed
/// after all.
fn obstacle(run: &Run, wanted: &[(String, String)]) -> Option<anyhow::Error> {
    let mut branches = wanted.iter().map(|(_, branch)| branch);
    if let Some(base) = run.base_commit.as_ref().filter(|base| !git::has_commit(base)) {
        Some(anyhow!(
            "this checkout lacks the run's base commit {base}, and could not fetch it from a remote. \
             Pull in a checkout of {}",
            run.repo.as_deref().unwrap_or("the folder that the run was started from")
        ))
    } else if let Some(branch) = branches.clone().find(|branch| git::has_own_commits(branch)) {
        Some(anyhow!(
            "{branch} has commits of its own. Keep them with `git branch -m {branch} NAME`, and pull again"
        ))
    } else {
        let branch = branches.find(|branch| git::is_checked_out(branch))?;
        Some(anyhow!("{branch} is checked out. Switch to another branch, and pull again"))
    }
}
