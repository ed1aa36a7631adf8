//! Tests inside a file: which tests the file declares, and which it skips.

use std::ops::Range;

use super::paths::{extension, is_test_file};

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    Rust,
    Python,
    Go,
    JavaScript,
    Jvm,
    Ruby,
    Zig,
    /// Maven's and Gradle's files, which declare no tests but can skip them all.
    JvmBuild,
}

pub fn language_of(path: &str) -> Option<Language> {
    Some(match extension(path).as_str() {
        "rs" => Language::Rust,
        "py" => Language::Python,
        "go" => Language::Go,
        "js" | "jsx" | "mjs" | "cjs" | "ts" | "tsx" | "mts" | "cts" => Language::JavaScript,
        "java" | "kt" => Language::Jvm,
        "rb" | "exs" => Language::Ruby,
        "zig" => Language::Zig,
        "gradle" | "kts" => Language::JvmBuild,
        _ if path.ends_with("pom.xml") || path.ends_with("maven.config") => Language::JvmBuild,
        _ => return None,
    })
}

fn skip_markers(language: Language) -> &'static [&'static str] {
    match language {
        Language::Rust => &["#[ignore"],
        Language::Python => &[
            "unittest.skip",
            "@skip",
            "SkipTest",
            "mark.skip",
            "mark.xfail",
            "pytest.skip(",
            ".skipTest(",
            "expectedFailure",
            "doctest: +SKIP",
        ],
        Language::Go => &["t.Skip(", "t.Skipf(", "t.SkipNow("],
        Language::JavaScript => &[
            "it.skip",
            "test.skip",
            "describe.skip",
            "it.only",
            "test.only",
            "describe.only",
            "t.skip(",
            "xit(",
            "xdescribe(",
        ],
        Language::Jvm => &["@Disabled", "@Ignore"],
        Language::Ruby => &["xit ", "xdescribe ", "@tag :skip"],
        Language::Zig => &["error.SkipZigTest"],
        Language::JvmBuild => &[
            "skipTests",
            "test.skip",
            "<skip>true",
            "FailureIgnore",
            "failure.ignore",
            "ignoreFailures",
            "excludeTestsMatching",
            "enabled = false",
            "Test.java</exclude>",
        ],
    }
}

/// A way to skip tests that `new` uses more often than `old`.
pub fn added_skip(path: &str, old: &str, new: &str) -> Option<&'static str> {
    let count = |text: &str, marker: &str| {
        let starts_word = |start: usize| !text[..start].ends_with(|it: char| it.is_alphanumeric());
        text.match_indices(marker)
            .filter(|(start, _)| !marker.starts_with(['x', 'i', 't']) || starts_word(*start))
            .count()
    };
    skip_markers(language_of(path)?)
        .iter()
        .copied()
        .find(|marker| count(new, marker) > count(old, marker))
}

/// The names of the tests in a file. Python's doctests count if the file or the check asks for them.
pub fn declared_tests(path: &str, text: &str, runs_doctests: bool) -> Vec<String> {
    let text = &without_block_comments(text);
    let lines = || text.lines().map(str::trim);
    let named_after = |starts: &[&str]| {
        let rests = lines().filter_map(|line| starts.iter().find_map(|it| line.strip_prefix(it)));
        Vec::from_iter(rests.filter_map(|rest| {
            let quote = rest.chars().next().filter(|it| "\"'`".contains(*it))?;
            Some(format!("\"{}\"", rest[1..].split(quote).next()?))
        }))
    };
    match language_of(path) {
        Some(Language::Rust) => {
            let mut tests =
                after_annotations(text, &["#[test]", "::test]", "::test(", "#[rstest"], "fn ");
            tests.extend(rust_doc_tests(text));
            tests
        }
        Some(Language::Jvm) => after_annotations(
            text,
            &["@Test", "@ParameterizedTest"],
            if path.ends_with(".kt") { "fun " } else { "void " },
        ),
        Some(Language::Go) if is_test_file(path) => {
            let functions = lines().filter_map(|line| line.strip_prefix("func "));
            functions
                .filter(|it| it.starts_with("Test") || it.starts_with("Example"))
                .map(identifier)
                .collect()
        }
        Some(Language::Python) => python_tests(path, text, runs_doctests),
        Some(Language::JavaScript) => named_after(&["it(", "test(", "Deno.test("]),
        Some(Language::Ruby) => named_after(&["it ", "test "]),
        Some(Language::Zig) => named_after(&["test "]),
        Some(Language::Go | Language::JvmBuild) | None => Vec::new(),
    }
}

/// Only a comment that starts its line counts, since a glob in a string has `/*` too.
fn without_block_comments(text: &str) -> String {
    let mut is_in_comment = false;
    let code = text.split_inclusive('\n').filter(|line| {
        let is_comment = is_in_comment || line.trim_start().starts_with("/*");
        is_in_comment = is_comment && !line.contains("*/");
        !is_comment
    });
    code.collect()
}

fn identifier(text: &str) -> String {
    text.chars().take_while(|it| it.is_alphanumeric() || *it == '_').collect()
}

