//! Which paths hold tests, or say how tests are run.

use glob::{MatchOptions, Pattern};
use paddock_protocol::{api::StartRun, text::quoted};

use super::manifests::{self, Format};
use crate::error::{Error, Result};

const TEST_FOLDERS: &[&str] = &[
    "test",
    "tests",
    "__tests__",
    "__mocks__",
    "__snapshots__",
    "__fixtures__",
    "testdata",
    "test-data",
    "test_data",
    "e2e",
    "cypress",
    "unittests",
    "unit_tests",
    "integration_tests",
    "testsuite",
    // These would take the place of Python's own test runners.
    "pytest",
    "unittest",
];
/// A specification may be source, so only code counts in these.
const SPEC_FOLDERS: &[&str] = &["spec", "specs"];
const CODE: &[&str] = &[
    "bash", "c", "cc", "cjs", "clj", "cpp", "cr", "cs", "cts", "dart", "erl", "exs", "go",
    "groovy", "hs", "java", "js", "jsx", "kt", "lua", "mjs", "mts", "php", "pl", "py", "r", "rb",
    "rs", "scala", "sh", "swift", "ts", "tsx", "zig",
];
const TEST_ONLY_EXTENSIONS: &[&str] = &["bats", "feature", "golden", "snap", "t"];
/// Whole names, and beginnings that end with a dot.
const CONFIGURATION: &[&str] = &[
    ".c8rc",
    ".c8rc.",
    ".coveragerc",
    ".mocharc",
    ".mocharc.",
    ".npmrc",
    ".nycrc",
    ".nycrc.",
    ".pytest.ini",
    ".rspec",
    ".taprc",
    "ava.config.",
    "bunfig.toml",
    "conftest.py",
    "cypress.config.",
    "jasmine.json",
    "jest.config.",
    "jest.setup.",
    "karma.conf.",
    "mocha.opts",
    "nextest.toml",
    "noxfile.py",
    "phpunit.",
    "playwright.config.",
    "pytest.ini",
    "pytest.py",
    "pytest.toml",
    "setuptests.",
    "sitecustomize.py",
    "tox.ini",
    "unittest.py",
    "usercustomize.py",
    "vitest.config.",
    "vitest.setup.",
    "vitest.workspace.",
];
const DEPENDENCY_LISTS: &[&str] = &[
    "build.gradle",
    "build.gradle.kts",
    "bun.lockb",
    "cargo.toml",
    "composer.json",
    "deno.json",
    "environment.yml",
    "gemfile",
    "go.mod",
    "go.sum",
    "go.work",
    "libs.versions.toml",
    "mix.exs",
    "npm-shrinkwrap.json",
    "package-lock.json",
    "package.json",
    "package.resolved",
    "packages.lock.json",
    "pipfile",
    "pnpm-lock.yaml",
    "pnpm-workspace.yaml",
    "pom.xml",
    "pubspec.yaml",
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
];
/// Words that mark a file which a check names as part of the check, and not as what it examines.
const CHECKING_WORDS: &[&str] = &[
    "check", "checks", "ci", "e2e", "expected", "golden", "lint", "runtests", "smoke", "spec",
    "test", "tests", "validate", "verify",
];
const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "source", "."];
const INTERPRETERS: &[&str] =
    &["bun", "deno", "lua", "node", "perl", "php", "python", "python3", "ruby", "tsx"];
/// These come before a command, and leave its status as it is.
const PREFIXES: &[&str] = &[
    "!", "do", "else", "env", "exec", "if", "npx", "poetry", "run", "sudo", "then", "time",
    "timeout", "uv", "{",
];
const MAX_SCRIPTS: usize = 50;

/// What one run protects.
#[derive(Clone)]
pub struct Rules {
    protect: Vec<Pattern>,
    unprotect: Vec<Pattern>,
    /// The check itself, and then the base's scripts that it runs.
    commands: Vec<String>,
}

impl Rules {
    pub fn new(request: &StartRun) -> Result<Self> {
        let patterns =
            |globs: &[String]| globs.iter().map(|glob| pattern(glob)).collect::<Result<_>>();
        Ok(Self {
            protect: patterns(&request.protect)?,
            unprotect: patterns(&request.unprotect)?,
            commands: Vec::from_iter(request.check.clone()),
        })
    }

