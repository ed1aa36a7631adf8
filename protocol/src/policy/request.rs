//! What a policy needs to know of one request.

use serde::{Deserialize, Serialize};

use super::{destination::Destination, rule::Rule};

#[derive(Clone, Debug)]
pub struct Request {
    pub destination: Destination,
    pub port: u16,
    pub method: String,
    pub path: String,
    pub query: Option<String>,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = BodyKind)]
pub enum Body {
    Absent,
    /// A POST that only says what to download: git's fetch, a batch of LFS downloads, or a request
    /// for a registry's token that holds no login.
    Query,
    /// Anything else. What follows an upgrade, such as to WebSocket, counts too.
    Data,
}

impl Request {
    /// `None` if the URL names no destination and port.
    pub fn to_url(method: &str, url: &url::Url, body: Body) -> Option<Self> {
        Some(Self {
            destination: url.host_str()?.parse().ok()?,
            port: url.port_or_known_default()?,
            method: method.to_owned(),
            path: url.path().to_owned(),
            query: url.query().map(str::to_owned),
            body,
        })
    }

    /// A GET or HEAD that carries nothing.
    pub fn is_get(&self) -> bool {
        ["GET", "HEAD"].contains(&self.method.as_str()) && self.body == Body::Absent
    }

    pub(super) fn is_download(&self) -> bool {
        self.is_get() || self.body == Body::Query
    }

    /// The narrowest rule for the request's destination and port.
    pub fn rule(&self) -> Option<Rule> {
        Rule::for_connection(&self.destination.to_string(), self.port).ok()
    }
}
