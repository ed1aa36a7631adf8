//! Where a secret goes, and how a guest comes by its placeholder.

use std::collections::BTreeMap;

use paddock_protocol::{
    Name,
    api::{Issuer, Secret, SetSecret},
    secret::{Binding, Place, SecretValue},
    text::quoted,
};

use super::{forges, issuers, model_keys};
use crate::{error::Result, platform::clock};

const VALUE_BYTES: std::ops::RangeInclusive<usize> = 4..=8192;
const MAX_ENTRIES: usize = 32;

/// Tools look at how a key starts. Only these prefixes are known to give nothing away.
const PREFIXES: &[&str] = &[
    "sk-ant-api03-",
    "sk-ant-",
    "sk-proj-",
    "sk-",
    "AIza",
    "github_pat_",
    "ghp_",
    "gho_",
    "ghs_",
    "glpat-",
    "npm_",
];
/// Headers that may hold no secret. The proxy acts on these headers, or a destination does something other
/// than check them.
const RESERVED_HEADERS: &[&str] =
    &["connection", "content-length", "cookie", "host", "te", "transfer-encoding", "upgrade"];

pub fn prefix_of(secret: &Secret, value: &SecretValue) -> &'static str {
    match secret.issuer {
        Some(Issuer::GithubApp { .. }) => "ghs_",
        Some(Issuer::Oauth { .. }) => "",
        None => PREFIXES.iter().find(|prefix| value.expose().starts_with(**prefix)).unwrap_or(&""),
    }
}

/// Fills in what the request leaves out, and checks the whole. No error repeats the value.
pub fn complete(
    name: &Name,
    request: SetSecret,
    old: Option<Secret>,
) -> Result<(Secret, SecretValue), String> {
    // A key that is replaced must not turn into a value that hosts send out.
    let issuer = request.issuer.or(old.as_ref().and_then(|old| old.issuer.clone()));
    let is_app = matches!(issuer, Some(Issuer::GithubApp { .. }));
    let usual = model_keys::usual(name.as_str(), &request.value, old).unwrap_or_else(|| {
        let known = forges::BUILT_IN
            .iter()
            .find(|(known, ..)| *known == if is_app { "github" } else { name.as_str() });
        let (_, to, env) = known.unwrap_or(&("", "", &[]));
        let to = to.parse().into_iter().collect();
        let env = env.iter().map(ToString::to_string).collect();
        Secret {
            name: name.to_string(),
            to,
            env,
            place: Place::Header("authorization".to_owned()),
            updated_at: clock::now(),
            creator: String::new(),
            personal: false,
            grantors: None,
            issuer: None,
            renewal_error: None,
        }
    });
    let place = match request.place.unwrap_or(usual.place) {
        Place::Header(header) => {
            match header.trim().trim_end_matches(':').parse::<http::HeaderName>() {
                Ok(header) if !RESERVED_HEADERS.contains(&header.as_str()) => {
                    Place::Header(header.to_string())
                }
                _ => return Err(format!("a secret cannot go in the header {}", quoted(&header))),
            }
        }
        Place::Query(parameter) if is_word(parameter.trim(), b"._-") => {
            Place::Query(parameter.trim().to_owned())
        }
        Place::Query(parameter) => {
            return Err(format!("{} is not a query parameter", quoted(&parameter)));
        }
        Place::Aws => Place::Aws,
    };
    let to = if request.to.is_empty() { usual.to } else { request.to };
    let env = match (request.env, &place) {
        (given, _) if !given.is_empty() => {
            given.iter().map(|name| name.trim().to_owned()).collect()
        }
        (_, Place::Aws) => ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(String::from).into(),
        _ => usual.env,
    };
    if to.is_empty() && name.as_str() == "azure-openai" {
        return Err("name your resource, as in `--to NAME.openai.azure.com`".to_owned());
    }
    if ![to.len(), env.len()].iter().all(|count| (1..=MAX_ENTRIES).contains(count)) {
        return Err(format!(
            "say where {name} may go with `--to`, and its variable with `--env`, each 1 to {MAX_ENTRIES} times"
        ));
    }
    if !env.iter().all(|name| is_word(name, b"_")) {
        return Err(
            "a variable's name holds only letters, digits and `_`. The value goes on standard input".to_owned()
        );
    }

    let value =
        SecretValue::new(request.value.expose().trim_start_matches('\u{feff}').trim().to_owned());
    if let Some(issuer) = &issuer {
        issuers::check(issuer, &value)?;
        if place == Place::Aws {
            return Err(
                "a token that is renewed goes in a header or a parameter, and cannot sign for AWS"
                    .to_owned(),
            );
        }
    }
    let fits_header = is_app || value.expose().bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if !VALUE_BYTES.contains(&value.expose().len()) || !fits_header {
        return Err(
            "a secret is one line of 4 to 8192 ASCII characters, as it must fit in a header"
                .to_owned(),
        );
    }
    if place == Place::Aws && value.aws_parts().is_none() {
        return Err(
            "an AWS secret is ACCESS_KEY_ID:SECRET_ACCESS_KEY, with :SESSION_TOKEN if there is one"
                .to_owned(),
        );
    }
    Ok((Secret { to, env, place, issuer, ..usual }, value))
}

fn is_word(text: &str, others: &[u8]) -> bool {
    (1..=128).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
}

/// The variables of every command. git reads no token from a variable, so git is given a helper for each
/// destination that takes a secret as `Authorization`.
pub fn variables(bindings: &[Binding]) -> BTreeMap<String, String> {
    let mut env = BTreeMap::new();
    let mut helpers = 0;
    for Binding { name, placeholder, to, place, env: names, .. } in bindings {
        env.extend(names.iter().map(|name| (name.clone(), placeholder.clone())));
        for rule in to.iter().filter(|_| *place == Place::Header("authorization".to_owned())) {
            let user = forges::git_user(name, &rule.to_string());
            env.insert(
                format!("GIT_CONFIG_KEY_{helpers}"),
                format!("credential.https://{rule}.helper"),
            );
            env.insert(
                format!("GIT_CONFIG_VALUE_{helpers}"),
                format!("!echo username={user}; echo password={placeholder}; :"),
            );
            helpers += 1;
            env.insert("GIT_CONFIG_COUNT".to_owned(), helpers.to_string());
        }
    }
    env
}