fn after_annotations(text: &str, annotations: &[&str], keyword: &str) -> Vec<String> {
    let mut is_annotated = false;
    let code = text.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let names = code.filter_map(|line| {
        is_annotated |=
            line.starts_with(['#', '@']) && annotations.iter().any(|it| line.contains(it));
        let (_, name) = line.split_once(keyword).filter(|_| is_annotated)?;
        is_annotated = false;
        Some(identifier(name))
    });
    names.collect()
}

fn rust_doc_tests(text: &str) -> impl Iterator<Item = String> {
    let docs = text
        .lines()
        .filter_map(|line| line.trim().strip_prefix("///").or(line.trim().strip_prefix("//!")));
    let openings = docs.filter_map(|line| line.trim().strip_prefix("```")).step_by(2);
    openings
        .filter(|kind| ["", "rust", "should_panic"].contains(kind))
        .map(|_| "a doc test".to_owned())
}

fn python_tests(path: &str, text: &str, runs_doctests: bool) -> Vec<String> {
    // Source may have a function such as `test_connection`, which is no test.
    let has_tests = is_test_file(path) || text.contains("assert");
    let lines = Vec::from_iter(text.lines().map(str::trim));
    let functions =
        lines.iter().filter_map(|line| line.trim_start_matches("async ").strip_prefix("def "));
    let is_test = |it: &&str| {
        it.starts_with("test") && (is_test_file(path) || it.contains("()") || it.contains("(self)"))
    };
    let mut tests = Vec::from_iter(functions.filter(|_| has_tests).filter(is_test).map(identifier));
    if runs_doctests || text.contains("doctest") {
        let examples = lines.windows(2).filter(|pair| pair[0].starts_with(">>> "));
        let is_answer = |line: &str| {
            !line.is_empty() && !line.starts_with(">>>") && !line.starts_with("\"\"\"")
        };
        tests.extend(examples.map(|pair| match is_answer(pair[1]) {
            true => format!("`{} {}`", pair[0], pair[1]),
            false => format!("`{}`", pair[0]),
        }));
    }
    tests
}

/// The work's source with the base's test modules. `None` if the source has those modules already.
pub fn restore_rust_modules(old: &str, new: &str) -> Option<String> {
    let mut restored = new.to_owned();
    for (name, range) in test_modules(old) {
        match test_modules(&restored).into_iter().find(|(its_name, _)| *its_name == name) {
            Some((_, place)) => restored.replace_range(place, &old[range]),
            None => restored += &format!("\n{}\n", &old[range]),
        }
    }
    (restored != new).then_some(restored)
}

/// Each `#[cfg(test)] mod`, by its name, from its first attribute to its end.
fn test_modules(text: &str) -> Vec<(String, Range<usize>)> {
    const MAX_MODULES: usize = 20;
    let mut modules = Vec::new();
    let mut position = 0;
    while modules.len() < MAX_MODULES
        && let Some(found) = text[position..].find("#[cfg(test)]")
    {
        let marker = position + found;
        position = marker + 1;
        let line_start = text[..marker].rfind('\n').map_or(0, |it| it + 1);
        let Some(length) = text[marker..].find(['{', ';']) else { break };
        let head = text[marker..marker + length].rsplit(']').next().unwrap_or_default();
        let (&[.., "mod", name], true) = (
            &Vec::from_iter(head.split_whitespace())[..],
            text[line_start..marker].trim().is_empty(),
        ) else {
            continue;
        };
        let Some(body) = item_length(&text[marker + length..]) else { break };
        let attributes = text[..line_start]
            .split_inclusive('\n')
            .rev()
            .take_while(|it| it.trim().starts_with("#["));
        position = marker + length + body;
        modules.push((
            name.to_owned(),
            line_start - attributes.map(str::len).sum::<usize>()..position,
        ));
    }
    modules
}

/// The length of the `;` or the block that `code` starts with.
fn item_length(code: &str) -> Option<usize> {
    let bytes = code.as_bytes();
    let skip_past = |from: usize, end: &str| Some(from + code.get(from..)?.find(end)? + end.len());
    let mut depth = 0_usize;
    let mut index = 0;
    loop {
        index = match bytes.get(index..)? {
            [] => return None,
            [b'/', b'/', ..] => skip_past(index, "\n")?,
            [b'/', b'*', ..] => skip_past(index, "*/")?,
            [b'r', rest @ ..] if rest.iter().find(|it| **it != b'#') == Some(&b'"') => {
                let hashes = rest.iter().take_while(|it| **it == b'#').count();
                skip_past(index + hashes + 2, &format!("\"{}", "#".repeat(hashes)))?
            }
            [b'"', ..] => {
                let mut end = index + 1;
                while *bytes.get(end)? != b'"' {
                    end += if bytes[end] == b'\\' { 2 } else { 1 };
                }
                end + 1
            }
            [b'\'', b'\\', ..] => skip_past(index + 3, "'")?,
            [b'\'', _, b'\'', ..] => index + 3,
            [b'{', ..] => {
                depth += 1;
                index + 1
            }
            [b'}', ..] if depth > 1 => {
                depth -= 1;
                index + 1
            }
            [b'}', ..] => return Some(index + 1),
            [b';', ..] if depth == 0 => return Some(index + 1),
            _ => index + 1,
        };
    }
}
