//! Which branch of the forge is a run's, and when the server may move that branch.
//!
//! A branch that holds only the run's own pushes can be replaced, since an agent may amend its commits. Once
//! anyone else has committed to the branch, the branch only moves forward. So does a branch that the run was given.

use std::collections::BTreeMap;

use paddock_protocol::TeamId;
use sqlx::PgExecutor;

use super::git::NO_COMMIT;
use crate::{error::Result, workflows::runs::run::StoredRun};

/// What a run and its guest have pushed to the run's branch.
#[derive(Default)]
pub struct Pushes {
    commits: Vec<String>,
    /// Some of those commits were on top of someone else's.
    are_shared: bool,
    /// The branch was there before the run, which `--branch` has named it for.
    is_given: bool,
}

#[derive(Debug, PartialEq)]
pub enum Tip {
    Absent,
    /// The branch has only what the run has pushed.
    Own,
    /// The run has pushed to the branch, and so has someone else.
    Shared,
    /// The branch is someone else's, such as an earlier run's of the same name.
    Foreign,
}

impl Pushes {
    pub async fn of(db: impl PgExecutor<'_>, run: &StoredRun) -> Result<Self> {
        let by_guest = sqlx::query!(
            r#"select distinct detail ->> 'old' as "old!", detail ->> 'new' as "new!" from events
               where session_id = $1 and kind = 'git' and source = 'host' and detail ->> 'ref' = $2
                 and detail ->> 'verdict' <> 'denied' limit 10000"#,
            run.session()?.0,
            format!("refs/heads/{}", run.published_branch()),
        );
        let by_guest = by_guest.fetch_all(db).await?;
        let publication = &run.progress.publication;
        let by_server = publication.offered.iter().chain(&run.progress.pushed);
        let commits = Vec::from_iter(by_server.chain(by_guest.iter().map(|it| &it.new)).cloned());
        let are_shared = publication.shared_tip.is_some()
            || by_guest.iter().any(|it| it.old != NO_COMMIT && !commits.contains(&it.old));
        Ok(Self { commits, are_shared, is_given: run.plan.request.branch.is_some() })
    }

    /// Whether the run has a branch at the forge.
    pub fn has_branch(&self) -> bool {
        self.is_given || !self.commits.is_empty()
    }

    pub fn contains(&self, commit: &String) -> bool {
        self.commits.contains(commit)
    }

    pub fn classify(&self, tip: Option<&String>) -> Tip {
        match tip {
            None => Tip::Absent,
            Some(_) if !self.has_branch() => Tip::Foreign,
            Some(tip) if self.contains(tip) && !self.are_shared && !self.is_given => Tip::Own,
            Some(_) => Tip::Shared,
        }
    }
}

/// A run's name has no dot, so a numbered branch is never the first branch of another run.
fn numbered(name: &str, number: i64) -> String {
    format!("agent/{name}.{number}")
}

/// The first numbered branch that the forge does not have.
pub fn first_free(name: &str, branches: &BTreeMap<String, String>) -> String {
    let mut candidates = (2..).map(|number| numbered(name, number));
    candidates.find(|branch| !branches.contains_key(branch)).unwrap_or_default()
}

/// A numbered branch for a new run, if earlier runs of its name have pushed to its repository.
pub async fn unused_branch(
    db: impl PgExecutor<'_>,
    team: TeamId,
    name: &str,
    repo: Option<&str>,
) -> Result<Option<String>> {
    let used = sqlx::query_scalar!(
        r#"select coalesce(progress #>> '{publication,branch}', '') as "branch!" from runs
           where team_id = $1 and name = $2 and plan #>> '{request,repo}' = $3 and progress ->> 'pushed' is not null
             and plan #>> '{request,branch}' is null"#,
        team.0,
        name,
        repo,
    );
    let used = used.fetch_all(db).await?;
    let number = |branch: &String| branch.rsplit('.').next()?.parse::<i64>().ok();
    let last = used.iter().map(|branch| number(branch).unwrap_or(1)).max();
    Ok(last.map(|last| numbered(name, last + 1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_is_the_runs_own_only_until_someone_else_commits() {
        let ours = "ours".to_owned();
        let theirs = "theirs".to_owned();
        assert_eq!(Pushes::default().classify(Some(&theirs)), Tip::Foreign);
        let mut pushes = Pushes { commits: vec![ours.clone()], ..Pushes::default() };
        let tips = [None, Some(&ours), Some(&theirs)].map(|tip| pushes.classify(tip));
        assert_eq!(tips, [Tip::Absent, Tip::Own, Tip::Shared]);
        pushes.are_shared = true;
        assert_eq!(pushes.classify(Some(&ours)), Tip::Shared);
        let given = Pushes { commits: vec![ours.clone()], is_given: true, ..Pushes::default() };
        assert_eq!(
            [&ours, &theirs].map(|tip| given.classify(Some(tip))),
            [Tip::Shared, Tip::Shared]
        );
    }
}
