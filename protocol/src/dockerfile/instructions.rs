//! Splits a Dockerfile into instructions, by the rules of Docker's parser.

use std::fmt;

pub struct Parsed<'a> {
    /// The image that a `# syntax=` line names.
    pub syntax: Option<&'a str>,
    /// The character that continues a line.
    pub escape: char,
    pub instructions: Vec<Instruction>,
}

pub struct Instruction {
    /// Where the instruction starts, from 1.
    pub line: usize,
    /// In capitals.
    pub keyword: String,
    /// As written, each with its `--`.
    pub flags: Vec<String>,
    pub arguments: String,
    /// The lines of every heredoc, with their terminators.
    pub heredocs: String,
}

impl Instruction {
    /// Removes a flag, and returns its value.
    pub fn take_flag(&mut self, name: &str) -> Option<String> {
        let position = self.flags.iter().position(|flag| flag.split('=').next() == Some(name))?;
        let flag = self.flags.remove(position);
        Some(flag.split_once('=').map_or("", |(_, value)| value).to_owned())
    }

    /// The arguments, if they are written as a JSON list.
    pub fn json_arguments(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.arguments).ok()
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.keyword)?;
        self.flags.iter().try_for_each(|flag| write!(f, "{flag} "))?;
        write!(f, "{}\n{}", self.arguments, self.heredocs)
    }
}

pub fn parse(text: &str) -> Result<Parsed<'_>, String> {
    let lines: Vec<&str> = text.trim_start_matches('\u{feff}').lines().collect();
    let mut parsed = Parsed { syntax: None, escape: '\\', instructions: Vec::new() };
    for (name, value) in lines.iter().map_while(|line| directive(line)) {
        match name.as_str() {
            "syntax" => parsed.syntax = Some(value),
            "escape" if value == "`" => parsed.escape = '`',
            _ => {}
        }
    }
    let mut rest = &lines[..];
    while let Some(start) = rest.iter().position(|line| !is_blank_or_comment(line)) {
        rest = &rest[start..];
        let line = lines.len() - rest.len() + 1;
        let joined = join_continued(&mut rest, parsed.escape);
        let (keyword, mut arguments) = first_word(&joined);
        let mut flags = Vec::new();
        while arguments.starts_with("--") {
            let (flag, after) = first_word(arguments);
            flags.push(flag.to_owned());
            arguments = after;
        }
        let mut instruction = Instruction {
            line,
            keyword: keyword.to_ascii_uppercase(),
            flags,
            arguments: arguments.trim_end().to_owned(),
            heredocs: String::new(),
        };
        if ["ADD", "COPY", "ONBUILD", "RUN"].contains(&instruction.keyword.as_str()) {
            take_heredocs(&mut instruction, &mut rest)?;
        }
        parsed.instructions.push(instruction);
    }
    Ok(parsed)
}

fn directive(line: &str) -> Option<(String, &str)> {
    let (name, value) = line.trim().strip_prefix('#')?.split_once('=')?;
    let name = name.trim().to_ascii_lowercase();
    ["check", "escape", "syntax"].contains(&name.as_str()).then_some((name, value.trim()))
}

fn is_blank_or_comment(line: &str) -> bool {
    matches!(line.trim_start().chars().next(), None | Some('#'))
}

fn join_continued(lines: &mut &[&str], escape: char) -> String {
    let mut joined = String::new();
    while let Some(line) = lines.split_off_first() {
        match line.trim_end().strip_suffix(escape) {
            _ if is_blank_or_comment(line) => {}
            Some(start) => joined.push_str(start),
            None => return joined + line,
        }
    }
    joined
}

/// Also joins `<< EOF` into `<<EOF`, which is the only form that Buildah knows.
fn take_heredocs(instruction: &mut Instruction, lines: &mut &[&str]) -> Result<(), String> {
    let arguments = instruction.arguments.clone();
    let mut rest = arguments.as_str();
    let mut kept = String::new();
    while !rest.is_empty() {
        let (word, after) = first_word(rest);
        let mut written = &rest[..rest.len() - after.len()];
        rest = after;
        let marker = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
        if let Some(marker) = marker.filter(|marker| !marker.contains('<')) {
            let strips_tabs = marker.starts_with('-');
            let attached = marker.strip_prefix('-').unwrap_or(marker);
            let name = if attached.is_empty() { first_word(rest).0 } else { attached };
            let name = name.replace(['"', '\''], "");
            let is_end = |line: &&str| match strips_tabs {
                true => line.trim_start_matches('\t') == name,
                false => *line == name,
            };
            match lines.iter().position(is_end).filter(|_| !name.is_empty()) {
                Some(end) => {
                    let body = lines.split_off(..=end).unwrap_or_default();
                    instruction.heredocs += &(body.join("\n") + "\n");
                    written = if attached.is_empty() { word } else { written };
                }
                // This is a shift, as in `$((1 << 4))`.
                None if attached.is_empty() => {}
                None => return Err(format!("line {}: the heredoc has no end", instruction.line)),
            }
        }
        kept.push_str(written);
    }
    instruction.arguments = kept;
    Ok(())
}

/// The first word with its quotes, and the text from the next word on.
fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    let mut quote = None;
    let mut characters = text.char_indices();
    while let Some((position, character)) = characters.next() {
        match (quote, character) {
            (None | Some('"'), '\\') => drop(characters.next()),
            (None, '"' | '\'') => quote = Some(character),
            (None, _) if character.is_whitespace() => {
                return (&text[..position], text[position..].trim_start());
            }
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
    }
    (text, "")
}

pub fn words(mut text: &str) -> Vec<&str> {
    let next = || {
        let (word, rest) = first_word(text);
        text = rest;
        Some(word).filter(|word| !word.is_empty())
    };
    std::iter::from_fn(next).collect()
}
