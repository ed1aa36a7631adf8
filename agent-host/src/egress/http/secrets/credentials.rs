//! Puts real values in place of placeholders, and only where their secrets declare. A destination
//! may store or echo any other part of a request.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, header, request::Parts};
use paddock_protocol::{
    policy::Request,
    secret::{Binding, Place, SecretValue},
};
use percent_encoding::utf8_percent_encode;
use tokio::sync::Semaphore;

use super::{
    foreign::{self, Credential, USUAL_HEADERS},
    redactor::Spellings,
    sigv4,
};
use crate::egress::{
    error::ProxyError,
    http::{
        body::ProxyBody,
        head::{RESERVED, set_target},
    },
    rules::Rules,
};

/// Room for a scheme such as `Token token=`, and none for a second credential.
const MAX_PREFIX: usize = 16;
/// The other half of a Basic login is taken for a stranger's key if it is longer than this, and is
/// no email address.
const MAX_USER_NAME: usize = 23;

pub struct Credentials<'a> {
    rules: &'a Rules,
    request: &'a Request,
    is_tls: bool,
    bindings: Vec<&'a Binding>,
    used: Vec<&'a Binding>,
    /// Header values and parameters as the proxy has written them.
    ours: Vec<Vec<u8>>,
    spellings: Spellings,
}

impl<'a> Credentials<'a> {
    pub fn new(rules: &'a Rules, request: &'a Request, is_tls: bool) -> Self {
        let bindings = rules.bindings(&request.destination, request.port).collect();
        Self {
            rules,
            request,
            is_tls,
            bindings,
            used: Vec::new(),
            ours: Vec::new(),
            spellings: Spellings::default(),
        }
    }

    pub fn used(&self) -> Vec<String> {
        self.used.iter().map(|binding| binding.name.clone()).collect()
    }

    pub async fn swap(
        &mut self,
        head: &mut Parts,
        body: &mut ProxyBody,
        buffers: &Arc<Semaphore>,
    ) -> Result<(), ProxyError> {
        if self.bindings.is_empty() || self.rules.spec.policy.is_anonymous(self.request) {
            return self.handle_stray_placeholders(head);
        }
        if head.method == http::Method::TRACE {
            return Err(ProxyError::Refused("TRACE would echo a secret".into()));
        }
        for binding in self.bindings.clone() {
            match &binding.place {
                Place::Header(name) => {
                    if let header::Entry::Occupied(mut entry) = head
                        .headers
                        .try_entry(name.as_str())
                        .map_err(|error| ProxyError::Failed(error.to_string()))?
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
                    let written =
                        ["authorization", sigv4::TOKEN].map(|name| head.headers.get(name));
                    self.ours.extend(
                        written.into_iter().flatten().map(|value| value.as_bytes().to_vec()),
                    );
                }
            }
        }
        Ok(())
    }

    /// Tools send a placeholder to more destinations than its secret has, such as a forge's API.
    fn handle_stray_placeholders(&self, head: &mut Parts) -> Result<(), ProxyError> {
        let Request { destination, port, .. } = self.request;
        for name in USUAL_HEADERS {
            let Some(text) = head.headers.get(*name).map(readable) else { continue };
            let is_granted = |binding: &&Binding| text.contains(&binding.placeholder);
            if let Some(binding) = self.rules.spec.secrets.iter().find(is_granted) {
                // Where requests are read, the placeholder would count as a credential of the
                // guest's own. A forge refuses even a public read that comes with a wrong token.
                if !self.rules.is_open(destination, *port)
                    || self.rules.spec.policy.is_git_token(&binding.name)
                {
                    head.headers.remove(*name);
                }
            } else if self.is_tls && text.contains(Binding::MARK) {
                let why = "that placeholder's secret is not granted to this session. It may have been revoked";
                return Err(ProxyError::Refused(why.to_owned()));
            }
        }
        Ok(())
    }

