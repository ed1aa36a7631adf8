//! Finds the credentials in a request that the proxy did not put there.

use http::request::Parts;
use paddock_protocol::secret::{Binding, Place};
use percent_encoding::percent_decode_str;

/// Where services commonly take a credential, beside the places that the session's secrets declare.
pub const USUAL_HEADERS: &[&str] = &[
    "api-key",
    "apikey",
    "authorization",
    "deploy-token",
    "job-token",
    "private-token",
    "x-access-token",
    "x-amz-security-token",
    "x-api-key",
    "x-auth-token",
    "x-goog-api-key",
    "x-jfrog-art-api",
    "x-nuget-apikey",
];
const USUAL_PARAMETERS: &[&str] = &[
    "access_token",
    "api_key",
    "awsaccesskeyid",
    "job_token",
    "private_token",
    "x-amz-credential",
    "x-goog-credential",
];
/// Some services take a credential in these parameters. Download links use the same names for other
/// purposes.
const UPLOAD_PARAMETERS: &[&str] = &["apikey", "auth", "auth_token", "client_secret", "token"];

pub struct Credential {
    pub place: Place,
    /// A parameter's value is percent-decoded.
    pub value: String,
}

/// `is_ours` says whether the proxy has written that header value, or that `name=value`.
pub fn find(
    head: &Parts,
    bindings: &[&Binding],
    is_ours: impl Fn(&[u8]) -> bool,
) -> Vec<Credential> {
    let declares = |place: &Place| bindings.iter().any(|binding| binding.place == *place);
    let in_headers = head.headers.iter().filter_map(|(name, value)| {
        let is_declared =
            |binding: &&Binding| matches!(&binding.place, Place::Header(declared) if name == declared.as_str());
        let is_credential =
            USUAL_HEADERS.contains(&name.as_str()) || bindings.iter().any(is_declared);
        (is_credential && !value.is_empty() && !is_ours(value.as_bytes())).then(|| Credential {
            place: Place::Header(name.to_string()),
            value: String::from_utf8_lossy(value.as_bytes()).into_owned(),
        })
    });
    // Google takes its key either way.
    let is_google = declares(&Place::Header("x-goog-api-key".to_owned()))
        || head.headers.get("host").is_some_and(|host| {
            host.as_bytes().to_ascii_lowercase().starts_with(b"generativelanguage.")
        });
    let pairs = head.uri.query().unwrap_or_default().split(['&', ';']);
    let in_query = parameters(pairs.filter(|pair| !is_ours(pair.as_bytes()))).filter(|credential| {
        is_among(credential, USUAL_PARAMETERS)
            || (!head.method.is_safe() && is_among(credential, UPLOAD_PARAMETERS))
            || declares(&credential.place)
            || (is_google
                && matches!(&credential.place, Place::Query(name) if name.trim_start_matches('$') == "key"))
    });
    in_headers.chain(in_query).collect()
}

/// The credentials in a presigned URL's query.
pub fn in_query(query: &str) -> impl Iterator<Item = Credential> {
    parameters(query.split(['&', ';'])).filter(|credential| {
        is_among(credential, USUAL_PARAMETERS) || is_among(credential, UPLOAD_PARAMETERS)
    })
}

fn parameters<'a>(pairs: impl Iterator<Item = &'a str>) -> impl Iterator<Item = Credential> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    pairs.filter_map(move |pair| {
        let (name, value) = pair.split_once('=')?;
        Some(Credential { place: Place::Query(decode(name)), value: decode(value) })
    })
}

fn is_among(credential: &Credential, parameters: &[&str]) -> bool {
    let Place::Query(name) = &credential.place else { return false };
    parameters.iter().any(|parameter| parameter.eq_ignore_ascii_case(name))
}
