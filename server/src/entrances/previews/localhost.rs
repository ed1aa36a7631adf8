//! Has a guest's server see a preview's request as it would see one through `paddock port`.
//!
//! Development servers refuse a `Host` or an `Origin` other than `localhost`, to stop other sites. The
//! preview has done that already. No `X-Forwarded-Host` or `X-Forwarded-Proto` is passed on, since
//! frameworks compare those with `Origin`, or check them as they check `Host`.

use axum::http::{HeaderMap, HeaderName, HeaderValue, header};

/// Tells an application that builds absolute links where the browser is.
const PREVIEW_ORIGIN: HeaderName = HeaderName::from_static("paddock-preview-origin");
const FORWARDED: [&str; 4] =
    ["forwarded", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto"];
/// The names that a server may give itself in a redirect.
const OWN_NAMES: [&str; 4] = ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"];

pub struct Localhost {
    /// The origin that the browser sees.
    pub preview: String,
    pub port: u16,
}

impl Localhost {
    pub fn rewrite_request(&self, headers: &mut HeaderMap) {
        let host = format!("localhost:{}", self.port);
        for name in [header::ORIGIN, header::REFERER] {
            replace_origin(headers, name, &self.preview, &format!("http://{host}"));
        }
        FORWARDED.into_iter().for_each(|name| _ = headers.remove(name));
        set(headers, header::HOST, host.as_bytes());
        set(headers, PREVIEW_ORIGIN, self.preview.as_bytes());
    }

    /// Keeps a redirect to the server's own address within the preview.
    pub fn rewrite_response(&self, headers: &mut HeaderMap) {
        for name in OWN_NAMES {
            let own = format!("http://{name}:{}", self.port);
            replace_origin(headers, header::LOCATION, &own, &self.preview);
        }
    }
}

fn replace_origin(headers: &mut HeaderMap, name: HeaderName, old: &str, new: &str) {
    let rest = headers.get(&name).and_then(|url| url.as_bytes().strip_prefix(old.as_bytes()));
    if let Some(rest @ ([] | [b'/' | b'?' | b'#', ..])) = rest {
        let url = [new.as_bytes(), rest].concat();
        set(headers, name, &url);
    }
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: &[u8]) {
    if let Ok(value) = HeaderValue::from_bytes(value) {
        headers.insert(name, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_servers_own_origin_is_rewritten() {
        let localhost = Localhost { preview: "https://80-a.preview.test".to_owned(), port: 80 };
        for (location, expected) in [
            ("http://localhost:80/a?b", "https://80-a.preview.test/a?b"),
            ("http://[::1]:80", "https://80-a.preview.test"),
            ("http://localhost:8080/", "http://localhost:8080/"),
            ("http://localhost:80@other.test/", "http://localhost:80@other.test/"),
            ("/login", "/login"),
        ] {
            let mut headers = HeaderMap::new();
            set(&mut headers, header::LOCATION, location.as_bytes());
            localhost.rewrite_response(&mut headers);
            assert_eq!(headers[header::LOCATION], expected);
        }
    }
}
