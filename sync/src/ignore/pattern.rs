//! One line of a `.gitignore`. The guest can add lines, so matching never takes more than the
//! pattern's length times the path's. A test compares the results with git's own.

#[derive(Clone, PartialEq)]
pub struct Pattern {
    pub is_negation: bool,
    only_folders: bool,
    /// Otherwise the pattern has one part, for a name at any depth.
    is_anchored: bool,
    parts: Vec<Part>,
}

/// What stands between two slashes.
#[derive(Clone, PartialEq)]
enum Part {
    AnyDepth,
    Name(Vec<Token>),
}

#[derive(Clone, PartialEq)]
enum Token {
    Byte(u8),
    OneOf(Box<[bool; 256]>),
    Star,
}

impl Pattern {
    /// `None` for a comment, an empty line, and a pattern that can match nothing.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = trim_spaces(line.strip_suffix(b"\r").unwrap_or(line));
        if line.is_empty() || line.starts_with(b"#") {
            return None;
        }
        let text = line.strip_prefix(b"!").unwrap_or(line);
        let is_negation = text.len() < line.len();
        let only_folders = text.ends_with(b"/");
        let text = text.strip_suffix(b"/").unwrap_or(text);
        let is_anchored = text.contains(&b'/');
        let tokens = tokenize(text.strip_prefix(b"/").unwrap_or(text))?;
        let part = |name: &[Token]| {
            let is_stars = name.len() > 1 && name.iter().all(|token| *token == Token::Star);
            if is_stars && is_anchored { Part::AnyDepth } else { Part::Name(name.to_vec()) }
        };
        let mut parts = Vec::from_iter(tokens.split(|token| *token == Token::Byte(b'/')).map(part));
        if parts.last() == Some(&Part::AnyDepth) {
            // `a/**` is what is inside `a`, and not `a` itself.
            parts.push(Part::Name(vec![Token::Star]));
        }
        Some(Self { is_negation, only_folders, is_anchored, parts })
    }

    /// `names` is a path, from the folder of the pattern's file.
    pub fn matches(&self, names: &[&[u8]], is_folder: bool) -> bool {
        let names = if self.is_anchored { names } else { &names[names.len().saturating_sub(1)..] };
        (is_folder || !self.only_folders) && Self::parts_match(&self.parts, names)
    }

    /// Whether the pattern names this folder on its way to something inside.
    pub fn passes_through(&self, names: &[&[u8]]) -> bool {
        let mut starts = (1..self.parts.len()).map(|length| &self.parts[..length]);
        starts.any(|start| start.last() != Some(&Part::AnyDepth) && Self::parts_match(start, names))
    }

    fn parts_match(parts: &[Part], names: &[&[u8]]) -> bool {
        let byte_matches = |token: &Token, byte: &u8| match token {
            Token::Byte(wanted) => Some(wanted == byte),
            Token::OneOf(set) => Some(set[usize::from(*byte)]),
            Token::Star => None,
        };
        let name_matches = |part: &Part, name: &&[u8]| match part {
            Part::Name(tokens) => Some(glob(tokens, name, &Token::Star, byte_matches)),
            Part::AnyDepth => None,
        };
        glob(parts, names, &Part::AnyDepth, name_matches)
    }
}

/// `matches` gives `None` for a `star`. A mismatch goes back only to the last star.
fn glob<T: PartialEq, I>(
    tokens: &[T],
    items: &[I],
    star: &T,
    matches: impl Fn(&T, &I) -> Option<bool>,
) -> bool {
    let mut token = 0;
    let mut item = 0;
    let mut retry = None;
    while item < items.len() {
        match tokens.get(token).map_or(Some(false), |token| matches(token, &items[item])) {
            None => {
                token += 1;
                retry = Some((token, item + 1));
            }
            Some(true) => {
                token += 1;
                item += 1;
            }
            Some(false) => {
                let Some(next) = retry else { return false };
                (token, item) = next;
                retry = Some((token, item + 1));
            }
        }
    }
    tokens[token..].iter().all(|token| token == star)
}

/// A space at the end counts only after a backslash.
fn trim_spaces(line: &[u8]) -> &[u8] {
    let length = line.iter().rposition(|byte| *byte != b' ').map_or(0, |last| last + 1);
    let backslashes = line[..length].iter().rev().take_while(|byte| **byte == b'\\').count();
    &line[..line.len().min(length + backslashes % 2)]
}

fn tokenize(mut text: &[u8]) -> Option<Vec<Token>> {
    let mut tokens = Vec::new();
    while let Some(byte) = text.split_off_first() {
        tokens.push(match byte {
            b'\\' => Token::Byte(*text.split_off_first()?),
            b'*' => Token::Star,
            b'?' => Token::OneOf(Box::new([true; 256])),
            b'[' => Token::OneOf(Box::new(read_set(&mut text)?)),
            byte => Token::Byte(*byte),
        });
    }
    Some(tokens)
}

/// Reads from after a `[` to after its `]`.
fn read_set(text: &mut &[u8]) -> Option<[bool; 256]> {
    let is_inverted = matches!(text.first()?, b'!' | b'^');
    *text = &text[usize::from(is_inverted)..];
    let mut set = [false; 256];
    let mut add = |is_member: &dyn Fn(&u8) -> bool| {
        (0..=u8::MAX).filter(is_member).for_each(|byte| set[usize::from(byte)] = true);
    };
    loop {
        if let Some(rest) = text.strip_prefix(b"[:")
            && let Some(end) = rest.iter().position(|byte| *byte == b']')
            && let Some(name) = rest[..end].strip_suffix(b":")
        {
            add(&class(name)?);
            *text = &rest[end + 1..];
        } else {
            let first = read_member(text)?;
            let mut last = first;
            if let [b'-', next, ..] = text
                && *next != b']'
            {
                *text = &text[1..];
                last = read_member(text)?.max(first);
            }
            add(&|byte| (first..=last).contains(byte));
        }
        if let Some(rest) = text.strip_prefix(b"]") {
            *text = rest;
            return Some(set.map(|is_member| is_member != is_inverted));
        }
    }
}

fn read_member(text: &mut &[u8]) -> Option<u8> {
    match text.split_off_first()? {
        b'\\' => text.split_off_first().copied(),
        byte => Some(*byte),
    }
}

fn class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => u8::is_ascii_whitespace,
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}
