//! Checking out the submodules that the base commit lists, and theirs.
//!
//! Any contributor can edit that list, and the guest reports it. So being listed opens a repository only to
//! anonymous fetches, within the team's ceiling. The forge's token goes to a submodule only if the run's
//! starter has named it.

use std::{collections::VecDeque, sync::Arc};

use futures_util::stream;
use paddock_protocol::{
    policy::{Denial, Repo, RepoAddress, Widening},
    text::{printable, quoted, shell_word},
};

use super::{
    probe::{Probe, probe},
    scripts::{self, Listed},
};
use crate::{
    catalog::secrets,
    error::{Result, RunError},
    platform::app::App,
    workflows::runs::{
        log,
        run::{REPO, StoredRun},
        steps::{access, guest::Guest},
    },
};

const MAX_SUBMODULES: usize = 500;
const MAX_ENTRY_BYTES: usize = 4096;
const MAX_REDIRECTS: usize = 3;
/// After this many, the other submodules are not tried.
const MAX_FAILURES: usize = 20;

struct Superproject {
    /// From the top of the run's repository. Empty, or with a last slash.
    prefix: String,
    address: Option<RepoAddress>,
}

enum Failure {
    NoAddress,
    Denied(Repo, Denial),
    /// The repository may be private, and the starter has not named it.
    NeedsToken(Repo),
    /// With git's last lines.
    Failed(Repo, String),
}

struct Fetcher<'a> {
    app: &'a Arc<App>,
    run: &'a StoredRun,
    guest: &'a Guest<'a>,
    jobs_started: usize,
}

