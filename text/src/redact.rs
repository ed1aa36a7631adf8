//! Keeps signed URLs and credentials out of the audit trail.

const MAX_CHARACTERS: usize = 1024;
/// Each word counts anywhere in a parameter's name.
const SENSITIVE: &[&str] = &[
    "auth",
    "code",
    "credential",
    "hmac",
    "jwt",
    "key",
    "pass",
    "policy",
    "pwd",
    "secret",
    "session",
    "sig",
    "token",
];
/// A value this long is more likely a token than something that a reader needs.
const LONG_VALUE: usize = 32;

pub fn redacted(path: &str, query: Option<&str>) -> String {
    let hide = |pair: &str| match pair.split_once('=') {
        Some((name, value)) => {
            let lower =
                percent_encoding::percent_decode_str(name).decode_utf8_lossy().to_ascii_lowercase();
            let is_sensitive =
                value.len() >= LONG_VALUE || SENSITIVE.iter().any(|word| lower.contains(word));
            format!("{name}={}", if is_sensitive { "REDACTED" } else { value })
        }
        None if pair.len() >= LONG_VALUE => "REDACTED".to_owned(),
        None => pair.to_owned(),
    };
    let query =
        query.map(|query| format!("?{}", query.split('&').map(hide).collect::<Vec<_>>().join("&")));
    path.chars().chain(query.unwrap_or_default().chars()).take(MAX_CHARACTERS).collect()
}

/// Applies [`redacted`] to each URL in a command, and hides each URL's login too.
pub fn redacted_urls(command: &str) -> String {
    let hide = |word: &str| {
        let Some((before, url)) = word.split_once("://") else { return word.to_owned() };
        let (url, after) = url.split_at(url.find(is_delimiter).unwrap_or(url.len()));
        let (place, query) =
            url.split_once('?').map_or((url, None), |(place, query)| (place, Some(query)));
        let host_end = place.find('/').unwrap_or(place.len());
        let place = place[..host_end]
            .rfind('@')
            .map_or(place.to_owned(), |at| format!("REDACTED{}", &place[at..]));
        format!("{before}://{}{after}", redacted(&place, query))
    };
    command.split_inclusive(is_delimiter).map(hide).collect()
}

fn is_delimiter(c: char) -> bool {
    c.is_whitespace() || c == '"' || c == '\''
}

#[cfg(test)]
mod tests {

    #[test]
    fn a_command_keeps_all_but_the_credentials_in_its_urls() {
        assert_eq!(
            super::redacted_urls(
                "git clone 'https://me:pw@a.test/r?token=t&x=1' a@b; curl http://b.test/@c"
            ),
            "git clone 'https://REDACTED@a.test/r?token=REDACTED&x=1' a@b; curl http://b.test/@c"
        );
    }

    #[test]
    fn signatures_and_long_values_are_hidden_and_the_rest_is_kept() {
        let query = format!("page=2&X-Amz-Signature=ab&%6Bey=k&blob={}", "x".repeat(40));
        assert_eq!(
            super::redacted("/a", Some(&query)),
            "/a?page=2&X-Amz-Signature=REDACTED&%6Bey=REDACTED&blob=REDACTED"
        );
    }
}