    /// The files of the base that [`Self::learn`] wants, if they exist.
    pub fn scripts_to_read(&self) -> Vec<String> {
        let named =
            self.commands.iter().flat_map(|text| calls(text)).map(|call| call.script.to_owned());
        let plain = named.filter(|path| !path.starts_with('/') && !path.contains(".."));
        plain.take(MAX_SCRIPTS).chain(["package.json", "Makefile"].map(String::from)).collect()
    }

    /// Takes in the commands that the check runs by way of this file of the base.
    pub fn learn(&mut self, path: &str, text: &str) {
        let commands = match manifests::format_of(path) {
            Some(format) if self.uses(format) => manifests::test_commands(format, self, text),
            None if is_shell_script(path) && self.drives_tests(path, Some(text)) => text.to_owned(),
            _ => return,
        };
        self.commands.push(commands);
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.commands.iter().any(|text| text.contains(word))
    }

    /// Whether a command has this as a word of its own.
    pub fn has_word(&self, word: &str) -> bool {
        self.commands.iter().any(|text| words(text).any(|it| it == word))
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

    /// Whether the check relies on the file for its verdict. `text` is the base's.
    pub fn drives_tests(&self, path: &str, text: Option<&str>) -> bool {
        let is_it = |word: &str| {
            path == word || path.strip_suffix(word).is_some_and(|it| it.ends_with('/'))
        };
        let has_checking_name =
            name_words(path).iter().any(|word| CHECKING_WORDS.contains(&word.as_str()));
        let is_expectation =
            name_words(path).iter().any(|word| ["expected", "golden"].contains(&word.as_str()));
        let asserts = text.is_some_and(|text| {
            ["assert", "unittest", "pytest"].iter().any(|it| text.contains(it))
        });
        let Some((check, scripts)) = self.commands.split_first() else { return false };
        // A driver runs the source that it examines, so there only a name can tell.
        let in_script = scripts
            .iter()
            .flat_map(|text| calls(text))
            .any(|call| is_it(call.script) && has_checking_name && call.gives_verdict);
        let in_check = calls(check).into_iter().any(|call| {
            let is_bare =
                !call.has_arguments && text.is_some() && (is_shell_script(path) || asserts);
            is_it(call.script) && (has_checking_name || is_bare) && call.gives_verdict
        });
        in_script
            || in_check
            || (is_expectation && self.commands.iter().any(|it| words(it).any(is_it)))
    }
}

fn pattern(glob: &str) -> Result<Pattern> {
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

/// A pattern that matches a folder covers all that is in it.
fn matches_any(patterns: &[Pattern], path: &str) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let mut prefixes = path.match_indices('/').map(|(end, _)| &path[..end]).chain([path]);
    prefixes.any(|prefix| patterns.iter().any(|pattern| pattern.matches_with(prefix, options)))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn extension(path: &str) -> String {
    file_name(path).rsplit_once('.').map_or(String::new(), |(_, it)| it.to_ascii_lowercase())
}

/// The words of a file's name without its extension, in lower case. `FooTest.java` has `foo` and `test`.
fn name_words(path: &str) -> Vec<String> {
    let name = file_name(path);
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let mut words = vec![String::new()];
    let mut previous = ' ';
    for letter in stem.chars() {
        if !letter.is_alphanumeric() || (letter.is_uppercase() && !previous.is_uppercase()) {
            words.push(String::new());
        }
        if let Some(word) = words.last_mut().filter(|_| letter.is_alphanumeric()) {
            word.extend(letter.to_lowercase());
        }
        previous = letter;
    }
    words.retain(|word| !word.is_empty());
    words
}

pub fn is_test_file(path: &str) -> bool {
    let extension = extension(path);
    let words = name_words(path);
    let is_test = |word: Option<&String>| {
        word.is_some_and(|it| ["test", "tests", "runtests"].contains(&it.as_str()))
    };
    let is_spec = [".spec.", "_spec.rb", "_spec.lua", "_spec.cr", ".cy."]
        .iter()
        .any(|it| file_name(path).contains(it));
    TEST_ONLY_EXTENSIONS.contains(&extension.as_str())
        || match extension.as_str() {
            // In these the compiler decides what is a test, so a name that only looks like one is source.
            "go" => path.ends_with("_test.go"),
            "rs" => is_test(words.last()),
            other => {
                CODE.contains(&other)
                    && (is_test(words.first()) || is_test(words.last()) || is_spec)
            }
        }
}

/// Whether the file is a test, or code beside the tests, as opposed to their data.
pub fn is_test_code(path: &str) -> bool {
    is_test_file(path) || (is_in_test_folder(path) && CODE.contains(&extension(path).as_str()))
}

fn is_in_test_folder(path: &str) -> bool {
    path.rsplit('/').skip(1).map(str::to_ascii_lowercase).any(|folder| {
        TEST_FOLDERS.contains(&folder.as_str())
            || folder.ends_with(".tests")
            || (SPEC_FOLDERS.contains(&folder.as_str()) && CODE.contains(&extension(path).as_str()))
    })
}

pub fn is_configuration(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    let is_listed = |it: &&str| if it.ends_with('.') { name.starts_with(it) } else { name == *it };
    CONFIGURATION.iter().any(is_listed)
        || path.contains("node_modules/.bin/")
        || path.trim_end_matches(".toml").ends_with(".cargo/config")
}

/// Whether a change to the file calls for the set-up to run again.
pub fn lists_dependencies(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    let is_requirements = ["txt", "in"].contains(&extension(path).as_str())
        && (path.contains("requirements") || name.starts_with("constraints"));
    DEPENDENCY_LISTS.contains(&name.as_str())
        || is_requirements
        || ["csproj", "gemspec", "lock", "lockfile"].contains(&extension(path).as_str())
}

/// A new Rust file under `src` is named by a `mod` line of the source, which would not compile without it.
pub fn may_be_declared_module(path: &str) -> bool {
    extension(path) == "rs" && path.split('/').any(|folder| folder == "src")
}

pub fn is_shell_script(path: &str) -> bool {
    ["", "sh", "bash"].contains(&extension(path).as_str())
}

pub fn is_script(path: &str) -> bool {
    is_shell_script(path) || ["lua", "php", "pl"].contains(&extension(path).as_str())
}

/// A shell command that runs a file of the repository.
struct Call<'a> {
    script: &'a str,
    has_arguments: bool,
    /// Its status counts. Otherwise something else examines what it prints.
    gives_verdict: bool,
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|letter: char| letter.is_whitespace() || ";&|()<>\"'`".contains(letter));
    words
        .filter(|word| !word.is_empty())
        .map(|word| word.trim_start_matches('@').trim_start_matches("./"))
}