pub async fn check_out_all(
    app: &Arc<App>,
    run: &StoredRun,
    guest: &Guest<'_>,
    origin: Option<RepoAddress>,
) -> Result<()> {
    let mut fetcher = Fetcher { app, run, guest, jobs_started: 0 };
    let mut pending = VecDeque::from([Superproject { prefix: String::new(), address: origin }]);
    let mut count = 0;
    let mut failures = Vec::new();
    while let Some(superproject) = pending.pop_front() {
        let folder = format!("{REPO}/{}", superproject.prefix);
        let list = guest.text(scripts::list_submodules(&folder), stream::empty()).await?;
        for listed in Listed::parse_all(&list) {
            let path = format!("{}{}", superproject.prefix, listed.path);
            if is_skipped(&run.plan.request.skip_submodules, &path) {
                continue;
            }
            count += 1;
            let length = path.len() + listed.name.len() + listed.address.len();
            if count > MAX_SUBMODULES || length > MAX_ENTRY_BYTES {
                return Err(RunError::step_failed(format!(
                    "the repository has more than {MAX_SUBMODULES} submodules, or one with too long a name. Leave them all out with `--skip-submodule .`"
                )));
            }
            let address = RepoAddress::of_submodule(&listed.address, superproject.address.as_ref());
            let fetched = match address {
                Some(address) => fetcher.fetch(&folder, &path, &listed, address).await?,
                None => Err(Failure::NoAddress),
            };
            match fetched {
                Ok(address) => pending
                    .push_back(Superproject { prefix: format!("{path}/"), address: Some(address) }),
                Err(failure) => failures.push((path, failure)),
            }
            if failures.len() == MAX_FAILURES {
                return Err(RunError::step_failed(explain(&failures)));
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(RunError::step_failed(explain(&failures))) }
}

impl Fetcher<'_> {
    /// Returns the address at which the submodule was found, which differs if it has been renamed.
    async fn fetch(
        &mut self,
        folder: &str,
        path: &str,
        listed: &Listed,
        mut address: RepoAddress,
    ) -> Result<Result<RepoAddress, Failure>> {
        let mut redirects = 0;
        loop {
            let repo = address.repo().clone();
            let is_named = self.run.plan.request.submodules.iter().any(|it| address.matches(it));
            if let Err(denial) = self.grant(&address, is_named).await? {
                return Ok(Err(Failure::Denied(repo, denial)));
            }
            self.jobs_started += 1;
            let job = format!("submodule-{}", self.jobs_started);
            let heading = format!("submodule {}", quoted(path));
            let process = scripts::submodule(folder, listed, &address);
            if self.guest.job(&job, &heading, process, "").await?.exit_code == 0 {
                return Ok(Ok(address));
            }
            match probe(self.guest, &address).await? {
                Probe::Moved(new) if redirects < MAX_REDIRECTS => address = new,
                Probe::Unreadable if !is_named => return Ok(Err(Failure::NeedsToken(repo))),
                Probe::Moved(_) | Probe::Unreadable | Probe::Readable => {
                    let mut output = log::last_lines(&log::tail(&self.app.db, self.run.id).await?);
                    if output.contains("could not read Username") {
                        let command = secrets::forges::how_to_set(&address.to_string());
                        output += &format!("\nFor a token, run {command}");
                    }
                    return Ok(Err(Failure::Failed(repo, output)));
                }
            }
            redirects += 1;
        }
    }

    /// Lets the run's session fetch the repository. A forge's token is granted in the same change as the
    /// rule that confines the token.
    async fn grant(&self, address: &RepoAddress, is_named: bool) -> Result<Result<(), Denial>> {
        let repo = address.repo();
        let mut tokens = secrets::list_for(&self.app.db, self.run.team, self.run.owner).await?;
        tokens.retain(|it| {
            is_named
                && it.is_grantable
                && secrets::forges::is_built_in(&it.secret.name)
                && it.goes_to(&address.to_string())
        });
        let policy = access::change(self.app, self.run, self.run.session()?, |access| {
            access.secrets.extend(tokens.iter().map(|token| token.id));
            let submodules = match is_named {
                true => &mut access.private_submodules,
                false => &mut access.public_submodules,
            };
            if !submodules.contains(repo) {
                submodules.push(repo.clone());
            }
        });
        Ok(policy.await?.check_effect(&Widening::Fetch(repo.clone())))
    }
}

/// A folder stands for every submodule in it.
fn is_skipped(skipped: &[String], path: &str) -> bool {
    skipped.iter().any(|folder| {
        let folder = folder.trim().trim_start_matches("./").trim_end_matches('/');
        matches!(folder, "" | ".") || format!("{path}/").starts_with(&format!("{folder}/"))
    })
}

/// Says what is wrong with each submodule, and gives all the flags at once.
fn explain(failures: &[(String, Failure)]) -> String {
    let mut lines = vec!["not every submodule could be fetched.".to_owned()];
    let mut token_flags = Vec::new();
    let mut skip_flags = Vec::new();
    for (path, failure) in failures {
        let cause = match failure {
            Failure::NoAddress => "has no address at a forge".to_owned(),
            Failure::Denied(repo, denial) => format!("is at {repo}, and {denial}"),
            Failure::NeedsToken(repo) => {
                token_flags.push(format!("--submodule {}", shell_word(&repo.to_string())));
                format!("is at {repo}, which could not be read without a token")
            }
            Failure::Failed(repo, output) => format!("is at {repo}, and git said:\n{output}"),
        };
        lines.push(format!("{} {cause}", quoted(path)));
        let separator = if path.starts_with('-') { "=" } else { " " };
        skip_flags.push(format!("--skip-submodule{separator}{}", shell_word(&printable(path))));
    }
    if !token_flags.is_empty() {
        lines.push(format!(
            "If the run may read what is private there, start it with `{}`",
            token_flags.join(" ")
        ));
    }
    lines.push(format!("To do without, start the run with `{}`", skip_flags.join(" ")));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_skipped_folder_covers_the_submodules_in_it_and_no_namesake() {
        for (folder, expected) in
            [(".", true), (" ./vendor/ ", true), ("vendor/lib", true), ("vendor/li", false)]
        {
            assert_eq!(super::is_skipped(&[folder.to_owned()], "vendor/lib"), expected, "{folder}");
        }
    }
}