    /// The one way to a real value.
    fn value(&mut self, binding: &'a Binding) -> Result<&'a SecretValue, ProxyError> {
        let name = &binding.name;
        if !self.is_tls {
            return Err(ProxyError::Refused(format!(
                "the secret {name} is sent only over https://"
            )));
        }
        if let Some(renewal) = binding.renewal.as_ref().filter(|renewal| !renewal.is_valid()) {
            let cause =
                renewal.failure.as_deref().unwrap_or("Paddock's server has not sent a new one");
            return Err(ProxyError::Failed(format!(
                "the secret {name} has no valid token, since its renewal failed: {cause}"
            )));
        }
        if self.used.iter().all(|used| used.name != *name) {
            self.used.push(binding);
        }
        self.rules.values.get(&binding.version).ok_or_else(|| {
            ProxyError::Failed(format!(
                "the host does not have the secret {name}, and needs the server to send it"
            ))
        })
    }

    fn swap_header(
        &mut self,
        binding: &'a Binding,
        value: &mut HeaderValue,
    ) -> Result<(), ProxyError> {
        let text = value.to_str().unwrap_or_default().trim();
        let placeholder = binding.placeholder.as_str();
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
                self.spellings.hide_exactly(&encoded, text.rsplit(' ').next().unwrap_or_default());
                format!("Basic {encoded}")
            }
            _ => return Ok(()),
        };
        *value = HeaderValue::from_str(&swapped)
            .map_err(|_| ProxyError::Failed("the secret cannot go in a header".into()))?;
        // Keeps the value out of HTTP/2's compression, whose sizes would let the guest guess the
        // secret.
        value.set_sensitive(true);
        self.ours.extend(is_ours.then(|| swapped.into_bytes()));
        Ok(())
    }

    fn swap_parameter(
        &mut self,
        binding: &'a Binding,
        name: &str,
        head: &mut Parts,
    ) -> Result<(), ProxyError> {
        let wanted = format!("{name}={}", binding.placeholder);
        let query = head.uri.query().unwrap_or_default().to_owned();
        if query.split('&').all(|pair| pair != wanted) {
            return Ok(());
        }
        let swapped =
            format!("{name}={}", utf8_percent_encode(self.value(binding)?.expose(), RESERVED));
        let pairs: Vec<&str> =
            query.split('&').map(|pair| if pair == wanted { &swapped } else { pair }).collect();
        let path = head.uri.path().to_owned();
        set_target(head, &path, Some(&pairs.join("&")))?;
        self.ours.push(swapped.into_bytes());
        Ok(())
    }

    pub fn foreign(&self, head: &Parts) -> Vec<Credential> {
        foreign::find(head, &self.bindings, |bytes| self.ours.iter().any(|ours| ours == bytes))
    }

    /// Says how to use the destination's secret, for a guest that has tried another way.
    pub fn advice(&self) -> Option<String> {
        let Binding { name, place, env, .. } = self.bindings.first()?;
        Some(format!("The secret {name} goes in {place}, as ${}", env.first()?))
    }

    /// AWS is never sent its secret, so a response from AWS holds at most the key's id and token.
    pub fn are_all_aws(&self) -> bool {
        self.bindings.iter().all(|binding| binding.place == Place::Aws)
    }

    /// Every secret of the destination is looked for, as the destination may echo a secret from an
    /// earlier request.
    pub fn into_spellings(mut self) -> Option<Spellings> {
        self.bindings.first()?;
        for binding in &self.bindings {
            if let Some(replaced) = self.rules.replaced.get(&binding.name) {
                self.spellings.hide(replaced.expose(), &binding.placeholder);
            }
            let Some(value) = self.rules.values.get(&binding.version) else { continue };
            match value.aws_parts().filter(|_| binding.place == Place::Aws) {
                Some((id, secret, token)) => [id, secret]
                    .into_iter()
                    .chain(token)
                    .for_each(|part| self.spellings.hide(part, &binding.placeholder)),
                None => self.spellings.hide(value.expose(), &binding.placeholder),
            }
        }
        Some(self.spellings)
    }
}

fn basic_pair(value: &str) -> Option<(String, String)> {
    let (_, encoded) =
        value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

/// The header's text, with a Basic login decoded.
fn readable(value: &HeaderValue) -> String {
    let text = value.to_str().unwrap_or_default();
    basic_pair(text).map_or_else(|| text.to_owned(), |(user, password)| user + &password)
}
