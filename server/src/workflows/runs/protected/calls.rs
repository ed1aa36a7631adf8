//! Which of the repository's files a shell script runs. This is a rough reading, with no quoting.

use super::paths::{file_name, is_test_code};

const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "source", "."];
const INTERPRETERS: &[&str] =
    &["bun", "deno", "lua", "node", "perl", "php", "python", "python3", "ruby", "tsx"];
/// Words that come before a command, and leave its status as it is.
const PREFIXES: &[&str] = &[
    "!", "do", "else", "env", "exec", "if", "npx", "poetry", "run", "sudo", "then", "time",
    "timeout", "uv", "{",
];
const TEST_RUNNERS: &[&str] = &[
    "--test", "bats", "ctest", "jest", "mocha", "phpunit", "pytest", "rspec", "tox", "unittest",
    "vitest",
];
/// Tools that run tests when the next word is `test`.
const BUILD_TOOLS: &[&str] = &[
    "bun", "cargo", "deno", "dotnet", "go", "gradle", "gradlew", "make", "mix", "mvn", "npm",
    "pnpm", "run", "yarn",
];

/// A command that runs a file of the repository.
#[derive(Clone)]
pub struct Call {
    pub script: String,
    pub arguments: Vec<String>,
    /// Something else examines what the file prints, so the file's own status is not the verdict.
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

/// Whether a shell script starts a test runner, or a file of tests.
pub fn runs_tests(text: &str) -> bool {
    let is_command = |line: &&str| !["#", "echo ", "printf "].iter().any(|it| line.starts_with(it));
    text.lines().map(str::trim).filter(is_command).any(|line| {
        let names = Vec::from_iter(words(line).map(file_name));
        let starts_runner = names.iter().any(|name| TEST_RUNNERS.contains(name))
            || names.windows(2).any(|pair| BUILD_TOOLS.contains(&pair[0]) && pair[1] == "test");
        (starts_runner && !names.contains(&"install"))
            || calls(line).iter().any(|call| is_test_code(&call.script))
    })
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
