//! What a person should do next about a run. Everything here is pure.

use paddock_protocol::api::{Attention, NextStep, Run, RunOutcome};
use paddock_text::RunText;

use super::{progress::PullRequestResult, run::StoredRun};

/// A smaller raise of a budget may not cover one call of a real agent.
const LEAST_RAISE_USD: f64 = 5.0;

/// What the run's row does not say.
pub struct Surroundings {
    pub has_session: bool,
    /// If another run has the name too, a command with the name could reach that run.
    pub is_name_shared: bool,
    /// One of the run's requests waits for approval.
    pub is_asking: bool,
}

pub fn next_step(stored: &StoredRun, run: &Run, surroundings: Surroundings) -> NextStep {
    let name = if surroundings.is_name_shared { run.id.to_string() } else { run.name.clone() };
    let step = |attention, why: &str, verb: &str| NextStep {
        attention,
        why: one_line(why),
        command: format!("paddock {verb} {name}"),
    };
    let reason = run.reason.as_deref().unwrap_or_default();
    if surroundings.is_asking {
        let command = format!(
            "paddock approvals {}",
            run.session
                .filter(|_| surroundings.is_name_shared)
                .map_or(name.clone(), |id| id.to_string())
        );
        return NextStep {
            attention: Attention::NeedsDecision,
            why: "it waits for your approval".to_owned(),
            command,
        };
    }
    let Some(outcome) = run.outcome else {
        return step(Attention::AtWork, run.reason.as_ref().unwrap_or(&run.status()), "logs -f");
    };
    let pull_request = run.pull_request.as_ref().filter(|_| stored.is_proposed());
    let has_diverged = run.warnings.iter().any(|warning| warning.code == "branch_diverged");
    let is_merge_left_to_person = stored.profile().is_none() && stored.attempt.notice.is_some();
    match (outcome, stored.pull_request_obstacle()) {
        (_, Some(PullRequestResult::Held(_))) => {
            let why = format!(
                "it changed CI files, so nothing was pushed. After a look, `paddock pr {name}` pushes it"
            );
            step(Attention::NeedsDecision, &why, "diff")
        }
        (_, Some(PullRequestResult::Failed(_))) if has_diverged && is_merge_left_to_person => {
            let why = format!(
                "git cannot merge what others have pushed to {}. Merge by hand, and push",
                run.branch
            );
            step(Attention::NeedsDecision, &why, "pull")
        }
        (_, Some(PullRequestResult::Failed(_))) if has_diverged => {
            let why =
                format!("its result lacks commits that {} has, so it was not pushed", run.branch);
            step(Attention::NeedsDecision, &why, "continue")
        }
        (_, Some(PullRequestResult::Failed(why))) => {
            step(Attention::NeedsDecision, &format!("its pull request failed: {why}"), "pr")
        }
        (RunOutcome::NeedsReview, _) => {
            let why = pull_request
                .map_or(reason.to_owned(), |address| format!("see the draft {address}: {reason}"));
            let has_only_diff = run.head_commit.is_some() && run.other_work.is_empty();
            step(Attention::NeedsDecision, &why, if has_only_diff { "diff" } else { "pull" })
        }
        (RunOutcome::Succeeded, _) if run.head_commit.is_none() => {
            step(Attention::NothingToReview, "it changed nothing", "logs")
        }
        (RunOutcome::Succeeded, _) => {
            let checked = if run.check.is_some() { "the check passed" } else { "with no check" };
            let why = format!("{}, {checked}", run.changes());
            match pull_request {
                Some(address) => {
                    step(Attention::ReadyToReview, &format!("{why}, at {address}"), "diff")
                }
                None if run.repo.is_some() => step(Attention::ReadyToReview, &why, "pr"),
                None => step(Attention::ReadyToReview, &why, "pull"),
            }
        }
        (RunOutcome::Cancelled, _) => step(Attention::NothingToReview, reason, "report"),
        _ if run.base_commit.is_none() && run.session.is_some() => {
            step(Attention::Failed, reason, "logs")
        }
        _ if !surroundings.has_session => step(Attention::Failed, reason, "rerun"),
        (RunOutcome::OverBudget, _) => {
            let step = step(Attention::Failed, reason, "continue");
            let command = match run.budget_usd.map(|usd| usd + usd.max(LEAST_RAISE_USD)) {
                Some(total) => format!("{} --budget {:.2}", step.command, total.min(1e6)),
                None => format!("paddock spend --team {}", run.team),
            };
            NextStep { command, ..step }
        }
        // The same prompt would get no further.
        (RunOutcome::Failed, _)
            if run.check.is_some() && run.under_way && !stored.has_changed_result() =>
        {
            step(Attention::Failed, reason, "logs")
        }
        _ => step(Attention::Failed, reason, "continue"),
    }
}

/// A reason's first line. One that only introduces a program's output gets that output's first line too.
fn one_line(reason: &str) -> String {
    let mut lines = reason.lines();
    let first = lines.next().unwrap_or_default();
    lines
        .next()
        .filter(|_| first.ends_with(':'))
        .map_or(first.to_owned(), |next| format!("{first} {next}"))
}
