//! Credentials that a destination has issued to this session, in exchange for the session's own
//! secret or for nothing. Such credentials are not foreign: registries hand out a token for each
//! pull, and downloads are redirected to presigned URLs.
//!
//! A guest can have a destination repeat a stranger's credential, from the request or from a file
//! that the stranger stored there. So a credential is believed only in the few places where a
//! server issues credentials, only for the purpose of its issue, and never if the request mentions
//! the credential.

use std::{
    collections::{HashSet, VecDeque},
    sync::Mutex,
};

use http::{Response, StatusCode, header};
use paddock_protocol::{
    policy::{Body, Destination, Policy, Request},
    secret::Place,
};
use percent_encoding::percent_decode;
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::Url;

use super::foreign::{self, Credential};
use crate::{
    egress::{
        error::ProxyError,
        http::{
            body::ProxyBody,
            head::{content_length, header_text},
            limits::SMALL_RESPONSE_BYTES,
        },
    },
    lock,
};

const MAX_CREDENTIALS: usize = 16 * 1024;
const MAX_REALMS: usize = 64;
/// A request that mentions one of these words may be a login.
const LOGIN_WORDS: &[&str] = &["passw", "pwd", "secret", "_token", "assertion"];
/// What the registries' token protocol sends, apart from a login.
const ANONYMOUS_KEYS: &[&str] =
    &["access_type", "account", "client_id", "grant_type", "offline_token", "scope", "service"];
const TOKEN_KEYS: &[&str] = &["access_token", "token"];
/// What comes beside a token. A document with any other key is something else.
const OAUTH_KEYS: &[&str] =
    &["expires_at", "expires_in", "id_token", "issued_at", "refresh_token", "scope", "token_type"];

#[derive(Default)]
pub struct Issued(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    known: HashSet<[u8; 32]>,
    oldest_first: VecDeque<[u8; 32]>,
    /// Where each registry has said that its tokens come from.
    realms: VecDeque<(Url, Destination)>,
}

/// A request that carried no login of the guest's own.
pub struct IssuingRequest<'a> {
    request: &'a Request,
    /// All that the guest wrote, out of its encodings.
    text: String,
    /// The request holds nothing but what asks a registry for a token.
    is_anonymous: bool,
    used_secret: bool,
}

