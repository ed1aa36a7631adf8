//! A run and its report in words, for a terminal, the dashboard, a webhook or a pull request.

use std::collections::BTreeSet;

use paddock_protocol::{
    api::{Check, Contact, Diffstat, InstallStage, Report, Run, RunInstall, Warning, wire_name},
    text::printable,
};

use crate::money::money;

const MAX_LISTED: usize = 8;

pub trait RunText {
    /// The run's outcome, or else its state.
    fn status(&self) -> String;

    fn changes(&self) -> String;

    fn check_result(&self) -> &'static str;

    /// Says so if the session may have newer work than was saved.
    fn staleness(&self) -> Option<String>;

    fn cost(&self) -> String;
}

impl RunText for Run {
    fn status(&self) -> String {
        self.outcome
            .map_or_else(|| wire_name(&self.state), |outcome| wire_name(&outcome))
            .replace('_', " ")
    }

    fn changes(&self) -> String {
        match &self.diffstat {
            Some(Diffstat { files: files @ 1.., insertions, deletions }) => {
                let plural = if *files == 1 { "" } else { "s" };
                format!("{files} file{plural}, +{insertions} -{deletions}")
            }
            Some(_) => "none".to_owned(),
            None => "-".to_owned(),
        }
    }

    fn check_result(&self) -> &'static str {
        match (&self.check, &self.check_with_base_tests) {
            (_, Some(check)) if !check.passed => "IN DOUBT",
            (Some(check), _) if check.passed && self.head_commit.is_none() => "passed on base",
            (Some(check), _) => result_of(check),
            (None, _) => "-",
        }
    }

    fn staleness(&self) -> Option<String> {
        self.woken_since_save.then(|| {
            format!("{} has been awake since its last save. `rm` and `pr` save it again", self.name)
        })
    }

    fn cost(&self) -> String {
        let budget =
            self.budget_usd.map_or(String::new(), |budget| format!(" of {}", money(budget)));
        let unpriced = if self.unpriced_calls > 0 {
            format!(", and {} calls without a price", self.unpriced_calls)
        } else {
            String::new()
        };
        let pending = if self.events_pending { ", and still arriving" } else { "" };
        format!("{}{budget}{unpriced}{pending}", money(self.cost_usd))
    }
}

pub trait ReportText {
    /// Labels, each with its lines, to show below the warnings. Much of the text is a guest's.
    fn rows(&self) -> Vec<(&'static str, Vec<String>)>;

    /// Every value is code, so that it can neither link, mention anyone nor load an image.
    fn markdown(&self) -> String;
}

impl ReportText for Report {
    fn rows(&self) -> Vec<(&'static str, Vec<String>)> {
        let run = &self.run;
        let place = |destination: &str, port: Option<u16>| match port {
            None | Some(80 | 443) => destination.to_owned(),
            Some(port) => format!("{destination}:{port}"),
        };
        let lines = |text: &Option<String>| {
            text.iter().flat_map(|text| text.lines()).map(str::to_owned).collect()
        };
        let or_none =
            |lines: Vec<String>| if lines.is_empty() { vec!["none".to_owned()] } else { lines };
        let contacts = |contacts: &[Contact]| {
            first_few(contacts, |contact| {
                format!(
                    "{} {} ({})",
                    place(&contact.destination, contact.port),
                    contact.what,
                    tally(contact.count, "time", contact.is_check)
                )
            })
        };
        let (calls_home, notable): (Vec<_>, Vec<_>) =
            self.denied.iter().cloned().partition(|contact| contact.is_call_home);
        let homes = BTreeSet::from_iter(calls_home.iter().map(|it| it.destination.as_str()));
        let calls_home = first_few(&Vec::from_iter(homes), |home| {
            format!("{home} (the agent's usual updates or telemetry, denied)")
        });
        let mut denied = contacts(&notable);
        denied.extend(run.events_pending.then(|| "still arriving".to_owned()));
        let took = run.started_at.zip(run.ended_at).map(|(start, end)| {
            match (end - start).num_minutes() {
                0 => "under a minute".to_owned(),
                minutes => format!("{} h {} min", minutes / 60, minutes % 60),
            }
        });
        let contacted = first_few(&self.destinations, |visited| {
            let place = place(&visited.destination, Some(visited.port));
            format!("{place} ({})", tally(visited.connections, "connection", visited.is_check))
        });
        let secrets = first_few(&self.secrets, |secret| {
            format!(
                "{} at {} ({})",
                secret.name,
                secret.destination,
                tally(secret.requests, "request", secret.is_check)
            )
        });
        let risky_files =
            first_few(&self.risky_files, |file| format!("{} ({})", file.path, file.runs_later));
        let open = "open: its policy only observes, so what no rule allows was delivered";
        let rows = [
            ("why", lines(&run.reason)),
            (
                "check",
                if run.outcome.is_some() { or_none(check_lines(run)) } else { check_lines(run) },
            ),
            ("baseline", Vec::from_iter(baseline_line(run))),
            ("changes", vec![changes_line(run)]),
            ("attempts", attempt_lines(run)),
            ("also saved", also_saved_lines(run)),
            ("not saved", lines(&run.save_error)),
            ("session", Vec::from_iter(run.staleness())),
            ("install", Vec::from_iter(run.install.as_ref().and_then(install_line))),
            ("set-up files", first_few(&self.setup_files, |path| format!("{path} (left out)"))),
            ("cost", vec![run.cost()]),
            ("took", Vec::from_iter(took)),
            ("contacted", or_none(contacted)),
            ("network", Vec::from_iter(self.is_open.then(|| open.to_owned()))),
            ("delivered", contacts(&self.observed)),
            ("denied", or_none(denied)),
            ("calls home", calls_home),
            (
                "approvals",
                first_few(&self.approvals, |it| {
                    format!("{}: {}", it.what, crate::approval::outcome(it))
                }),
            ),
            ("secrets", or_none(secrets)),
            ("runs later", or_none(risky_files)),
            ("audit gaps", or_none(first_few(&self.gaps, |gap| gap.reason.clone()))),
            ("agent says", lines(&run.last_words)),
            ("artifacts", first_few(&run.artifacts, |file| file.path.clone())),
            ("pull request", lines(&run.pull_request)),
            ("next", Vec::from_iter(run.next_step.as_ref().map(|step| step.command.clone()))),
        ];
        rows.into_iter().filter(|(_, lines)| !lines.is_empty()).collect()
    }

