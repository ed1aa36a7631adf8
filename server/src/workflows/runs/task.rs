//! What one launch of an agent or a command reads on its standard input. Everything here is pure.

use paddock_protocol::run::LIMITS_HOST;
use paddock_text::code_block;

use super::{instructions::Instruction, run::StoredRun};

/// Outside the workspace, so that the file is no part of the work.
pub const CHECK_OUTPUT_PATH: &str = "/tmp/paddock-check-output";
const MAX_QUOTED_OUTPUT_BYTES: usize = 16 * 1024;
const CARRY_ON: &str = "An outage of your model interrupted you. Carry on where you left off.";
const INTERRUPTED: &str =
    "You were interrupted to be told this, so your last command may not have finished.";
const WRAP_UP: &str = "Wrap up now: start nothing new, leave the work in a state that passes its checks, commit \
    it, and say what remains to be done.";

/// Whether the launch carries on a conversation that holds this attempt's prompt already.
pub fn carries_on(run: &StoredRun) -> bool {
    run.attempt.outages.last_work_at.is_some() && run.can_resume()
}

pub fn input(run: &StoredRun) -> String {
    let attempt = &run.attempt;
    let told = Vec::from_iter(attempt.instructions.for_launch().iter().map(instruction));
    let paragraphs = match run.profile() {
        None => Vec::from_iter(attempt.prompt.iter().chain(&attempt.ci_report).cloned()),
        Some(_) if !carries_on(run) => [opening(run), told].concat(),
        Some(_) if told.is_empty() => vec![CARRY_ON.to_owned()],
        Some(_) => [told, vec![INTERRUPTED.to_owned()]].concat(),
    };
    paragraphs.join("\n\n")
}

/// What an agent is told at the start of an attempt.
fn opening(run: &StoredRun) -> Vec<String> {
    let attempt = &run.attempt;
    let is_retry = attempt.series.retries > 0;
    let mut paragraphs = Vec::new();
    if !(is_retry && attempt.resumes && run.can_resume()) {
        paragraphs.extend(attempt.prompt.iter().chain(&attempt.ci_report).cloned());
    }
    paragraphs.extend(attempt.notice.clone());
    paragraphs.extend(attempt.failed_check.as_deref().map(|output| failed_check(run, output)));
    if is_retry && attempt.series.is_wrapping_up {
        paragraphs.push("Little of the run's time or money is left, so be brief.".to_owned());
    }
    if run.profile().is_some_and(|profile| profile.mention_limits) {
        paragraphs.push(format!("This run has limits. {}", how_to_ask()));
    }
    paragraphs
}

fn failed_check(run: &StoredRun, output: &str) -> String {
    let command = run.plan.request.check.as_deref().unwrap_or_default();
    format!(
        "Your work was checked in a fresh machine, which had your changes to the repository and nothing else of \
         yours. The check failed. Fix the cause, and do not weaken or remove tests.\n\nThe check:\n{}\n\n\
         The end of its output, of which {CHECK_OUTPUT_PATH} has more:\n{}",
        code_block(command, MAX_QUOTED_OUTPUT_BYTES),
        code_block(end_of(output, MAX_QUOTED_OUTPUT_BYTES), usize::MAX),
    )
}

fn instruction(instruction: &Instruction) -> String {
    match instruction {
        Instruction::FromPerson(text) | Instruction::Answer { text, .. } => text.clone(),
        Instruction::WrapUp(lack) => format!("Only {lack}. {WRAP_UP} {}", how_to_ask()),
    }
}

fn how_to_ask() -> String {
    format!("`curl -s http://{LIMITS_HOST}/` shows the time and money that are left.")
}

pub fn end_of(text: &str, max_bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(max_bytes))..]
}
