//! The opening of the morning's report: what needs a person, with the command for each next step.

use paddock_protocol::{
    api::{Attention, Run, Schedule},
    text::printable,
};

use crate::markdown::code_span;

const GROUPS: [(Attention, &str); 5] = [
    (Attention::ReadyToReview, "Ready to review"),
    (Attention::NeedsDecision, "Needs a decision"),
    (Attention::Failed, "Failed"),
    (Attention::AtWork, "At work"),
    (Attention::NothingToReview, "Nothing to review"),
];
const MAX_SPAN_BYTES: usize = 400;

/// Each group that has anything, with a blank line after it. A schedule that started no run needs a decision too.
pub fn lines(runs: &[&Run], schedules: &[Schedule], as_markdown: bool) -> Vec<String> {
    let of_runs = runs.iter().filter_map(|run| {
        let step = run.next_step.as_ref()?;
        let codes = Vec::from_iter(run.warnings.iter().map(|it| it.code.as_str())).join(", ");
        let why =
            if codes.is_empty() { step.why.clone() } else { format!("{} ({codes})", step.why) };
        Some((step.attention, run.name.clone(), why, step.command.clone()))
    });
    let of_schedules = schedules.iter().filter_map(|Schedule { name, team, problem, .. }| {
        let command = format!("paddock schedule show {name} --team {team}");
        Some((Attention::NeedsDecision, format!("schedule {name}"), problem.clone()?, command))
    });
    let items = Vec::from_iter(of_runs.chain(of_schedules));
    let mut lines = Vec::new();
    for (attention, heading) in
        GROUPS.iter().filter(|(group, _)| items.iter().any(|it| it.0 == *group))
    {
        lines.push(if as_markdown { format!("## {heading}") } else { format!("{heading}:") });
        for (_, name, why, command) in items.iter().filter(|it| it.0 == *attention) {
            let why = why.lines().next().unwrap_or_default().trim_end_matches([':', '.']);
            lines.push(match as_markdown {
                true => format!("- {name}: {} Next: `{command}`", code_span(why, MAX_SPAN_BYTES)),
                false => printable(&format!("  {name}: {why}. Next: {command}")),
            });
        }
        lines.push(String::new());
    }
    lines
}
