//! Rules on single requests.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    path::{PathPattern, Segments},
    request::{Body, Request},
    rule::Rule,
};
use crate::text::quoted;

/// Allows a destination, for matching requests only.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpRule {
    pub destination: Rule,
    /// An empty list allows any. `GET` takes in `HEAD`, and by itself lets no body through.
    #[serde(default)]
    pub methods: Vec<Method>,
    /// An empty list allows any.
    #[serde(default)]
    pub paths: Vec<PathPattern>,
    /// A person must approve each matching request. Such a rule leaves the destination's other requests as they are.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ask: bool,
}

/// How narrowly a rule matches a request.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Match {
    names_method: bool,
    path_length: usize,
}

impl Match {
    pub fn is_narrower_than(self, other: Self) -> bool {
        self != other
            && self.names_method >= other.names_method
            && self.path_length >= other.path_length
    }
}

#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(example = "GET")]
pub struct Method(String);

const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT PURGE";

impl FromStr for Method {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let method = text.trim().to_ascii_uppercase();
        if METHODS.split(' ').any(|known| known == method) {
            Ok(Self(method))
        } else {
            Err(format!("{} is not a method. Use one of {METHODS}", quoted(text)))
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_text!(Method);

impl fmt::Display for HttpRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http {}", self.destination)?;
        self.methods.iter().try_for_each(|method| write!(f, " {method}"))?;
        self.paths.iter().take(3).try_for_each(|path| write!(f, " {path}"))?;
        f.write_str(if self.paths.len() > 3 { " …" } else { "" })
    }
}

impl HttpRule {
    /// The narrowest rule that matches the request.
    pub(super) fn for_request(request: &Request, path: &[Segments; 2]) -> Option<Self> {
        let method = request
            .method
            .parse()
            .ok()
            .filter(|method: &Method| request.body == Body::Absent || method.may_have_body());
        Some(Self {
            destination: request.rule()?,
            methods: Vec::from_iter(method),
            paths: vec![PathPattern::exactly(&request.path, path)?],
            ask: false,
        })
    }

    /// A match that every server would agree with.
    pub(super) fn strict_match(&self, request: &Request, path: &[Segments; 2]) -> Option<Match> {
        self.match_of(|pattern| pattern.matches(path)).filter(|_| self.allows(request, path))
    }

    /// A match as any server might read the request.
    pub(super) fn loose_match(
        &self,
        request: &Request,
        path: Option<&[Segments; 2]>,
    ) -> Option<Match> {
        let method = request.method.to_ascii_uppercase();
        let fits = |named: &Method| named.0 == method || (named.0 == "GET" && method == "HEAD");
        let applies = self.destination.allows(&request.destination, request.port)
            && (self.methods.is_empty() || self.methods.iter().any(fits));
        applies.then(|| self.match_of(|pattern| pattern.may_match(path)))?
    }

    fn match_of(&self, fits: impl Fn(&PathPattern) -> bool) -> Option<Match> {
        let matching = self.paths.iter().filter(|pattern| fits(pattern));
        let longest = matching.map(PathPattern::literal_length).max();
        let path_length = longest.or(self.paths.is_empty().then_some(0))?;
        Some(Match { names_method: !self.methods.is_empty(), path_length })
    }

    pub(super) fn allows(&self, request: &Request, path: &[Segments; 2]) -> bool {
        let fits = |allowed: &Method| {
            allowed.0 == request.method || (allowed.0 == "GET" && request.method == "HEAD")
        };
        let allows_body =
            request.body == Body::Absent || self.methods.iter().any(Method::may_have_body);
        self.destination.allows(&request.destination, request.port)
            && (self.methods.is_empty() || (self.methods.iter().any(fits) && allows_body))
            && (self.paths.is_empty() || self.paths.iter().any(|pattern| pattern.matches(path)))
    }
}

impl Method {
    fn may_have_body(&self) -> bool {
        !["GET", "HEAD", "OPTIONS"].contains(&self.0.as_str())
    }
}
