//! A run's report in words, for a terminal or a pull request.

use super::money;
use crate::{
    api::{Check, Contact, Report, Run, Warning, wire_name},
    text::printable,
};

const LISTED: usize = 8;

impl Check {
    fn result(&self) -> &'static str {
        match self.exit_code {
            Some(0) => "passed",
            Some(_) => "FAILED",
            None => "NOT RUN",
        }
    }
}

impl Run {
    /// Its outcome, or else what it is doing.
    pub fn status(&self) -> String {
        self.outcome
            .map_or_else(|| wire_name(&self.state), |outcome| wire_name(&outcome))
            .replace('_', " ")
    }

    pub fn changes(&self) -> String {
        match &self.diffstat {
            Some(stat) if stat.files > 0 => {
                format!(
                    "{} file{}, +{} -{}",
                    stat.files,
                    if stat.files == 1 { "" } else { "s" },
                    stat.insertions,
                    stat.deletions
                )
            }
            Some(_) => "none".to_owned(),
            None => "-".to_owned(),
        }
    }

    pub fn check_result(&self) -> &'static str {
        match (&self.check, &self.check_with_base_tests) {
            (_, Some(check)) if !check.passed => "IN DOUBT",
            (Some(check), _) => check.result(),
            (None, _) => "-",
        }
    }

    /// What the check's result means, beside its result on the base commit.
    fn check_lines(&self) -> Vec<String> {
        let Some(check) = &self.check else { return Vec::new() };
        let failure = |check: &Check| {
            Vec::from_iter(check.output.lines().filter(|_| !check.passed).map(str::to_owned))
        };
        let mut lines = vec![format!("{}: {}", check.result(), check.command)];
        lines.extend(failure(check));
        if let Some(check) = &self.check_with_base_tests {
            lines.push(format!("{} with the base's tests", check.result()));
            lines.extend(failure(check));
        }
        lines
    }

    fn baseline_line(&self) -> Option<String> {
        let baseline = self.baseline.as_ref()?;
        let passed = self.check.as_ref()?.passed
            && self.check_with_base_tests.as_ref().is_none_or(|check| check.passed);
        let meaning = match (baseline.exit_code, passed) {
            (None, _) => baseline.output.lines().next().unwrap_or_default(),
            _ if self.head_commit.is_none() => "the run changed nothing",
            (Some(0), true) => "the check passed before this work too",
            (Some(0), false) => "the check passed before this work",
            (_, true) => "this work made the check pass",
            (_, false) => "the check failed before this work too",
        };
        Some(format!("{} on the base commit: {meaning}", baseline.result()))
    }

    fn attempt_lines(&self) -> Vec<String> {
        let numbered =
            Vec::from_iter(self.attempts.iter().zip(1..).filter(|_| self.attempts.len() > 1));
        some(&numbered, |(attempt, number)| {
            let commit = attempt.commit.as_deref().and_then(|it| it.get(..12));
            let check = attempt.check.as_ref().map_or("not run", Check::result);
            let cost = money(attempt.cost_usd);
            format!("{number}: {}, check {check}, {cost}", commit.unwrap_or("no change"))
        })
    }

    fn also_saved_lines(&self) -> Vec<String> {
        let mut lines = some(&self.other_work, |it| match it.is_candidate {
            true => format!("{} (may be the result)", it.branch),
            false => it.branch.clone(),
        });
        lines.extend(self.earlier_saved_at.map(|_| "an earlier version of the work".to_owned()));
        lines
    }

    /// Says so if the session may have newer work than was saved.
    pub fn staleness(&self) -> Option<String> {
        self.woken_since_save.then(|| {
            format!("{} has been awake since its last save. `rm` and `pr` save it again", self.name)
        })
    }

    pub fn cost(&self) -> String {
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

impl Report {
    /// Labels, each with its lines, to show below the warnings. Much of the text is a guest's.
    pub fn rows(&self) -> Vec<(&'static str, Vec<String>)> {
        let run = &self.run;
        let minutes =
            run.started_at.zip(run.ended_at).map(|(start, end)| (end - start).num_minutes());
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
            some(contacts, |it| {
                format!("{} {} ({}×)", place(&it.destination, it.port), it.what, it.count)
            })
        };
        let mut denied = contacts(&self.denied);
        denied.extend(run.events_pending.then(|| "still arriving".to_owned()));
        let open = "open: its policy only observes, so what no rule allows was delivered";
        let rows = [
            ("why", lines(&run.reason)),
            ("check", or_none(run.check_lines())),
            ("baseline", Vec::from_iter(run.baseline_line())),
            ("changes", vec![format!("{}, on {}", run.changes(), run.branch)]),
            ("attempts", run.attempt_lines()),
            ("also saved", run.also_saved_lines()),
            ("not saved", lines(&run.save_error)),
            ("session", Vec::from_iter(run.staleness())),
            ("set-up files", some(&self.setup_files, |path| format!("{path} (left out)"))),
            ("cost", vec![run.cost()]),
            (
                "took",
                minutes
                    .map(|minutes| format!("{} h {} min", minutes / 60, minutes % 60))
                    .into_iter()
                    .collect(),
            ),
            (
                "contacted",
                or_none(some(&self.destinations, |it| {
                    format!("{} ({}×)", place(&it.destination, Some(it.port)), it.connections)
                })),
            ),
            ("network", Vec::from_iter(self.is_open.then(|| open.to_owned()))),
            ("delivered", contacts(&self.observed)),
            ("denied", or_none(denied)),
            (
                "secrets",
                or_none(some(&self.secrets, |it| {
                    format!("{} at {} ({}×)", it.name, it.destination, it.requests)
                })),
            ),
            (
                "runs later",
                or_none(some(&self.risky_files, |it| format!("{} ({})", it.path, it.runs_later))),
            ),
            ("audit gaps", or_none(some(&self.gaps, |it| it.reason.clone()))),
            ("agent says", lines(&run.last_words)),
            ("pull request", lines(&run.pull_request)),
        ];
        rows.into_iter().filter(|(_, lines)| !lines.is_empty()).collect()
    }

    /// Every value is code, so that it can neither link, mention anyone nor load an image.
    pub fn markdown(&self) -> String {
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
        let warning = |it: &Warning| format!("> **Warning:** {}\n\n", code(&it.text));
        format!(
            "## {}: {}\n\n{}| | |\n|---|---|\n{}",
            self.run.name,
            self.run.status(),
            self.run.warnings.iter().map(warning).collect::<String>(),
            self.rows().iter().map(row).collect::<String>()
        )
    }
}

fn some<T>(items: &[T], line: impl Fn(&T) -> String) -> Vec<String> {
    let rest = (items.len() > LISTED).then(|| format!("and {} more", items.len() - LISTED));
    items.iter().take(LISTED).map(line).chain(rest).collect()
}