fn calls(text: &str) -> Vec<Call<'_>> {
    let pipelines =
        text.split(['\n', ';']).flat_map(|it| it.split("&&")).flat_map(|it| it.split("||"));
    pipelines.filter_map(call).collect()
}

fn call(pipeline: &str) -> Option<Call<'_>> {
    let mut stages = pipeline.split('|');
    let (command, redirections) = stages.next().map(|it| it.split_once('>').unwrap_or((it, "")))?;
    let is_option =
        |word: &&str| word.starts_with('-') || word.starts_with(|it: char| it.is_ascii_digit());
    let mut rest = words(command)
        .skip_while(|word| PREFIXES.contains(word) || word.contains('=') || is_option(word))
        .filter(|word| *word != "2");
    let program = rest.next()?;
    let script = match file_name(program) {
        // `-n` only reads a script, and after `-m` or `-c` comes no file.
        name if SHELLS.contains(&name) || INTERPRETERS.contains(&name) => rest
            .by_ref()
            .take_while(|word| !["-n", "-m", "-c", "--check"].contains(word))
            .find(|it| !is_option(it))?,
        _ if command.contains('/') => program,
        _ => return None,
    };
    let only_shows = |stage: &str| {
        words(stage).next().is_some_and(|it| ["cat", "head", "tail", "tee"].contains(&it))
    };
    let keeps_output =
        words(redirections).any(|it| !["1", "2", "/dev/null"].contains(&it) && !it.contains("log"));
    Some(Call {
        script,
        has_arguments: rest.next().is_some(),
        gives_verdict: name_words(script).iter().any(|it| it.starts_with("test"))
            || (!keeps_output && stages.all(only_shows)),
    })
}
