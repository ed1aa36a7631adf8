//! A run's report in words, for a terminal or a pull request.

use super::money;
use crate::{
    api::{Check, Report, Run, wire_name},
    text::printable,
};

const LISTED: usize = 8;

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
        match &self.check {
            Some(Check { passed: true, .. }) => "passed",
            Some(Check { exit_code: Some(_), .. }) => "FAILED",
            Some(_) => "NOT RUN",
            None => "-",
        }
    }

    pub fn cost(&self) -> String {
        let budget =
            self.budget_usd.map_or(String::new(), |budget| format!(" of {}", money(budget)));
        let unpriced = if self.unpriced_calls > 0 {
            format!(", and {} calls without a price", self.unpriced_calls)
        } else {
            String::new()
        };
        format!("{}{budget}{unpriced}", money(self.cost_usd))
    }
}

impl Report {
    /// Labels, each with its lines. Much of the text is a guest's.
    pub fn rows(&self) -> Vec<(&'static str, Vec<String>)> {
        let run = &self.run;
        let check = run.check.iter().flat_map(|check| {
            let failure = check.output.lines().filter(|_| !check.passed).map(str::to_owned);
            [format!("{}: {}", run.check_result(), check.command)].into_iter().chain(failure)
        });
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
        let rows = [
            ("why", lines(&run.reason)),
            ("check", or_none(check.collect())),
            ("changes", vec![format!("{}, on {}", run.changes(), run.branch)]),
            ("not saved", lines(&run.save_error)),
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
            (
                "denied",
                or_none(some(&self.denied, |it| {
                    format!("{} {} ({}×)", place(&it.destination, it.port), it.what, it.count)
                })),
            ),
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
        format!(
            "## {}: {}\n\n| | |\n|---|---|\n{}",
            self.run.name,
            self.run.status(),
            self.rows().iter().map(row).collect::<String>()
        )
    }
}

fn some<T>(items: &[T], line: impl Fn(&T) -> String) -> Vec<String> {
    let rest = (items.len() > LISTED).then(|| format!("and {} more", items.len() - LISTED));
    items.iter().take(LISTED).map(line).chain(rest).collect()
}
