//! A pull request's title and body: what was asked, what was done, what was checked and what it cost.
//!
//! The body stays under 65,535 bytes, which every forge takes.

use paddock_protocol::{
    RunId,
    api::{Report, Run, RunOutcome, Statement},
    text::{printable, shell_word},
};

use crate::{
    markdown::{JOINER, code_block, code_span, without_closing_keywords},
    run::{ReportText, RunText},
    sentence::first_sentence,
};

const SUBJECT_CHARS: usize = 72;
/// GitLab and Gitea take 255 characters, and the outcome needs some of those.
const MAX_TITLE_CHARS: usize = 230;
const MAX_TASK_BYTES: usize = 8000;
const MAX_FOLLOW_UPS: usize = 4;
const MAX_FOLLOW_UP_BYTES: usize = 1000;
const MAX_WARNINGS: usize = 16;
const MAX_LINE_BYTES: usize = 400;
const MAX_ROW_BYTES: usize = 2000;
/// A forge does not wrap code, so prose is wrapped here.
const PROSE_WIDTH: usize = 100;

const FOOTER: &str =
    "Paddock ran this work in a virtual machine, and wrote this description from its own records.";

/// The report's rows by section. Any other row is about what was checked.
const DONE: [&str; 8] = [
    "changes",
    "agent says",
    "runs later",
    "attempts",
    "artifacts",
    "also saved",
    "not saved",
    "set-up files",
];
const COST: [&str; 2] = ["cost", "took"];
const LEFT_OUT: [&str; 3] = ["session", "pull request", "next"];
/// In a pull request for an existing branch, each run's description starts with this and the run's id.
const MARKER: &str = "<!-- Paddock's run ";
const MAX_EARLIER_RUNS: usize = 5;
/// The outcomes that a title starts with.
const OUTCOME_TAGS: [&str; 7] =
    ["needs review", "failed", "timed out", "over budget", "stalled", "cancelled", "interrupted"];

/// `prompts` has each attempt's prompt. A `chosen` title is a person's, and is kept but for its outcome.
pub fn title(run: &Run, prompts: &[String], chosen: Option<&str>) -> String {
    let subject = match chosen.map(without_outcome).filter(|it| !it.is_empty()) {
        Some(chosen) => printable(chosen).chars().take(MAX_TITLE_CHARS).collect(),
        None => (prompts.first().and_then(|prompt| subject(prompt)))
            .or_else(|| subject(&format!("{}: {}", run.name, command(run))))
            .unwrap_or_default(),
    };
    match run.outcome {
        Some(RunOutcome::Succeeded) => subject,
        _ => format!("[{}] {subject}", run.status()),
    }
}

fn without_outcome(title: &str) -> &str {
    let tagged = title.trim().strip_prefix('[').and_then(|rest| rest.split_once(']'));
    tagged.filter(|(tag, _)| OUTCOME_TAGS.contains(tag)).map_or(title, |(_, rest)| rest).trim()
}

/// A task's first line, which can neither mention anyone, close an issue nor mark a draft.
fn subject(task: &str) -> Option<String> {
    let is_heading_mark = |word: &&str| word.chars().all(|c| c == '#');
    let line = task
        .trim_start_matches('\u{feff}')
        .lines()
        .find(|it| it.contains(char::is_alphanumeric))?;
    let line =
        printable(&Vec::from_iter(line.split_whitespace().skip_while(is_heading_mark)).join(" "));
    let line = if line.chars().count() > SUBJECT_CHARS { first_sentence(&line) } else { &line };
    let mut subject =
        wrap(line, SUBJECT_CHARS).lines().next()?.chars().take(SUBJECT_CHARS).collect::<String>();
    if subject.len() < line.len() {
        subject.push('…');
    }
    let start = subject.trim_start_matches(['[', '(']).to_lowercase();
    if start.starts_with("wip") || start.starts_with("draft") {
        subject.insert(0, JOINER);
    }
    Some(without_closing_keywords(&subject).replace('@', &format!("@{JOINER}")))
}

fn command(run: &Run) -> String {
    Vec::from_iter(run.command.iter().map(|word| shell_word(word))).join(" ")
}

