//! Paths, and patterns for them.
//!
//! Servers disagree on what a path means: whether `%2F` and `\` separate, what `;` does, and how
//! often to decode. A guest would use the difference, so a path must match when it is read either way.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode;

use crate::text::quoted;

const MAX_PATTERN_BYTES: usize = 512;
/// Matching costs the product of the two lengths, and the guest chooses one.
const MAX_PATH_BYTES: usize = 4096;

pub type Segments = Vec<Vec<u8>>;

/// `*` stands for anything within a segment, and `**` for any number of segments.
#[derive(Clone, Debug, PartialEq, Eq, utoipa::ToSchema)]
#[schema(value_type = String, example = "/v2/acme/**")]
pub struct PathPattern(Box<(String, [Segments; 2])>);

impl PathPattern {
    /// The pattern for just this path, which a guest chose. `None` if the pattern would be a
    /// wildcard.
    pub(super) fn exactly(path: &str, readings: &[Segments; 2]) -> Option<Self> {
        let path = resolve(path);
        let has_wildcard = readings.iter().flatten().flatten().any(|byte| *byte == b'*');
        let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic()) && !has_wildcard;
        path.parse().ok().filter(|pattern: &Self| is_plain && pattern.matches(readings))
    }

    /// Each reading of the path must match the same reading of the pattern.
    pub fn matches(&self, readings: &[Segments; 2]) -> bool {
        let is_any = |part: &Vec<u8>| part == b"**";
        (self.0.1.iter().zip(readings)).all(|(pattern, path)| {
            wildcard(pattern, path, is_any, |part, segment| glob(part, segment))
        })
    }

    /// Whether any server could read the path as one that matches. For a rule that holds a request back.
    pub(super) fn may_match(&self, readings: Option<&[Segments; 2]>) -> bool {
        let Some(readings) = readings else { return true };
        let is_any = |part: &Vec<u8>| part == b"**";
        let fits = |part: &Vec<u8>, segment: &Vec<u8>| {
            glob(&part.to_ascii_lowercase(), &segment.to_ascii_lowercase())
        };
        self.0
            .1
            .iter()
            .any(|pattern| readings.iter().any(|path| wildcard(pattern, path, is_any, fits)))
    }

    pub(super) fn literal_length(&self) -> usize {
        literal_length(self.0.0.trim_end_matches(['/', '*']))
    }

    /// Release 0.1.0 refuses a pattern with two readings, and takes an empty list for any path.
    pub(super) fn as_of_first_release(&self) -> Self {
        let [strict, loose] = &self.0.1;
        if strict == loose {
            return self.clone();
        }
        const NOWHERE: &str = "needs-an-upgraded-host";
        Self(Box::new((format!("/{NOWHERE}"), [vec![NOWHERE.into()], vec![NOWHERE.into()]])))
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let fault = if !text.starts_with('/') {
            "it must start with /"
        } else if text.contains(['?', '#']) {
            "a rule does not look at the query"
        } else if text.len() > MAX_PATTERN_BYTES || text.contains(char::is_control) {
            "it is too long, or holds control characters"
        } else {
            match readings(text) {
                Some(readings) => return Ok(Self(Box::new((text.to_owned(), readings)))),
                None => "it has an encoded `..` or control character, which matches no request",
            }
        };
        Err(format!("{} is not a valid path: {fault}", quoted(text)))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

crate::serde_as_text!(PathPattern);

/// The strictest and the loosest reading of a path. `None` matches nothing.
pub fn readings(path: &str) -> Option<[Segments; 2]> {
    if !path.starts_with('/') || path.len() > MAX_PATH_BYTES {
        return None;
    }
    let decode = |bytes: &[u8]| percent_decode(bytes).collect::<Vec<u8>>();
    let strict = without_dots(path.split('/').map(|segment| decode(segment.as_bytes())));
    let decoded = decode(&decode(&decode(resolve(path).as_bytes())));
    if decoded.iter().any(u8::is_ascii_control) {
        return None;
    }
    let loose = decoded.split(|byte| matches!(byte, b'/' | b'\\'));
    let loose = loose
        .map(|segment| segment.split(|byte| *byte == b';').next().unwrap_or_default().to_vec());
    // What a hidden `..` removes depends on which of the separators around it a server sees.
    let loose: Segments = loose.collect();
    loose.iter().all(|segment| segment != b"..").then(|| [strict, without_dots(loose.into_iter())])
}

fn without_dots(segments: impl Iterator<Item = Vec<u8>>) -> Segments {
    let mut kept = Vec::new();
    for segment in segments {
        match &segment[..] {
            b"" | b"." => {}
            b".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    kept
}

/// The path as it is sent on: the same bytes, unless it has `.` or `..` segments. A server that
/// left those segments in would see another path than the one that was matched.
pub fn resolve(path: &str) -> String {
    let dots = |segment: &str| match &percent_decode(segment.as_bytes()).collect::<Vec<u8>>()[..] {
        b"." => 1,
        b".." => 2,
        _ => 0,
    };
    if path.split('/').all(|segment| dots(segment) == 0) {
        return path.to_owned();
    }
    let mut kept = Vec::new();
    for segment in path.split('/').filter(|segment| !segment.is_empty()) {
        match dots(segment) {
            0 => kept.push(segment),
            1 => {}
            _ => drop(kept.pop()),
        }
    }
    let ends_in_slash = !kept.is_empty()
        && path.rsplit('/').next().is_some_and(|last| last.is_empty() || dots(last) > 0);
    format!("/{}{}", kept.join("/"), if ends_in_slash { "/" } else { "" })
}

/// Orders patterns that match the same text. The pattern that spells out more of the text is the narrower.
pub(super) fn literal_length(pattern: &str) -> usize {
    pattern.trim().bytes().filter(|byte| *byte != b'*').count()
}

/// `*` stands for any bytes.
pub fn glob(pattern: &[u8], text: &[u8]) -> bool {
    wildcard(pattern, text, |byte| *byte == b'*', |expected, byte| expected == byte)
}

/// Only the latest wildcard is ever retried, so no input makes this exponential.
fn wildcard<T>(
    pattern: &[T],
    items: &[T],
    is_any: impl Fn(&T) -> bool,
    fits: impl Fn(&T, &T) -> bool,
) -> bool {
    let mut at = 0;
    let mut item = 0;
    let mut retry = None;
    while item < items.len() {
        match (pattern.get(at), retry) {
            (Some(part), _) if is_any(part) => {
                at += 1;
                retry = Some((at, item));
            }
            (Some(part), _) if fits(part, &items[item]) => {
                at += 1;
                item += 1;
            }
            // The wildcard takes one more item.
            (_, Some((after_wildcard, matched_until))) => {
                at = after_wildcard;
                item = matched_until + 1;
                retry = Some((at, item));
            }
            (_, None) => return false,
        }
    }
    pattern[at..].iter().all(is_any)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    fn matches(pattern: &str, path: &str) -> bool {
        readings(path).is_some_and(|path| pattern.parse::<PathPattern>().unwrap().matches(&path))
    }

    #[test]
    fn no_spelling_leads_out_of_a_prefix() {
        for path in ["/a", "/a/", "//a//x", "/%61/x", "/b/../a/x", "/a/@scope%2Fname", "/a/x;v=1"] {
            assert!(matches("/a/**", path), "{path}");
        }
        for path in [
            "/ab",
            "/A/x",
            "/a/../b",
            "/a/%2e%2E/b",
            "/a/..%2Fb",
            "/a/..%5cb",
            "/a/..;/b",
            "/a/%252e%252e/b",
            "/a%2Fx",
            "/b%2F..%2Fa/x",
            "/a/x%00",
            "/a/x%5Cy%5Cz/..%2F..%2Fb",
            "a/x",
            "/a/x%2Fy/../..%2Fb",
        ] {
            assert!(!matches("/a/**", path), "{path}");
        }
        assert!(
            matches("/a/*/c", "/a/b/c")
                && !matches("/a/*/c", "/a/b/b/c")
                && !matches("/a/*/c", "/a/b%2Fb/c")
        );
    }

    fn slow_glob(pattern: &[u8], text: &[u8]) -> bool {
        match pattern.split_first() {
            None => text.is_empty(),
            Some((b'*', rest)) => (0..=text.len()).any(|skip| slow_glob(rest, &text[skip..])),
            Some((byte, rest)) => text.first() == Some(byte) && slow_glob(rest, &text[1..]),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn globs_agree_with_trying_everything(pattern in "[ab*]{0,6}", text in "[ab]{0,8}") {
            let pattern = pattern.as_bytes();
            let text = text.as_bytes();
            prop_assert_eq!(glob(pattern, text), slow_glob(pattern, text));
        }

        #[test]
        fn what_is_sent_on_is_under_the_prefix_for_a_url_parser_too(
            parts in prop::collection::vec(select(vec!["/a", "/a", "/b", "/", "/.", "/..", "/%2e%2e", "%2F", "%2F..", "\\.."]), 1..7),
        ) {
            let path = parts.concat();
            if matches("/a/**", &path) {
                let sent = resolve(&path).replace("%2F", "/").replace("//", "/").replace("//", "/");
                let url = url::Url::parse(&format!("http://x{sent}")).unwrap();
                prop_assert_eq!(url.path().split('/').find(|segment| !segment.is_empty()), Some("a"), "{}", path);
            }
        }
    }
}
