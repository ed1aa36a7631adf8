//! The name and address that a person's commits carry.

use serde::{Deserialize, Serialize};

use crate::Name;

pub const MAX_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitIdentity {
    pub name: String,
    pub email: String,
}

/// The identities that come with a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitIdentities {
    /// The default for the whole machine. `None` where a run has set its own.
    pub owner: Option<GitIdentity>,
    /// The user who starts the process in another person's session. Holds for that process and its children.
    pub visitor: Option<(Name, GitIdentity)>,
}

impl GitIdentity {
    /// The identity as a section of a git configuration file.
    pub fn to_config(&self) -> String {
        format!("[user]\n\tname = {}\n\temail = {}\n", quote(&self.name), quote(&self.email))
    }
}

fn quote(value: &str) -> String {
    let one_line = value.replace(char::is_control, "");
    format!("\"{}\"", one_line.replace('\\', r"\\").replace('"', "\\\""))
}

/// Returns the name without the spaces around it, or says why git could not put the name on a commit.
pub fn parse_name(text: &str) -> Result<String, String> {
    let name = trim(text);
    if is_plain(name) && name.chars().any(char::is_alphanumeric) {
        return Ok(name.to_owned());
    }
    Err(format!(
        "a name is one line of up to {MAX_CHARS} characters, with a letter or a digit, and with no < or >"
    ))
}

/// Like [`parse_name`]. An address may be pasted with its angle brackets.
pub fn parse_email(text: &str) -> Result<String, String> {
    let text = trim(text);
    let email = text.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or(text);
    let parts = email.rsplit_once('@');
    let has_both_parts = parts.is_some_and(|(user, domain)| !user.is_empty() && !domain.is_empty());
    if has_both_parts && is_plain(email) && !email.contains(char::is_whitespace) {
        return Ok(email.to_owned());
    }
    Err("write an address like dev@example.com".to_owned())
}

fn trim(text: &str) -> &str {
    text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

fn is_plain(text: &str) -> bool {
    let is_special = |letter: char| letter.is_control() || "<>".contains(letter);
    text.chars().count() <= MAX_CHARS && !text.contains(is_special)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_spaces_are_dropped_and_what_would_break_a_commits_header_is_refused() {
        assert_eq!(parse_name("\u{feff} Zoë \"Z\" O'Test\r\n").unwrap(), "Zoë \"Z\" O'Test");
        assert_eq!(parse_email(" <Dev+x@Example.com>\n").unwrap(), "Dev+x@Example.com");
        for name in ["", " . ", "a\n[core]", "a <b>", "a\0", &"a".repeat(201)] {
            assert!(parse_name(name).is_err(), "{name:?}");
        }
        for email in ["", "dev", "@a.test", "dev@", "a b@a.test", "a@a.test>\nx"] {
            assert!(parse_email(email).is_err(), "{email:?}");
        }
    }
}