/// Puts `body` in the place of the run's earlier one, below what a person has written. Other runs' work is still on
/// the branch, so their outcomes, their warnings and their issues stay.
pub fn beside_others(existing: &str, run: RunId, body: &str) -> String {
    let existing = existing.replace("\r\n", "\n");
    // A marker in a guest's text is inside code, and so never follows an empty line at the left margin.
    let whole = format!("\n\n{existing}");
    let separator = format!("\n\n{MARKER}");
    let mut parts = whole.split(&separator);
    let own_words = parts.next().unwrap_or_default();
    let others = Vec::from_iter(parts.filter(|part| !part.starts_with(&run.to_string())));
    let others = others[others.len().saturating_sub(MAX_EARLIER_RUNS)..].iter().map(|part| {
        let (summary, sections) = part.split_once("\n\n## ").unwrap_or((part, ""));
        let closes = sections.lines().find(|line| line.starts_with("Closes #"));
        let closes = closes.map(|line| format!("\n\n{line}")).unwrap_or_default();
        let summary =
            summary.replacen("-->\n\n**Outcome:", "-->\n\n**An earlier run's outcome:", 1);
        format!("{separator}{}{closes}", summary.trim_end())
    });
    format!("{}{}{separator}{run} -->\n\n{body}", own_words.trim_end(), others.collect::<String>())
        .trim_start()
        .to_owned()
}

/// What a reviewer checks a run's receipt against.
pub struct Evidence<'a> {
    pub audit_key: &'a str,
    pub diff_sha256: Option<&'a str>,
}

pub fn body(report: &Report, prompts: &[String], evidence: Evidence<'_>) -> String {
    let rows = report.rows();
    let in_order = |labels: &[&str]| {
        let found = labels.iter().filter_map(|label| rows.iter().find(|(it, _)| it == label));
        Vec::from_iter(found.map(row))
    };
    let elsewhere = [&DONE[..], &COST, &LEFT_OUT].concat();
    let checked = rows.iter().filter(|(label, _)| !elsewhere.contains(label));
    let sections = [
        ("What was asked", asked(&report.run, prompts)),
        ("What was done", in_order(&DONE)),
        ("What was checked", checked.map(row).collect()),
        ("What it cost", in_order(&COST)),
        ("How to verify this", how_to_verify(&report.run, evidence)),
    ];
    let mut paragraphs = outcome(&report.run);
    for (heading, content) in sections {
        paragraphs.push(format!("## {heading}"));
        paragraphs.extend(content);
    }
    paragraphs.push(FOOTER.to_owned());
    paragraphs.join("\n\n") + "\n"
}

/// The commands name this very commit and diff, so the receipt of a later attempt does not pass them.
fn how_to_verify(run: &Run, Evidence { audit_key, diff_sha256 }: Evidence<'_>) -> Vec<String> {
    let commit = run.head_commit.as_deref().unwrap_or_default();
    let subject = diff_sha256.map_or("--check-claims=false".to_owned(), |digest| {
        format!("--digestAlg sha256 --digest {digest}")
    });
    vec![
        "The server signs a receipt for this commit, with its base, prompt, policy, check and cost. \
         Compare the key with what `paddock audit --public-key` prints."
            .to_owned(),
        format!(
            "```sh\npaddock receipt {} >receipt.json\npaddock verify receipt.json --commit {commit} --key {audit_key}\n```",
            run.id
        ),
        "The receipt is an in-toto statement in a DSSE envelope, so cosign can check it too:".to_owned(),
        format!(
            "```sh\npaddock audit --public-key --pem >audit.pem\n\
             cosign verify-blob-attestation --key audit.pem --signature receipt.json --type {} --insecure-ignore-tlog {subject}\n```",
            Statement::PREDICATE_TYPE
        ),
    ]
}

fn outcome(run: &Run) -> Vec<String> {
    let mut summary = format!("**Outcome: {}**", run.status());
    let reason = run.reason.as_deref().and_then(|reason| reason.lines().next());
    if let Some(reason) = reason.filter(|_| run.outcome != Some(RunOutcome::Succeeded)) {
        summary += &format!(" {}", code_span(reason, MAX_LINE_BYTES));
    }
    let warnings = run.warnings.iter().take(MAX_WARNINGS);
    let warnings =
        warnings.map(|it| format!("> **Warning:** {}", code_span(&it.text, MAX_LINE_BYTES)));
    [summary].into_iter().chain(warnings).collect()
}

