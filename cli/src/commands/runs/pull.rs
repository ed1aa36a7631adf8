//! `paddock pull`: everything that a run has saved, as branches of the user's checkout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    api::Run,
    run::saved::{OTHER_REFS, WORK_REF, is_other_name, other_branch},
};
use reqwest::Method;

use super::{find, git, note_staleness};

#[derive(Args)]
pub struct Pull {
    name: String,
    /// Save the git bundle instead. The bundle also has any other branches, and the stash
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
            return download(&client, &run, only_earlier, file).await;
        }
        git::top_folder(".".as_ref())
            .context("run this in a checkout of the repository, or use --bundle")?;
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

async fn download(client: &Client, run: &Run, earlier: bool, file: &Path) -> Result<()> {
    let request = client.request(Method::GET, &["runs", &run.id.to_string(), "bundle"]);
    client.download(request.query(&[("earlier", earlier)]), file).await
}

/// Returns the branches that were fetched, the result first.
async fn fetch(client: &Client, run: &Run, earlier: bool) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let bundle = folder.path().join("work.bundle");
    download(client, run, earlier, &bundle).await?;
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
        git::fetch_branches(&bundle, &wanted).map_err(|error| {
            explain(run, &wanted, error).context(format!("cannot update {}", run.branch))
        })?;
    }
    Ok(wanted.into_iter().map(|(_, branch)| branch).collect())
}

/// Git's own words for a failed fetch list refs that it has not changed after all.
fn explain(run: &Run, wanted: &[(String, String)], error: anyhow::Error) -> anyhow::Error {
    let mut branches = wanted.iter().map(|(_, branch)| branch);
    if run.base_commit.as_ref().is_some_and(|base| !git::has_commit(base)) {
        anyhow!("this checkout lacks the run's base commit. Run `git fetch`")
    } else if let Some(branch) = branches.clone().find(|branch| git::has_own_commits(branch)) {
        anyhow!(
            "{branch} has commits of its own. Keep them with `git branch -m {branch} NAME`, and pull again"
        )
    } else if let Some(branch) = branches.find(|branch| git::is_checked_out(branch)) {
        anyhow!("{branch} is checked out. Switch to another branch, and pull again")
    } else {
        error
    }
}
