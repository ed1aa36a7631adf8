//! What a run's facts come to: its outcome, and the warnings beside the outcome. Everything here is pure.

use paddock_protocol::{
    api::{Check, RunOutcome, RunState, Warning},
    run::saved::{STAGED, other_branch},
};

use super::{
    instructions::Instruction,
    progress::{Note, PullRequestResult, Save, Verdict},
    retries::Retry,
    run::StoredRun,
    shortage,
};

const MAX_NAMES_SHOWN: usize = 5;

/// What the host's events say of the agent's calls to its model.
pub enum FirstCall {
    Worked,
    /// Why the main model's latest call failed.
    Refused(String),
    /// No call has worked yet.
    Awaited,
    /// The events that would tell have not arrived.
    Unknown,
}

/// How the agent's own part went, for an agent that ended by itself with this status.
pub fn ending(who: &str, status: u8, first_call: FirstCall) -> Verdict {
    let why = match (first_call, status) {
        (FirstCall::Worked | FirstCall::Unknown, 0) => {
            return (RunOutcome::Succeeded, format!("{who} finished"));
        }
        (FirstCall::Refused(why), _) => why,
        (FirstCall::Awaited, 0) => format!("{who} ended without a call to its model that worked"),
        _ => format!("{who} ended with status {status}"),
    };
    (RunOutcome::Failed, why)
}

/// A run succeeds only if its agent ended well, all its work is saved, it is plain which commit is the
/// result, and any check passes on that commit, with the base's own tests too.
pub fn judge(run: &StoredRun) -> Verdict {
    let attempt = &run.attempt;
    let ended = match (&attempt.ending, &attempt.stop) {
        (Some((RunOutcome::Succeeded, ended)), None) => ended,
        (Some((RunOutcome::Succeeded, _)) | None, Some(verdict)) | (Some(verdict), _) => {
            return verdict.clone();
        }
        (None, None) => return (RunOutcome::Failed, "the agent did not end".to_owned()),
    };
    let ended = match attempt.is_changed_afterwards {
        true => format!("{ended}, and someone changed its work afterwards"),
        false => ended.clone(),
    };
    let failed = |but: &str| (RunOutcome::Failed, format!("{ended}, but {but}"));
    let review = |reason: String| (RunOutcome::NeedsReview, reason);

    if let Some(error) = &attempt.save_error {
        return failed(&format!("its work could not be saved: {error}"));
    }
    let Some(save) = &run.progress.save else { return failed("its work was never saved") };
    if let Some(doubt) = doubt_about_result(run, save) {
        return review(doubt);
    } else if let Some(error) = &attempt.inspection_error {
        return failed(&format!("its work could not be checked: {error}"));
    } else if run.plan.request.check.is_none() {
        return (RunOutcome::Succeeded, format!("{ended}, and there was no check"));
    }
    match &attempt.check {
        Some(Check { exit_code: Some(0), .. }) => {}
        Some(Check { exit_code: Some(_), output, .. }) => {
            let cause = shortage::noted_in(output).map(|it| format!(". {it}")).unwrap_or_default();
            let attempts = match run.retry() {
                Retry::GivenUp(why) => format!(". {why}"),
                Retry::NotCalledFor | Retry::Due => String::new(),
            };
            return failed(&format!("the check failed{cause}{attempts}"));
        }
        Some(check) => {
            return failed(&format!("its work could not be checked: {}", check.output));
        }
        None => return failed("its work was not checked"),
    }
    match doubt_about_check(run) {
        Some(doubt) => review(doubt),
        None if save.commit.is_none() => (
            RunOutcome::Succeeded,
            format!("{ended} with no change, and the check passed on the base commit"),
        ),
        None => (RunOutcome::Succeeded, format!("{ended}, and the check passed")),
    }
}

fn doubt_about_result(run: &StoredRun, save: &Save) -> Option<String> {
    let pull = format!("`paddock pull {}`", run.name);
    if let Some(unsaved) = describe_unsaved(save) {
        return Some(format!("part of its work is only on its session's disk: {unsaved}"));
    }
    let rivals =
        save.noted(|note| if let Note::Candidate(name) = note { Some(name) } else { None });
    let rivals = rivals.into_iter().map(|name| other_branch(&run.published_branch(), name));
    let candidates: Vec<String> = [run.published_branch()].into_iter().chain(rivals).collect();
    save.notes.iter().find_map(|note| {
        Some(match note {
            Note::Unfinished(operation) => format!(
                "it left a {operation} unfinished, so its result is in doubt. {pull} brings what came before, and the half-done state"
            ),
            Note::Candidate(_) => format!(
                "it is not plain which commit is the result: {}. {pull} brings them all",
                abridged_list(&candidates)
            ),
            Note::Elsewhere(folder) => format!(
                "it has work in {folder}, which is another repository and so not in its result. {pull} brings that work"
            ),
            Note::Stashed => format!("its only work is in the stash. {pull} brings that"),
            Note::Unrelated => "its result does not build on the base commit".to_owned(),
            Note::HistoryLost | Note::Unsaved(_) | Note::Mixed(_) | Note::Outside(_) | Note::HookSkipped(_) => return None,
        })
    })
}

