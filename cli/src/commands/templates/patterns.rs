//! Patterns for the paths in a build's context, as `.dockerignore` and `COPY` have them. They differ from
//! git's: each pattern starts at the top of the context, and an exception works inside an ignored folder.

use anyhow::{Context, Result};
use paddock_protocol::text::quoted;

#[derive(Debug, PartialEq)]
enum Token {
    Character(char),
    /// `?`, or a list of ranges in brackets.
    Class {
        is_negated: bool,
        ranges: Vec<(char, char)>,
    },
    /// `*`
    Name,
    /// `**/`
    Folders,
    /// `**`
    Anything,
}

pub struct Pattern(Vec<Token>);

impl Pattern {
    /// As in Docker, `..` never leads out of the context.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parts = Vec::new();
        for part in text.split('/') {
            match part {
                "" | "." => {}
                ".." => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        let tokens = tokenize(&parts.join("/"));
        tokens.map(Self).with_context(|| format!("{} is not a valid pattern", quoted(text)))
    }

    pub fn is_top(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the pattern matches the path, or a folder above the path.
    pub fn covers(&self, path: &str) -> bool {
        let folders = path.match_indices('/').map(|(end, _)| &path[..end]);
        self.is_top() || folders.chain([path]).any(|path| self.matches(path))
    }

    pub fn matches(&self, path: &str) -> bool {
        self.states_after(path)[self.0.len()]
    }

    pub fn may_match_inside(&self, folder: &str) -> bool {
        self.states_after(&format!("{folder}/")).contains(&true)
    }

    /// For each token, and for the end, whether reading `text` can lead there.
    fn states_after(&self, text: &str) -> Vec<bool> {
        let mut states = vec![false; self.0.len() + 1];
        self.enter(&mut states, 0);
        for character in text.chars() {
            let mut next = vec![false; states.len()];
            for (index, token) in self.0.iter().enumerate().filter(|(index, _)| states[*index]) {
                let is_in_name = character != '/';
                match token {
                    Token::Character(own) if *own == character => self.enter(&mut next, index + 1),
                    Token::Class { is_negated, ranges } if is_in_name => {
                        let has =
                            |(first, last): &(char, char)| (*first..=*last).contains(&character);
                        if ranges.iter().any(has) != *is_negated {
                            self.enter(&mut next, index + 1);
                        }
                    }
                    Token::Folders if is_in_name => next[index] = true,
                    Token::Name if is_in_name => self.enter(&mut next, index),
                    Token::Folders | Token::Anything => self.enter(&mut next, index),
                    _ => {}
                }
            }
            states = next;
        }
        states
    }

    /// A wildcard may match nothing, so whatever reaches a wildcard also reaches the next token.
    fn enter(&self, states: &mut [bool], index: usize) {
        let is_wild =
            |token: &&Token| matches!(token, Token::Name | Token::Folders | Token::Anything);
        let wildcards = self.0[index..].iter().take_while(is_wild).count();
        states[index..=index + wildcards].fill(true);
    }
}

fn tokenize(text: &str) -> Option<Vec<Token>> {
    let mut characters = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(character) = characters.next() {
        tokens.push(match character {
            '*' if characters.next_if_eq(&'*').is_none() => Token::Name,
            '*' if characters.next_if_eq(&'/').is_some() => Token::Folders,
            '*' => Token::Anything,
            '?' => Token::Class { is_negated: true, ranges: Vec::new() },
            '[' => {
                let is_negated = characters.next_if_eq(&'^').is_some();
                let mut ranges = Vec::new();
                while characters.next_if_eq(&']').is_none() {
                    characters.next_if_eq(&'\\');
                    let first = characters.next()?;
                    let last =
                        characters.next_if_eq(&'-').map_or(Some(first), |_| characters.next())?;
                    ranges.push((first, last));
                }
                Token::Class { is_negated, ranges }
            }
            '\\' => Token::Character(characters.next()?),
            other => Token::Character(other),
        });
    }
    Some(tokens)
}

/// The lines of a `.dockerignore`. The last line that covers a path decides.
#[derive(Default)]
pub struct IgnoreRules(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    is_exception: bool,
}

impl IgnoreRules {
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for line in text.lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let pattern = Pattern::parse(line.strip_prefix('!').unwrap_or(line).trim())?;
            if !pattern.is_top() {
                rules.push(Rule { pattern, is_exception: line.starts_with('!') });
            }
        }
        Ok(Self(rules))
    }

    pub fn ignores(&self, path: &str) -> bool {
        self.0.iter().rfind(|rule| rule.pattern.covers(path)).is_some_and(|rule| !rule.is_exception)
    }

    pub fn may_except_inside(&self, folder: &str) -> bool {
        self.0.iter().any(|rule| rule.is_exception && rule.pattern.may_match_inside(folder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_mean_what_they_mean_to_docker() {
        for (rules, ignored, kept) in [
            ("*.env", "a.env .env b.env/x", "sub/a.env a.envy"),
            ("**/*.env", "a.env a/b/.env", "env a/b.envy"),
            ("**/key", "key a/key a/key/x", "monkey a/monkey"),
            ("**.pem", "a.pem a/b.pem", "apem"),
            ("a/**/z", "a/z a/b/c/z", "a/bz z"),
            ("a/**", "a/b a/b/c", "a ab"),
            ("  /build/ \n./out\nx/../dist", "build build/a out dist", "sub/build x"),
            ("*/t?p", "a/tmp", "tmp a/b/tmp a/t/p"),
            ("[a-cx]1\n[^a]2\n\\*3", "b1 x1 b2 *3", "d1 a2 a3"),
            ("# a\n\n.\n!", "", "a #"),
            ("*\n!src\nsrc/key", ".git a/b src/key", "src src/a"),
            ("docs\n! docs/a.md", "docs docs/b.md", "docs/a.md"),
            ("!a\na", "a", ""),
        ] {
            let parsed = IgnoreRules::parse(rules).unwrap();
            for (paths, expected) in [(ignored, true), (kept, false)] {
                for path in paths.split_whitespace() {
                    assert_eq!(parsed.ignores(path), expected, "{rules:?}: {path}");
                }
            }
        }
        assert!(IgnoreRules::parse("secret[").is_err());
    }

    #[test]
    fn an_ignored_folder_is_entered_only_for_an_exception() {
        let rules = IgnoreRules::parse("*\n!a/*/c").unwrap();
        assert!(rules.may_except_inside("a") && rules.may_except_inside("a/b"));
        assert!(!rules.may_except_inside("ab") && !rules.may_except_inside("a/b/d"));
    }
}
