//! What a session has beside its policy's rules. A grant only adds: unlike an `http` or `git` rule,
//! it closes nothing else at its destination.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    destination::Destination,
    git::GitRule,
    http::HttpRule,
    inference::{Endpoint, PROVIDERS, is_provider},
    mcp_names::McpTool,
    path::resolve,
    preset::{Preset, Source},
    request::Request,
    rule::Rule,
};

/// A token for one of these hosts is a git token, whatever its secret is called.
pub(super) const FORGES: &[&str] =
    &["github.com", "gitlab.com", "bitbucket.org", "codeberg.org", "gitea.com"];
/// npm, pnpm and Yarn post the names of packages to these paths, and get advisories back.
const NPM_AUDITS: &[&str] = &[
    "/-/npm/v1/security/advisories/bulk",
    "/-/npm/v1/security/audits",
    "/-/npm/v1/security/audits/quick",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Grants {
    pub presets: Vec<PresetGrant>,
    pub secrets: Vec<SecretGrant>,
    pub http: Vec<HttpRule>,
    pub git: Vec<GitRule>,
    /// The repositories that a run's token may go to. Unlike other grants, these close the rest of their
    /// destination, apart from reads that a person allows, which go without the token.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub run_git: Vec<GitRule>,
    /// Repositories that are fetched without any secret: the submodules that a run's base commit lists.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub anonymous_git: Vec<GitRule>,
    /// More tools of the servers that the policy's `mcp` rules name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<McpTool>,
    /// Where the guest may use credentials of its own.
    pub foreign_credentials: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PresetGrant {
    pub name: Preset,
    pub to: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretGrant {
    pub name: String,
    pub to: Vec<Rule>,
}

impl Grants {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The destinations of presets and secrets.
    pub fn destinations(&self) -> impl Iterator<Item = &Rule> {
        let presets = self.presets.iter().flat_map(|preset| &preset.to);
        presets.chain(self.secrets.iter().flat_map(|secret| &secret.to))
    }

    pub fn presets_at(
        &self,
        destination: &Destination,
        port: u16,
    ) -> impl Iterator<Item = (&PresetGrant, &Rule)> {
        self.presets.iter().filter_map(move |it| Some((it, find(&it.to, destination, port)?)))
    }

    pub fn secrets_at(
        &self,
        destination: &Destination,
        port: u16,
    ) -> impl Iterator<Item = (&SecretGrant, &Rule)> {
        self.secrets.iter().filter_map(move |it| Some((it, find(&it.to, destination, port)?)))
    }

    /// Whether a model's provider, or a gateway to one, is known to be there.
    pub fn has_models_at(&self, destination: &Destination, port: u16) -> bool {
        is_provider(destination)
            || self.secrets_at(destination, port).any(|(secret, _)| is_for_models(&secret.name))
    }
}

pub(super) fn find<'a>(
    rules: &'a [Rule],
    destination: &Destination,
    port: u16,
) -> Option<&'a Rule> {
    rules.iter().find(|rule| rule.allows(destination, port))
}

fn is_for_models(name: &str) -> bool {
    PROVIDERS.iter().any(|(provider, _)| *provider == name)
}

fn is_inference(request: &Request) -> bool {
    Endpoint::of(request).is_some() && Endpoint::is_spelled_plainly(request)
}

impl PresetGrant {
    /// `None` for a preset that is learned.
    pub fn fixed(name: Preset) -> Option<Self> {
        let Source::Fixed(rules) = name.source() else { return None };
        Some(Self { name, to: rules.iter().filter_map(|rule| rule.parse().ok()).collect() })
    }

    /// Says why the request is beyond the preset.
    pub(super) fn admit(&self, request: &Request) -> Result<(), String> {
        let name = self.name.name();
        let is_audit = || {
            let path = resolve(&request.path);
            name == "npm"
                && request.method == "POST"
                && !path.contains(['%', ';', '\\'])
                && NPM_AUDITS.iter().any(|audit| path.ends_with(audit))
        };
        let (is_admitted, reach) = if is_for_models(name) {
            (is_inference(request), "runs inference")
        } else {
            (request.is_download() || is_audit(), "downloads")
        };
        is_admitted.then_some(()).ok_or_else(|| format!("the preset {name} only {reach}"))
    }
}

impl SecretGrant {
    /// A secret with one of these names is a git token, wherever it goes.
    pub const FORGE_SECRETS: &[&str] = &["github", "gitlab", "gitea", "forgejo", "codeberg"];

    pub(super) fn is_git_token_at(&self, destination: &Destination) -> bool {
        Self::FORGE_SECRETS.contains(&self.name.as_str()) || destination.is_among(FORGES)
    }

    /// Says why the request is beyond the secret. Pushes are decided apart.
    pub(super) fn admit(&self, request: &Request) -> Result<(), String> {
        let name = &self.name;
        let (is_admitted, reach) = if is_for_models(name) || is_provider(&request.destination) {
            (is_inference(request), "runs inference, counts tokens and lists models")
        } else if self.is_git_token_at(&request.destination) {
            (request.is_download(), "fetches")
        } else {
            return Ok(());
        };
        is_admitted.then_some(()).ok_or_else(|| format!("the secret {name} only {reach}"))
    }
}