    fn markdown(&self) -> String {
        let code = |line: &String| match line.trim() {
            "" => String::new(),
            line => format!(
                "`{}`",
                printable(line).replace('`', "'").replace('\\', "⧵").replace('|', "\\|")
            ),
        };
        let row = |(label, lines): &(&str, Vec<String>)| {
            format!("| {label} | {} |\n", lines.iter().map(code).collect::<Vec<_>>().join("<br>"))
        };
        let warning = |warning: &Warning| format!("> **Warning:** {}\n\n", code(&warning.text));
        format!(
            "## {}: {}\n\n{}| | |\n|---|---|\n{}",
            self.run.name,
            self.run.status(),
            self.run.warnings.iter().map(warning).collect::<String>(),
            self.rows().iter().map(row).collect::<String>()
        )
    }
}

/// How often something was done, and whether a run's check did it.
/// `None` until there is an answer from the cache.
fn install_line(install: &RunInstall) -> Option<String> {
    Some(match (install.stage, &install.not_cached) {
        (InstallStage::Pending | InstallStage::Waiting, _) => return None,
        _ if install.cache_hit => "cache hit".to_owned(),
        (_, Some(reason)) => format!("cache miss, and not cached, because {reason}"),
        (InstallStage::Installing, None) => "cache miss".to_owned(),
        (InstallStage::Restoring | InstallStage::Done, None) => "cache miss, and cached".to_owned(),
    })
}

fn tally(count: i64, unit: &str, is_check: bool) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {unit}{plural}{}", check_mark(is_check))
}

/// What follows an entry in a list of traffic, if that traffic was a check's.
pub fn check_mark(is_check: bool) -> &'static str {
    if is_check { ", by the check" } else { "" }
}

fn result_of(check: &Check) -> &'static str {
    match check.exit_code {
        Some(0) => "passed",
        Some(_) => "FAILED",
        None => "NOT RUN",
    }
}

/// The result of each check, with the output of any that failed.
fn check_lines(run: &Run) -> Vec<String> {
    let Some(check) = &run.check else { return Vec::new() };
    let failure = |check: &Check| {
        Vec::from_iter(check.output.lines().filter(|_| !check.passed).map(str::to_owned))
    };
    let is_of_base = run.head_commit.is_none() && check.exit_code.is_some();
    let subject = if is_of_base { " on the base commit" } else { "" };
    let mut lines = vec![format!("{}{subject}: {}", result_of(check), check.command)];
    lines.extend(failure(check));
    if let Some(check) = &run.check_with_base_tests {
        lines.push(format!("{} with the base's tests", result_of(check)));
        lines.extend(failure(check));
    }
    lines
}

fn changes_line(run: &Run) -> String {
    let changes = match (&run.diffstat, &run.head_commit, run.outcome) {
        (Some(_), ..) => run.changes(),
        (None, Some(_), _) => "saved, and not counted".to_owned(),
        (None, None, Some(_)) => "none saved".to_owned(),
        (None, None, None) => "none saved yet".to_owned(),
    };
    format!("{changes}, on {}", run.branch)
}

fn baseline_line(run: &Run) -> Option<String> {
    let baseline = run.baseline.as_ref()?;
    let passed = run.check.as_ref()?.passed
        && run.check_with_base_tests.as_ref().is_none_or(|check| check.passed);
    let meaning = match (baseline.exit_code, passed) {
        (None, _) => baseline.output.lines().next().unwrap_or_default(),
        _ if run.head_commit.is_none() => "the run changed nothing",
        (Some(0), true) => "the check passed before this work too",
        (Some(0), false) => "the check passed before this work",
        (_, true) => "this work made the check pass",
        (_, false) => "the check failed before this work too",
    };
    Some(format!("{} on the base commit: {meaning}", result_of(baseline)))
}

fn attempt_lines(run: &Run) -> Vec<String> {
    let numbered = Vec::from_iter(run.attempts.iter().zip(1..).filter(|_| run.attempts.len() > 1));
    first_few(&numbered, |(attempt, number)| {
        let commit = attempt.commit.as_deref().and_then(|commit| commit.get(..12));
        let check = attempt.check.as_ref().map_or("not run", result_of);
        let cost = money(attempt.cost_usd);
        format!("{number}: {}, check {check}, {cost}", commit.unwrap_or("no change"))
    })
}

fn also_saved_lines(run: &Run) -> Vec<String> {
    let mut lines = first_few(&run.other_work, |work| {
        if work.is_candidate {
            format!("{} (may be the result)", work.branch)
        } else {
            work.branch.clone()
        }
    });
    lines.extend(run.earlier_saved_at.map(|_| "an earlier version of the work".to_owned()));
    lines
}

fn first_few<T>(items: &[T], line: impl Fn(&T) -> String) -> Vec<String> {
    let rest = (items.len() > MAX_LISTED).then(|| format!("and {} more", items.len() - MAX_LISTED));
    items.iter().take(MAX_LISTED).map(line).chain(rest).collect()
}