/// Why a check that has passed may not be trusted, if there is a reason.
fn doubt_about_check(run: &StoredRun) -> Option<String> {
    let attempt = &run.attempt;
    let Some(inspection) = run.progress.current_inspection() else {
        return Some("its changes were not compared with the base's tests".to_owned());
    };
    let tests = &inspection.tests;
    let hint = "If the task was to change them, start the next run with `--unprotect`";
    match &attempt.check_with_base_tests {
        Some(Check { exit_code: Some(1..), .. }) => Some(format!(
            "the check passes only with the agent's tests, and fails with the base's. They differ in {}. {hint}",
            abridged_list(&tests.restored)
        )),
        Some(Check { exit_code: None, output, .. }) => {
            Some(format!("the check could not be run with the base's tests: {output}"))
        }
        None if tests.differ_from_base => {
            Some("the check was not run with the base's tests".to_owned())
        }
        _ if !tests.unrestorable.is_empty() => Some(format!(
            "it removed or skipped tests that cannot be put back for the check: {}. {hint}",
            abridged_list(&tests.unrestorable)
        )),
        _ => attempt.setup_failure.as_ref().map(|output| {
            format!("it changed its dependencies, and the set-up fails with those:\n{output}")
        }),
    }
}

fn describe_unsaved(save: &Save) -> Option<String> {
    let unsaved = save.unsaved();
    (!unsaved.is_empty()).then(|| format!("{} could not be saved", abridged_list(&unsaved)))
}

/// Why the session's disk may hold work that no save has.
pub fn unsaved_work(run: &StoredRun) -> Option<String> {
    run.attempt.save_error.clone().or_else(|| describe_unsaved(run.progress.save.as_ref()?))
}

pub fn fallback_price_warning(calls: i64) -> Option<Warning> {
    let text = format!(
        "The cost counts {calls} calls at the fallback price, since `paddock prices show` lacks their model"
    );
    (calls > 0).then(|| Warning { code: "unpriced_model".to_owned(), text })
}

pub fn unmade_requests_warning(count: i64) -> Option<Warning> {
    (count > 0).then(|| Warning {
        code: "request_not_made".to_owned(),
        text: format!("Of the requests that needed approval, {count} never went out: refused, unanswered, or not tried again"),
    })
}

pub fn renewal_warning(failure: String) -> Warning {
    Warning { code: "renewal_failed".to_owned(), text: format!("During the run, {failure}") }
}

pub fn quarantine_warning(by: &str) -> Warning {
    Warning {
        code: "quarantined".to_owned(),
        text: format!("The run's session has been under a quarantine by {by}"),
    }
}

pub fn warnings(run: &StoredRun, unpriced_calls: i64, events_pending: bool) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let mut warn =
        |code: &str, text: String| warnings.push(Warning { code: code.to_owned(), text });
    let name = &run.name;
    if let Some(why) = unsaved_work(run) {
        warn("unsaved_work", format!("Work may be only on the session's disk: {why}"));
    }
    if let Some(what) = &run.attempt.series.looping {
        warn("looping", format!("The run repeated itself: {what}"));
    }
    if run.attempt.series.is_wrapping_up {
        let text = "The agent was told to wrap up near its deadline or its budget, so its task may be unfinished";
        warn("wrapped_up", text.to_owned());
    }
    if run.state == RunState::Ended {
        warn_about_delivery(run, &mut warn);
        warn_about_tests(run, &mut warn);
        warn_about_save(run, &mut warn);
        warn_about_branch(run, &mut warn);
    }
    if unpriced_calls > 0 {
        let text = format!(
            "The cost leaves out {unpriced_calls} calls to models without a price. See `paddock prices show`"
        );
        warn("unpriced_model", text);
    }
    if events_pending {
        let text = format!(
            "The host's events are still arriving, so the cost and denials of {name} may grow"
        );
        warn("events_pending", text);
    }
    warnings
}

fn warn_about_tests(run: &StoredRun, warn: &mut impl FnMut(&str, String)) {
    let has_failed =
        |check: &Option<Check>| check.as_ref().is_some_and(|it| it.exit_code > Some(0));
    if let Some(tests) = run.progress.current_inspection().map(|it| &it.tests) {
        if !tests.removed.is_empty() {
            warn(
                "tests_removed",
                format!("Tests were removed or skipped: {}", abridged_list(&tests.removed)),
            );
        }
        // Added lines can disable a test too, as a check that fails without those lines shows.
        let changed =
            match tests.changed.is_empty() && has_failed(&run.attempt.check_with_base_tests) {
                true => &tests.restored,
                false => &tests.changed,
            };
        if !changed.is_empty() {
            let text =
                format!("Tests, or what defines them, were changed: {}", abridged_list(changed));
            warn("protected_changed", text);
        }
    }
    if has_failed(&run.progress.baseline) && has_failed(&run.attempt.check) {
        warn("baseline_failed", "The check already failed on the base commit".to_owned());
    }
}

