//! What a path's name says: whether the file holds tests, configures them, or lists dependencies.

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
    // Folders with these names would take the place of Python's own test runners.
    "pytest",
    "unittest",
];
/// A specification may be source, so only code counts in these folders.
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

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn extension(path: &str) -> String {
    file_name(path).rsplit_once('.').map_or(String::new(), |(_, it)| it.to_ascii_lowercase())
}

/// The words of a file's name without its extension, in lower case. `FooTest.java` has `foo` and `test`.
pub fn name_words(path: &str) -> Vec<String> {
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
            // In Go and Rust the compiler decides what is a test, so a file that is only named like a test is
            // source.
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

pub fn is_in_test_folder(path: &str) -> bool {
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

/// A new Rust file under `src` is named by a `mod` line of the source, which would not compile without the
/// file.
pub fn may_be_declared_module(path: &str) -> bool {
    extension(path) == "rs" && path.split('/').any(|folder| folder == "src")
}

pub fn is_shell_script(path: &str) -> bool {
    ["", "sh", "bash"].contains(&extension(path).as_str())
}

pub fn is_script(path: &str) -> bool {
    is_shell_script(path) || ["lua", "php", "pl"].contains(&extension(path).as_str())
}
