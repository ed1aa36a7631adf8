//! The subject of the commit that holds what a run left uncommitted.
//!
//! The subject comes from how the run was started, and not from anything later, such as the agent's last
//! words or the prompt of a `continue`. So the same files are the same commit in every save.

use paddock_protocol::api::StartRun;
use paddock_text::{first_sentence, without_closing_keywords};

const MAX_CHARS: usize = 72;
const FALLBACK: &str = "Save uncommitted work";

pub fn of(request: &StartRun) -> String {
    let subject = match (&request.prompt, &request.command[..]) {
        (Some(prompt), _) => headline(prompt),
        (None, [shell, option, script, ..]) if shell.ends_with("sh") && option == "-c" => {
            lines(script).next().map(|line| format!("Run {line}"))
        }
        (None, command) => lines(&command.join(" ")).next().map(|line| format!("Run {line}")),
    };
    subject.map_or(FALLBACK.to_owned(), |subject| without_closing_keywords(&shortened(&subject)))
}

/// The lines that have a word, each with single spaces and no control characters.
fn lines(text: &str) -> impl Iterator<Item = String> {
    let is_gap =
        |letter: char| letter.is_whitespace() || letter.is_control() || letter == '\u{feff}';
    let worded = text.lines().filter(|line| line.chars().any(char::is_alphanumeric));
    worded.map(move |line| Vec::from_iter(line.split(is_gap).filter(|it| !it.is_empty())).join(" "))
}

/// A prompt's first sentence, without Markdown's marks. A heading of one word, such as "Task", says nothing.
fn headline(prompt: &str) -> Option<String> {
    let is_label = |line: &String| {
        (line.starts_with('#') || line.ends_with(':')) && !unmarked(line).contains(' ')
    };
    let line = lines(prompt).find(|line| !is_label(line)).or_else(|| lines(prompt).next())?;
    Some(first_sentence(unmarked(&line)).trim_end_matches(['.', ':']).to_owned())
}

fn unmarked(line: &str) -> &str {
    line.trim_start_matches(['#', '>', '-', '*', ' ']).trim_end_matches(['*', ' '])
}

fn shortened(text: &str) -> String {
    if text.chars().count() <= MAX_CHARS {
        return text.to_owned();
    }
    let start: String = text.chars().take(MAX_CHARS - 1).collect();
    let words = start.rsplit_once(' ').map(|(words, _)| words);
    format!("{}…", words.filter(|words| words.len() > MAX_CHARS / 2).unwrap_or(&start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subject_is_the_tasks_first_sentence() {
        for (prompt, subject) in [
            ("Fix the parser", "Fix the parser"),
            ("\u{feff}# Task\r\n\r\nFix the  flaky\0test. It fails.\r\n", "Fix the flaky test"),
            ("---\n## Add a dark theme\nMore", "Add a dark theme"),
            ("Use e.g. serde here.", "Use e.g. serde here"),
            ("Fix #12", "Fix\u{2060} #12"),
            ("# Refactor", "Refactor"),
            (" \n?", FALLBACK),
            (&"word ".repeat(30), &format!("{}word…", "word ".repeat(13))),
            (&"語".repeat(100), &format!("{}…", "語".repeat(71))),
        ] {
            let request = StartRun { prompt: Some(prompt.to_owned()), ..StartRun::default() };
            assert_eq!(of(&request), subject);
        }
    }

    #[test]
    fn without_a_task_the_subject_names_the_command() {
        for command in [&["cargo", "fmt"][..], &["/bin/bash", "-c", "\ncargo fmt\ncargo test"]] {
            let command = command.iter().map(ToString::to_string).collect();
            assert_eq!(of(&StartRun { command, ..StartRun::default() }), "Run cargo fmt");
        }
    }
}