enum Scope<'a> {
    Anywhere,
    Reading(&'a str),
    Writing(&'a str),
}

pub fn is_token_path(path: &str) -> bool {
    ["/token", "/auth"].iter().any(|end| path.trim_end_matches('/').ends_with(end))
}

/// Whether a query or a form has only the keys of an anonymous request for a token.
pub fn holds_no_login(form: &str) -> bool {
    let is_anonymous = |pair: &str| {
        pair.is_empty()
            || pair.split_once('=').is_some_and(|(key, _)| ANONYMOUS_KEYS.contains(&key))
    };
    form.split(['&', ';']).all(is_anonymous)
}

impl Issued {
    pub fn covers(&self, request: &Request, credential: &Credential) -> bool {
        let token = match &credential.place {
            Place::Header(_) => without_scheme(&credential.value),
            Place::Query(_) | Place::Aws => &credential.value,
        };
        let memory = lock(&self.0);
        let knows = |scope| memory.known.contains(&key(&request.destination, &scope, token));
        knows(Scope::Anywhere)
            || knows(Scope::Writing(&request.path))
            || (request.is_get() && knows(Scope::Reading(&request.path)))
    }

    /// Whether the response's body will be searched, and so must come uncompressed.
    pub fn will_read(&self, request: &Request) -> bool {
        is_batch(request) || is_token_path(&request.path) || !self.registries_of(request).is_empty()
    }

    /// Notes where a registry sends its clients for a token.
    pub fn note_challenge(&self, request: &Request, response: &Response<ProxyBody>) {
        let realm = || {
            let challenge = response.headers().get(header::WWW_AUTHENTICATE)?.to_str().ok()?;
            Url::parse(challenge.split_once("realm=\"")?.1.split('"').next()?).ok()
        };
        let Some(realm) = realm().filter(|_| response.status() == StatusCode::UNAUTHORIZED) else {
            return;
        };
        let entry = (realm, request.destination.clone());
        let realms = &mut lock(&self.0).realms;
        realms.retain(|known| *known != entry);
        realms.push_front(entry);
        realms.truncate(MAX_REALMS);
    }

    /// Returns before the guest can have seen what the response issues.
    pub async fn learn(
        &self,
        policy: &Policy,
        issuing: &IssuingRequest<'_>,
        response: &mut Response<ProxyBody>,
    ) -> Result<(), ProxyError> {
        let request = issuing.request;
        let location =
            response.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
        if let Some(location) = location {
            self.learn_url(issuing, location);
        }
        let content_type = header_text(response.headers(), header::CONTENT_TYPE);
        let is_short =
            content_length(response.headers()).is_some_and(|length| length <= SMALL_RESPONSE_BYTES);
        // Other responses may be streams, which must not be held up.
        let is_worth_reading = self.will_read(request) || (issuing.used_secret && is_short);
        let may_be_json = content_type.is_empty() || content_type.contains("json");
        if !response.status().is_success()
            || !is_worth_reading
            || (!may_be_json && self.registries_of(request).is_empty())
        {
            return Ok(());
        }
        let body = response.body_mut().peek_all(SMALL_RESPONSE_BYTES).await?;
        if let Some(document) = body.and_then(|body| serde_json::from_slice::<Value>(&body).ok()) {
            self.learn_tokens(policy, issuing, &document);
            self.learn_links(issuing, &document);
        }
        Ok(())
    }

    fn learn_tokens(&self, policy: &Policy, issuing: &IssuingRequest<'_>, document: &Value) {
        let request = issuing.request;
        let Some(fields) = document.as_object() else { return };
        let mut destinations = self.registries_of(request);
        let is_oauth = |key: &String| TOKEN_KEYS.iter().chain(OAUTH_KEYS).any(|known| known == key);
        let is_token_answer = !destinations.is_empty()
            || (issuing.used_secret && request.method == "POST")
            || (is_token_path(&request.path) && fields.keys().all(is_oauth));
        if !is_token_answer || !issuing.is_anonymous {
            return;
        }
        // A script may fetch a token from one of a preset's names without having been challenged.
        let presets = policy.grants.presets_at(&request.destination, request.port);
        destinations
            .extend(presets.flat_map(|(preset, _)| &preset.to).map(|rule| rule.example().0));
        destinations.push(request.destination.clone());
        for token in TOKEN_KEYS.iter().filter_map(|key| fields.get(*key)?.as_str()) {
            for destination in &destinations {
                self.remember(issuing, destination, &Scope::Anywhere, token);
            }
        }
    }

    /// serde_json bounds the depth.
    fn learn_links(&self, issuing: &IssuingRequest<'_>, value: &Value) {
        match value {
            Value::String(text) if text.starts_with("http") => self.learn_url(issuing, text),
            Value::Array(items) => items.iter().for_each(|item| self.learn_links(issuing, item)),
            Value::Object(fields) => {
                if is_batch(issuing.request) {
                    self.learn_lfs_action(issuing, value);
                }
                fields.values().for_each(|field| self.learn_links(issuing, field));
            }
            _ => {}
        }
    }

    fn learn_lfs_action(&self, issuing: &IssuingRequest<'_>, action: &Value) -> Option<()> {
        let link = resolve(issuing.request, action.get("href")?.as_str()?)?;
        for value in action.get("header")?.as_object()?.values().filter_map(Value::as_str) {
            self.remember(issuing, &link.destination, &issuing.scope(&link), without_scheme(value));
        }
        Some(())
    }

    fn learn_url(&self, issuing: &IssuingRequest<'_>, url: &str) {
        let Some(link) = resolve(issuing.request, url) else { return };
        for credential in foreign::in_query(link.query.as_deref().unwrap_or_default()) {
            self.remember(issuing, &link.destination, &issuing.scope(&link), &credential.value);
        }
    }

    fn remember(
        &self,
        issuing: &IssuingRequest<'_>,
        destination: &Destination,
        scope: &Scope<'_>,
        token: &str,
    ) {
        if token.is_empty() || issuing.text.contains(token) {
            return;
        }
        let key = key(destination, scope, token);
        let memory = &mut *lock(&self.0);
        if memory.known.insert(key) {
            memory.oldest_first.push_back(key);
        }
        if memory.oldest_first.len() > MAX_CREDENTIALS
            && let Some(oldest) = memory.oldest_first.pop_front()
        {
            memory.known.remove(&oldest);
        }
    }

    /// The registries that have named the request's address as their realm.
    fn registries_of(&self, request: &Request) -> Vec<Destination> {
        let is_asked = |realm: &Url| {
            realm.path() == request.path
                && realm
                    .host_str()
                    .is_some_and(|host| host.parse().as_ref() == Ok(&request.destination))
        };
        let memory = lock(&self.0);
        let realms = memory.realms.iter().filter(|(realm, _)| is_asked(realm));
        realms.map(|(_, registry)| registry.clone()).collect()
    }
}

impl<'a> IssuingRequest<'a> {
    /// `None` if the request may be a login.
    pub fn new(request: &'a Request, body: &[u8], used_secret: bool) -> Option<Self> {
        let query = request.query.as_deref().unwrap_or_default();
        let is_anonymous = holds_no_login(query) && str::from_utf8(body).is_ok_and(holds_no_login);
        let decode = |bytes: &[u8]| {
            let once: Vec<u8> = percent_decode(bytes).collect();
            percent_decode(&once).decode_utf8_lossy().replace("\\/", "/")
        };
        let fields = decode(&[query.as_bytes(), b" ", body].concat());
        let lower = fields.to_ascii_lowercase();
        let may_be_login = !is_anonymous && LOGIN_WORDS.iter().any(|word| lower.contains(word));
        let text = decode(request.path.as_bytes()) + &fields;
        (!may_be_login).then_some(Self { request, text, is_anonymous, used_secret })
    }

    /// A GET may have fetched a stranger's file, so a link in its response is good only for
    /// reading.
    fn scope<'l>(&self, link: &'l Request) -> Scope<'l> {
        match !self.request.is_get() && (self.used_secret || is_batch(self.request)) {
            true => Scope::Writing(&link.path),
            false => Scope::Reading(&link.path),
        }
    }
}

fn is_batch(request: &Request) -> bool {
    request.method == "POST" && request.path.ends_with("/info/lfs/objects/batch")
}

fn without_scheme(value: &str) -> &str {
    value.trim().rsplit(' ').next().unwrap_or(value)
}

fn resolve(base: &Request, link: &str) -> Option<Request> {
    let base = Url::parse(&format!("https://{}:{}{}", base.destination, base.port, base.path));
    Request::to_url("GET", &base.ok()?.join(link).ok()?, Body::Absent)
}

fn key(destination: &Destination, scope: &Scope<'_>, token: &str) -> [u8; 32] {
    let (kind, path) = match scope {
        Scope::Anywhere => ("anywhere", ""),
        Scope::Reading(path) => ("reading", *path),
        Scope::Writing(path) => ("writing", *path),
    };
    let hash = Sha256::new().chain_update(format!("{kind}\n{destination}\n{token}\n"));
    hash.chain_update(Vec::from_iter(percent_decode(path.as_bytes()))).finalize().into()
}
