//! Git LFS, for a repository that a git rule names.
//!
//! A forge may keep large files in an object store, and sends its clients there by links in its answer
//! to a batch request, or by a redirect. The guest gets no way to that store, where strangers have
//! accounts too. The proxy keeps each link, gives the guest an address in the repository instead, and
//! follows the link when the guest asks for that address. So the policy decides on a request to the
//! repository, and a download takes not one byte of the guest's to the store.

mod store;

use std::sync::Arc;

use http::{HeaderMap, Method, Response, header, request::Parts};
use paddock_protocol::policy::{Body, GitRequest, Request};
use serde_json::Value;
use url::Url;

use crate::egress::{
    error::ProxyError,
    http::{
        body::ProxyBody,
        head::{authority, content_length},
        in_flight::InFlight,
        lfs_links::{Link, is_oid},
        origin::Transport,
        relay::Relay,
    },
};

/// Git LFS asks for 100 objects at a time, and a presigned link takes up to 2 KB.
const MAX_ANSWER_BYTES: usize = 1 << 20;
const BATCH_PATH: &str = "/info/lfs/objects/batch";
/// With another header, such as `X-Forwarded-Host`, the guest could have a say in the forge's links.
const KEPT_HEADERS: &[&str] = &[
    "accept",
    "authorization",
    "content-length",
    "content-type",
    "range",
    "transfer-encoding",
    "user-agent",
];

/// A request to the LFS server of a repository that a git rule names.
pub struct LfsCall<'a> {
    relay: &'a Relay,
    in_flight: Arc<InFlight>,
    rule: String,
    /// The address that the guest asked for.
    url: Url,
}

impl<'a> LfsCall<'a> {
    /// Takes a request that the policy has allowed, and leaves it only the headers that Git LFS needs.
    pub fn recognise(
        relay: &'a Relay,
        in_flight: &Arc<InFlight>,
        head: &mut Parts,
    ) -> Option<Self> {
        let request = &in_flight.request;
        if request.query.is_some() || !(is_transfer(&request.path) || is_batch(request)) {
            return None;
        }
        let rules = relay.connection.session.rules();
        let rule = rules.spec.policy.lfs_rule(request)?;
        let (scheme, usual_port) = match relay.transport {
            Transport::Tls(_) => ("https", 443),
            Transport::Plain(_) | Transport::Refusing(_) => ("http", 80),
        };
        let host = authority(&request.destination, request.port, usual_port);
        let url = Url::parse(&format!("{scheme}://{host}{}", request.path)).ok()?;
        let kept = head.headers.iter().filter(|(name, _)| KEPT_HEADERS.contains(&name.as_str()));
        let mut headers: HeaderMap =
            kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        headers.insert(header::HOST, host.try_into().ok()?);
        head.headers = headers;
        Some(Self { relay, in_flight: in_flight.clone(), rule: rule.to_string(), url })
    }

    /// The store's response, if the guest has asked for an address that stands for a link.
    pub async fn follow_link(
        &self,
        head: &Parts,
        body: &mut ProxyBody,
    ) -> Result<Option<Response<ProxyBody>>, ProxyError> {
        let Some(mut link) = self.relay.shared.lfs_links.find(&head.method, &self.url) else {
            return Ok(None);
        };
        if link.method == Method::GET {
            return store::download(self, link).await.map(Some);
        }
        link.headers.extend(
            content_length(&head.headers).map(|length| (header::CONTENT_LENGTH, length.into())),
        );
        store::send(self, &link, body.take()).await.map(store::for_guest).map(Some)
    }

    /// Takes the forge's response once no secret is left in it, so that no link holds a secret.
    pub async fn keep_links(
        &self,
        response: Response<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let request = &self.in_flight.request;
        if is_batch(request) && response.status().is_success() {
            return self.rewrite_batch(response).await;
        }
        let target = store::redirection(&self.url, &response);
        match target.filter(|target| request.is_get() && target.origin() != self.url.origin()) {
            Some(target) => store::download(self, Link::download(target)).await,
            None => Ok(response),
        }
    }

    /// An answer that cannot be read goes to the guest as it is, and the policy decides on its links.
    async fn rewrite_batch(
        &self,
        response: Response<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let (mut head, mut body) = response.into_parts();
        let limit = content_length(&head.headers).unwrap_or(usize::MAX).min(MAX_ANSWER_BYTES);
        body.reserve_buffer(limit, &self.relay.shared.buffers).await?;
        let answer = body.peek_all(limit).await?;
        if let Some(mut answer) = answer.and_then(|it| serde_json::from_slice::<Value>(&it).ok()) {
            let is_download = self.in_flight.request.body == Body::Query;
            let links = &self.relay.shared.lfs_links;
            links.take_from(&mut answer, &self.url, is_download, |url| self.is_in_repo(url));
            body.replace(&mut head.headers, answer.to_string().into());
        }
        Ok(Response::from_parts(head, body))
    }

    /// Whether the rule that allowed this call covers the address too.
    fn is_in_repo(&self, url: &Url) -> bool {
        let repo_of = |request: &Request| GitRequest::of(request).map(|git| git.path);
        let linked = Request::to_url("GET", url, Body::Absent);
        url.origin() == self.url.origin()
            && linked.as_ref().and_then(repo_of) == repo_of(&self.in_flight.request)
    }
}

fn is_batch(request: &Request) -> bool {
    request.method == "POST" && request.path.ends_with(BATCH_PATH)
}

fn is_transfer(path: &str) -> bool {
    let object = path.strip_suffix("/verify").unwrap_or(path).rsplit_once('/');
    object.is_some_and(|(folder, oid)| folder.ends_with("lfs/objects") && is_oid(oid))
}