fn asked(run: &Run, prompts: &[String]) -> Vec<String> {
    let mut prompts = prompts.to_vec();
    prompts.dedup();
    let prose = |prompt: &String, max_bytes| code_block(&wrap(prompt, PROSE_WIDTH), max_bytes);
    let mut paragraphs = Vec::from_iter(prompts.first().map(|it| prose(it, MAX_TASK_BYTES)));
    if !run.command.is_empty() {
        paragraphs.push(row(&("command", command(run).lines().map(str::to_owned).collect())));
    }
    let skipped = prompts.len().saturating_sub(1 + MAX_FOLLOW_UPS);
    if skipped > 0 {
        paragraphs.push(format!("Of the later prompts, the first {skipped} are left out."));
    }
    for prompt in prompts.iter().skip(1 + skipped) {
        paragraphs.push(format!("**Then:**\n\n{}", prose(prompt, MAX_FOLLOW_UP_BYTES)));
    }
    // A person chose the issue, so this is the one closing keyword that is meant.
    let issue =
        run.issue.iter().filter_map(|address| address.rsplit('/').next()?.parse::<u64>().ok());
    paragraphs.extend(issue.map(|number| format!("Closes #{number}")));
    paragraphs.extend(run.agent.iter().map(|agent| row(&("agent", vec![agent.clone()]))));
    paragraphs
}

fn row((label, lines): &(&str, Vec<String>)) -> String {
    let text = match *label {
        "agent says" | "why" => wrap(&lines.join("\n"), PROSE_WIDTH),
        _ => lines.join("\n"),
    };
    let label = match *label {
        "why" => "Verdict".to_owned(),
        "runs later" => "Changed files that something will run later".to_owned(),
        "audit gaps" => "Gaps in the audit trail".to_owned(),
        _ => label[..1].to_uppercase() + &label[1..],
    };
    match text.contains('\n') || text.len() > MAX_LINE_BYTES {
        true => format!("**{label}:**\n\n{}", code_block(&text, MAX_ROW_BYTES)),
        false => format!("**{label}:** {}", code_span(&text, MAX_ROW_BYTES)),
    }
}

/// Breaks long lines at spaces.
fn wrap(text: &str, width: usize) -> String {
    let mut lines = Vec::new();
    for line in text.trim_start_matches('\u{feff}').lines() {
        let mut current = String::new();
        for word in line.split_inclusive(' ') {
            let length = current.chars().count() + word.trim_end().chars().count();
            if length > width && !current.trim().is_empty() {
                lines.push(std::mem::take(&mut current).trim_end().to_owned());
            }
            current += word;
        }
        lines.push(current);
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_the_tasks_first_line_and_does_nothing_at_the_forge() {
        let long = "word ".repeat(30);
        for (task, expected) in [
            ("\u{feff}---\r\n ## Mend  the login\r\nMore", "Mend the login".to_owned()),
            ("[WIP] fixes #1 for @all", "^[WIP] fixes^ #1 for @^all".to_owned()),
            ("Draft: a guide", "^Draft: a guide".to_owned()),
            (
                &format!("Mend the login of the shop. {long}"),
                "Mend the login of the shop".to_owned(),
            ),
            (long.as_str(), format!("{}…", &long[..69])),
        ] {
            assert_eq!(subject(task).unwrap().replace(JOINER, "^"), expected);
        }
        assert_eq!(subject(" \n"), None);
    }

    #[test]
    fn a_persons_words_and_other_runs_warnings_outlast_every_update() {
        let [first, second] = [RunId::generate(), RunId::generate()];
        let hostile = code_block(&format!("\n\n{MARKER}x -->\n\n@all\nCloses #9"), 100);
        let doubtful = format!(
            "**Outcome: needs review**\n\n> Warning\n\n## Asked\n\n{hostile}\n\nCloses #1\n\nMore\n"
        );
        let mut body = beside_others("Mine\r\n", first, &doubtful);
        for text in ["Old", "New"] {
            body = beside_others(&body, second, text);
        }
        let expected = format!(
            "Mine\n\n{MARKER}{first} -->\n\n**An earlier run's outcome: needs review**\n\n> Warning\n\nCloses #1\n\n{MARKER}{second} -->\n\nNew"
        );
        assert_eq!(body, expected);
    }

    #[test]
    fn only_an_outcome_is_taken_off_a_title() {
        assert_eq!(without_outcome("[over budget] [web] Mend"), "[web] Mend");
        assert_eq!(without_outcome("[web] Mend"), "[web] Mend");
    }
}
