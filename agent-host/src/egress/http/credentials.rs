//! Puts real values in place of placeholders, and only where their secrets declare. A destination may
//! store or echo any other part of a request.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, header, request::Parts};
use paddock_protocol::{
    policy::Request,
    secret::{Binding, Place, SecretValue},
};
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use tokio::sync::Semaphore;

use super::{body::Flow, exchange::set_target, scrub::Scrubber, sigv4};
use crate::egress::{rules::Rules, stop::Stop};

/// Where services commonly take a credential, beside the places that the session's secrets declare.
const USUAL_HEADERS: &[&str] =
    &["authorization", "x-api-key", "api-key", "x-goog-api-key", "private-token", "x-auth-token"];
const USUAL_PARAMETERS: &[&str] =
    &["access_token", "api_key", "private_token", "x-amz-credential", "awsaccesskeyid"];
/// Room for a scheme such as `Token token=`, and none for a second credential.
const MAX_PREFIX: usize = 16;
/// The other half of a Basic login is taken for a stranger's key if it is longer, and no address.
const MAX_USER_NAME: usize = 23;

pub struct Credentials<'a> {
    rules: &'a Rules,
    request: &'a Request,
    is_tls: bool,
    bindings: Vec<&'a Binding>,
    used: Vec<&'a Binding>,
    /// Header values and parameters as we have written them.
    ours: Vec<Vec<u8>>,
    scrubber: Scrubber,
}

impl<'a> Credentials<'a> {
    pub(in crate::egress) fn new(rules: &'a Rules, request: &'a Request, is_tls: bool) -> Self {
        let bindings = rules.bindings(&request.destination, request.port).collect();
        Self {
            rules,
            request,
            is_tls,
            bindings,
            used: Vec::new(),
            ours: Vec::new(),
            scrubber: Scrubber::default(),
        }
    }

    pub fn used(&self) -> Vec<String> {
        self.used.iter().map(|binding| binding.name.clone()).collect()
    }

    pub async fn swap(
        &mut self,
        head: &mut Parts,
        body: &mut Flow,
        buffers: &Arc<Semaphore>,
    ) -> Result<(), Stop> {
        if self.bindings.is_empty() {
            // Only a connection that began with a grant, or one with rules, is read at all.
            let is_stray = USUAL_HEADERS
                .iter()
                .filter_map(|name| head.headers.get(*name))
                .any(holds_placeholder);
            return match self.is_tls && is_stray {
                true => Err(Stop::Refused("that placeholder's secret is not granted to this session for it. It may have been revoked".into())),
                false => Ok(()),
            };
        }
        if head.method == http::Method::TRACE {
            return Err(Stop::Refused("TRACE would echo a secret".into()));
        }
        for binding in self.bindings.clone() {
            match &binding.place {
                Place::Header(name) => {
                    if let header::Entry::Occupied(mut entry) = head
                        .headers
                        .try_entry(name.as_str())
                        .map_err(|error| Stop::Failed(error.to_string()))?
                    {
                        entry.iter_mut().try_for_each(|value| self.swap_header(binding, value))?;
                    }
                }
                Place::Query(name) => self.swap_parameter(binding, name, head)?,
                Place::Aws => {
                    let Some(claim) = sigv4::Claim::of(head, &binding.placeholder) else {
                        continue;
                    };
                    claim
                        .sign_again(self.value(binding)?, self.request, head, body, buffers)
                        .await?;
                    self.ours.extend(
                        head.headers
                            .get(header::AUTHORIZATION)
                            .map(|value| value.as_bytes().to_vec()),
                    );
                }
            }
        }
        Ok(())
    }

