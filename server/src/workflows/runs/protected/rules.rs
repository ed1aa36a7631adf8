//! What one run protects: by default, by its globs, and by what its check runs.

use std::collections::HashSet;

use glob::{MatchOptions, Pattern};
use paddock_protocol::{api::StartRun, text::quoted};

use super::{
    calls::{Call, calls, runs_tests, words},
    manifests::{self, Format},
    paths::{
        is_configuration, is_in_test_folder, is_shell_script, is_test_file, lists_dependencies,
        name_words,
    },
};
use crate::error::{Error, Result};

/// A file with one of these words in its name is part of the check that runs it, whatever reads its output.
const TESTING_WORDS: &[&str] = &["check", "checks", "ci", "runtests", "test", "tests", "verify"];
/// A file with one of these words in its name is part of the check, if the file's status is the verdict.
const CHECKING_WORDS: &[&str] =
    &["assert", "e2e", "integration", "lint", "regression", "smoke", "spec", "unit", "validate"];
const EXPECTATION_WORDS: &[&str] = &["expected", "golden"];
/// A shell script with none of these fragments tests nothing.
const SHELL_TESTS: &[&str] = &["test", "check", "assert", "grep", "diff ", "cmp ", "[ "];
const MAX_SCRIPTS: usize = 50;

#[derive(Clone)]
pub struct Rules {
    protect: Vec<Pattern>,
    unprotect: Vec<Pattern>,
    /// The words of the check, and of the base's scripts that the check runs.
    words: HashSet<String>,
    check_calls: Vec<Call>,
    script_calls: Vec<Call>,
}

impl Rules {
    pub fn new(request: &StartRun) -> Result<Self> {
        let patterns =
            |globs: &[String]| globs.iter().map(|glob| pattern(glob)).collect::<Result<_>>();
        let check = request.check.as_deref().unwrap_or_default();
        Ok(Self {
            protect: patterns(&request.protect)?,
            unprotect: patterns(&request.unprotect)?,
            words: words(check).map(String::from).collect(),
            check_calls: calls(check),
            script_calls: Vec::new(),
        })
    }

    /// The files of the base that [`Self::learn`] wants, if they exist.
    pub fn scripts_to_read(&self) -> Vec<String> {
        let named = self.check_calls.iter().map(|call| call.script.clone());
        let plain = named.filter(|path| !path.starts_with('/') && !path.contains(".."));
        plain.take(MAX_SCRIPTS).chain(["package.json", "Makefile"].map(String::from)).collect()
    }

    /// Takes in the commands that the check runs by way of this file of the base.
    pub fn learn(&mut self, path: &str, text: &str) {
        let commands = match manifests::format_of(path) {
            Some(format) if self.uses(format) => {
                manifests::test_commands(format, &|name| self.has_word(name), text)
            }
            None if is_shell_script(path) && self.drives_tests(path, text, "") => text.to_owned(),
            _ => return,
        };
        self.words.extend(words(&commands).map(String::from));
        self.script_calls.extend(calls(&commands));
    }

    /// Whether a command has `word` as a word of its own.
    pub fn has_word(&self, word: &str) -> bool {
        self.words.contains(word)
    }

    pub fn runs_doctests(&self) -> bool {
        self.has_word("doctest") || self.has_word("--doctest-modules")
    }

    /// A Makefile says how tests are run only if something runs `make`.
    pub fn uses(&self, format: Format) -> bool {
        format != Format::Makefile || ["make", "gmake", "just"].iter().any(|it| self.has_word(it))
    }

    pub fn is_unprotected(&self, path: &str) -> bool {
        matches_any(&self.unprotect, path)
    }

    /// Whether `--protect` covers the path.
    pub fn is_named(&self, path: &str) -> bool {
        matches_any(&self.protect, path)
    }

    /// Whether the path is protected whole, by its name alone.
    pub fn protects(&self, path: &str) -> bool {
        let by_default = is_configuration(path) || is_test_file(path) || is_in_test_folder(path);
        !self.is_unprotected(path)
            && (self.is_named(path) || (by_default && !lists_dependencies(path)))
    }

    /// Whether the check relies on the file for its verdict, as opposed to examining it.
    pub fn drives_tests(&self, path: &str, old: &str, new: &str) -> bool {
        // The command may have changed its folder.
        let mut names =
            [path].into_iter().chain(path.match_indices('/').map(|(at, _)| &path[at + 1..]));
        let runs_file = |call: &&Call| names.clone().any(|name| name == call.script);
        let name = name_words(path);
        let is_named_with = |list: &[&str]| name.iter().any(|word| list.contains(&word.as_str()));
        let is_in_ci_folder = path.split('/').any(|folder| folder.trim_start_matches('.') == "ci");
        let by_name = |call: &Call| {
            is_named_with(TESTING_WORDS)
                || (!call.is_examined && (is_named_with(CHECKING_WORDS) || is_in_ci_folder))
        };
        // A program that tests itself is source, for as long as it keeps its assertions.
        let by_content = |call: &Call| match (is_shell_script(path), &call.arguments[..]) {
            _ if call.is_examined => false,
            (true, []) => SHELL_TESTS.iter().any(|it| old.contains(it)),
            (true, arguments) => arguments.iter().any(|it| TESTING_WORDS.contains(&it.as_str())),
            (false, _) => {
                let kept: HashSet<&str> = new.lines().map(str::trim).collect();
                old.lines()
                    .map(str::trim)
                    .any(|line| line.contains("assert") && !kept.contains(line))
            }
        };
        // Whatever path leads to such a script, putting the script back can only harm a check that examines
        // the script.
        let mut own_calls = self.check_calls.iter().chain(&self.script_calls).filter(runs_file);
        let is_shell = is_shell_script(path) && (path.ends_with("sh") || old.starts_with("#!"));
        let starts_tests = is_shell && runs_tests(old) && !own_calls.any(|call| call.is_examined);
        // A driver runs the source that it examines, so there only a name can tell.
        starts_tests
            || self.script_calls.iter().filter(runs_file).any(by_name)
            || self
                .check_calls
                .iter()
                .filter(runs_file)
                .any(|call| by_name(call) || by_content(call))
            || (is_named_with(EXPECTATION_WORDS) && names.any(|name| self.has_word(name)))
    }
}

pub fn pattern(glob: &str) -> Result<Pattern> {
    let trimmed = glob.trim().trim_start_matches("./").trim_end_matches('/');
    // As in `.gitignore`, a name without a slash matches in every folder.
    let whole = match trimmed.contains('/') || glob.trim().starts_with("./") {
        true => trimmed.trim_start_matches('/').to_owned(),
        false => format!("**/{trimmed}"),
    };
    let is_plain = (1..=200).contains(&trimmed.len()) && !trimmed.contains('\0');
    Pattern::new(&whole).ok().filter(|_| is_plain).ok_or_else(|| {
        Error::invalid(format!(
            "{} is not a glob. Write one like tests/**, *.snap or ci/run.sh",
            quoted(glob)
        ))
    })
}

/// A pattern that matches a folder covers all that is in the folder.
pub fn matches_any(patterns: &[Pattern], path: &str) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let mut prefixes = path.match_indices('/').map(|(end, _)| &path[..end]).chain([path]);
    prefixes.any(|prefix| patterns.iter().any(|pattern| pattern.matches_with(prefix, options)))
}