/// About what was asked for, and did not come about.
fn warn_about_delivery(run: &StoredRun, warn: &mut impl FnMut(&str, String)) {
    let name = &run.name;
    match run.pull_request_obstacle() {
        Some(PullRequestResult::Held(paths)) => warn(
            "ci_changed",
            format!(
                "Nothing was pushed, since CI would run these changed files with the repository's secrets: {}. Read them, and then run `paddock pr {name}`",
                abridged_list(paths)
            ),
        ),
        Some(PullRequestResult::Failed(why)) => {
            warn(
                "pr_failed",
                format!("The pull request failed: {why}. `paddock pr {name}` tries again"),
            );
        }
        Some(PullRequestResult::Opened) | None => {}
    }
    let kept = [&run.progress.agents_artifacts, &run.progress.checks_artifacts];
    if let Some(why) = kept.iter().find_map(|it| it.omission.as_ref()) {
        warn("artifacts_missing", format!("Some artifacts were not kept: {why}"));
    } else if run.attempt.has_kept_artifacts && kept.iter().all(|it| it.files.is_empty()) {
        warn("artifacts_missing", "No file matched `--artifact`".to_owned());
    }
    if run.attempt.instructions.pending().iter().any(Instruction::is_from_person) {
        warn(
            "not_told",
            "The agent had stopped before it could be given the last `paddock tell`".to_owned(),
        );
    }
}

fn warn_about_branch(run: &StoredRun, warn: &mut impl FnMut(&str, String)) {
    let progress = &run.progress;
    if let Some((tip, inspection)) =
        progress.publication.shared_tip.as_ref().zip(progress.current_inspection())
        && !inspection.ancestors.contains(tip)
    {
        let text = format!(
            "Others have committed to {}, and the result does not build on that branch. `paddock continue {}` merges the branch, or has the agent do so",
            run.published_branch(),
            run.name
        );
        warn("branch_diverged", text);
    }
}

fn warn_about_save(run: &StoredRun, warn: &mut impl FnMut(&str, String)) {
    let Some(save) = &run.progress.save else { return };
    let pull = format!("`paddock pull {}`", run.name);
    if save.commit.is_none() && save.others.is_empty() && unsaved_work(run).is_none() {
        warn("no_change", "The run changed nothing in the repository".to_owned());
    }
    // An agent that edits after `git add` leaves an older draft of its result in the index.
    let is_draft = |name: &&String| *name == STAGED && save.commit.is_some();
    let names = Vec::from_iter(save.others.iter().map(|(name, _)| name).filter(|it| !is_draft(it)));
    if !names.is_empty() {
        warn(
            "other_work",
            format!("Some work is not in the result: {}. {pull} brings it", abridged_list(&names)),
        );
    }
    if save.notes.contains(&Note::HistoryLost) {
        let text =
            "The repository lost its history, so its files were saved as one commit on the base";
        warn("history_lost", text.to_owned());
    }
    if run.progress.earlier_save.as_ref().is_some_and(|earlier| save.is_worse_than(earlier)) {
        warn(
            "earlier_work",
            format!("An earlier save has work that the last one may lack. {pull} brings both"),
        );
    }
    let hooks =
        save.noted(|note| if let Note::HookSkipped(name) = note { Some(name) } else { None });
    if !hooks.is_empty() {
        let text = format!(
            "The last changes were not committed, so they were saved without these git hooks, which might have refused them: {}",
            abridged_list(&hooks)
        );
        warn("hooks_skipped", text);
    }
    let mixed = save.mixed();
    if !mixed.is_empty() {
        let text = format!(
            "The set-up's changes are in the result where the agent edited or moved its files: {}",
            abridged_list(&mixed)
        );
        warn("setup_in_work", text);
    }
    let outside = save.noted(|note| if let Note::Outside(path) = note { Some(path) } else { None });
    if !outside.is_empty() {
        let text = format!(
            "Files outside the repository are not saved: {}. `paddock cp` gets them",
            abridged_list(&outside)
        );
        warn("outside_repository", text);
    }
}

fn abridged_list(names: &[impl AsRef<str>]) -> String {
    let first = Vec::from_iter(names.iter().take(MAX_NAMES_SHOWN).map(AsRef::as_ref)).join(", ");
    if names.len() > MAX_NAMES_SHOWN { format!("{first} and more") } else { first }
}