    /// The one way to a real value.
    fn value(&mut self, binding: &'a Binding) -> Result<&'a SecretValue, Stop> {
        let name = &binding.name;
        if !self.is_tls {
            return Err(Stop::Refused(format!("the secret {name} is sent only over https://")));
        }
        if self.used.iter().all(|used| used.name != *name) {
            self.used.push(binding);
        }
        self.rules.values.get(&binding.version).ok_or_else(|| {
            Stop::Failed(format!(
                "the host does not have the secret {name}, and needs the server to send it"
            ))
        })
    }

    fn swap_header(&mut self, binding: &'a Binding, value: &mut HeaderValue) -> Result<(), Stop> {
        let (text, placeholder) =
            (value.to_str().unwrap_or_default().trim(), binding.placeholder.as_str());
        let mut is_ours = true;
        let swapped = match (text.strip_suffix(placeholder), basic_pair(text)) {
            (Some(prefix), _) if prefix.len() <= MAX_PREFIX => {
                format!("{prefix}{}", self.value(binding)?.expose())
            }
            (_, Some((user, password))) if user == placeholder || password == placeholder => {
                let real = self.value(binding)?.expose();
                is_ours = [&user, &password].iter().all(|part| {
                    *part == placeholder || part.len() <= MAX_USER_NAME || part.contains('@')
                });
                let [user, password] =
                    [&user, &password].map(|part| if part == placeholder { real } else { part });
                let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
                self.scrubber.hide_exactly(&encoded, text.rsplit(' ').next().unwrap_or_default());
                format!("Basic {encoded}")
            }
            _ => return Ok(()),
        };
        *value = HeaderValue::from_str(&swapped)
            .map_err(|_| Stop::Failed("the secret cannot go in a header".into()))?;
        // Keeps it out of HTTP/2's compression, whose sizes the guest could use to guess it.
        value.set_sensitive(true);
        self.ours.extend(is_ours.then(|| swapped.into_bytes()));
        Ok(())
    }

    fn swap_parameter(
        &mut self,
        binding: &'a Binding,
        name: &str,
        head: &mut Parts,
    ) -> Result<(), Stop> {
        let (wanted, query) = (
            format!("{name}={}", binding.placeholder),
            head.uri.query().unwrap_or_default().to_owned(),
        );
        if query.split('&').all(|pair| pair != wanted) {
            return Ok(());
        }
        let swapped = format!(
            "{name}={}",
            utf8_percent_encode(self.value(binding)?.expose(), sigv4::RESERVED)
        );
        let pairs: Vec<&str> =
            query.split('&').map(|pair| if pair == wanted { &swapped } else { pair }).collect();
        let path = head.uri.path().to_owned();
        set_target(head, &path, Some(&pairs.join("&")))?;
        self.ours.push(swapped.into_bytes());
        Ok(())
    }

    /// Says where the request has a credential that we did not put there. With one, the guest could
    /// upload to a stranger's account.
    pub fn foreign(&self, head: &Parts) -> Option<String> {
        let first = self.bindings.first()?;
        let declares = |place: Place| self.bindings.iter().any(|binding| binding.place == place);
        let is_ours = |bytes: &[u8]| self.ours.iter().any(|ours| ours == bytes);
        let in_header = head.headers.iter().find(|(name, value)| {
            (USUAL_HEADERS.contains(&name.as_str()) || declares(Place::Header(name.to_string())))
                && !is_ours(value.as_bytes())
        });
        let in_query = || {
            head.uri.query()?.split(['&', ';']).filter(|pair| !is_ours(pair.as_bytes())).find_map(
                |pair| {
                    let name = percent_decode_str(pair.split('=').next()?)
                        .decode_utf8_lossy()
                        .into_owned();
                    // Google takes its key either way.
                    let is_googles = name.trim_start_matches('$') == "key"
                        && declares(Place::Header("x-goog-api-key".to_owned()));
                    let is_credential = is_googles
                        || USUAL_PARAMETERS.contains(&name.to_ascii_lowercase().as_str())
                        || declares(Place::Query(name.clone()));
                    is_credential.then_some(Place::Query(name))
                },
            )
        };
        let place = in_header.map(|(name, _)| Place::Header(name.to_string())).or_else(in_query)?;
        let Binding { name, place: declared, env, .. } = first;
        Some(format!(
            "{place} holds a credential that is not granted to this session. The secret {name} goes in {declared}, as ${}",
            env.first().map_or("", String::as_str)
        ))
    }

    /// Also changes the request so that its answer can be searched. Every secret of the destination
    /// is looked for, as it may echo one from an earlier request.
    pub fn into_scrubber(mut self, head: &mut Parts) -> Option<Scrubber> {
        self.bindings.first()?;
        for binding in &self.bindings {
            let Some(value) = self.rules.values.get(&binding.version) else { continue };
            match value.aws_parts().filter(|_| binding.place == Place::Aws) {
                Some((id, secret, token)) => [id, secret]
                    .into_iter()
                    .chain(token)
                    .for_each(|part| self.scrubber.hide(part, &binding.placeholder)),
                None => self.scrubber.hide(value.expose(), &binding.placeholder),
            }
        }
        if !self.rules.spec.policy.foreign_credentials {
            head.headers.remove(header::COOKIE);
        }
        // With these an answer could come compressed, in another charset, or a byte at a time. AWS is
        // never sent its secret, and its requests are already signed.
        if self.bindings.iter().any(|binding| binding.place != Place::Aws) {
            for name in
                ["accept-charset", "range", "sec-websocket-extensions", "grpc-accept-encoding"]
            {
                head.headers.remove(name);
            }
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        Some(self.scrubber)
    }
}

fn basic_pair(value: &str) -> Option<(String, String)> {
    let (_, encoded) =
        value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

fn holds_placeholder(value: &HeaderValue) -> bool {
    let text = value.to_str().unwrap_or_default();
    text.contains(Binding::MARK)
        || basic_pair(text)
            .is_some_and(|(user, password)| (user + &password).contains(Binding::MARK))
}
