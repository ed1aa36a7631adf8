//! Which of the repository's files a shell script runs. This is a rough reading, with no quoting.

use super::paths::file_name;

const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "source", "."];
const INTERPRETERS: &[&str] =
    &["bun", "deno", "lua", "node", "perl", "php", "python", "python3", "ruby", "tsx"];
/// These come before a command, and leave its status as it is.
const PREFIXES: &[&str] = &[
    "!", "do", "else", "env", "exec", "if", "npx", "poetry", "run", "sudo", "then", "time",
    "timeout", "uv", "{",
];

/// A command that runs a file of the repository.
#[derive(Clone)]
pub struct Call {
    pub script: String,
    pub arguments: Vec<String>,
    /// Something else examines what the file prints, so its own status is not the verdict.
    pub is_examined: bool,
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|letter: char| letter.is_whitespace() || ";&|()<>\"'`".contains(letter));
    let words = words.filter(|word| !word.is_empty());
    words.map(|word| word.trim_start_matches('@').trim_start_matches("./"))
}

pub fn calls(text: &str) -> Vec<Call> {
    let lists = text.split(['\n', ';']);
    lists.flat_map(|it| it.split("&&")).flat_map(|it| it.split("||")).filter_map(call).collect()
}

fn call(pipeline: &str) -> Option<Call> {
    let mut stages = pipeline.split('|');
    let (command, redirections) = stages.next().map(|it| it.split_once('>').unwrap_or((it, "")))?;
    let is_option =
        |word: &&str| word.starts_with('-') || word.starts_with(|it: char| it.is_ascii_digit());
    let mut rest = words(command.trim_end_matches('2'))
        .skip_while(|word| PREFIXES.contains(word) || word.contains('=') || is_option(word));
    let program = rest.next()?;
    let script = match file_name(program) {
        // `-n` only reads a script, and after `-m` or `-c` comes no file.
        name if SHELLS.contains(&name) || INTERPRETERS.contains(&name) => rest
            .by_ref()
            .take_while(|word| !["-n", "-m", "-c", "--check"].contains(word))
            .find(|it| !is_option(it))?,
        _ if program.contains('/') || command.contains(&format!("./{program}")) => program,
        _ => return None,
    };
    let only_shows = |stage: &str| {
        words(stage).next().is_some_and(|it| ["cat", "head", "tail", "tee"].contains(&it))
    };
    let keeps_output =
        words(redirections).any(|it| !["1", "2", "/dev/null"].contains(&it) && !it.contains("log"));
    Some(Call {
        script: script.to_owned(),
        arguments: rest.map(String::from).collect(),
        is_examined: keeps_output || !stages.all(only_shows),
    })
}
