//! What a template is made from. People write this as TOML, and the API takes it as JSON.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Mebibytes, Name,
    policy::{HttpRule, Preset, RepoRefs, Rule},
    text::quoted,
};

pub const BASE: &str = "base";
pub const DEV: &str = "dev";
/// An empty disk, which an image is unpacked onto. Users cannot name this template.
pub const BLANK: &str = "blank";
const MAX_STEPS: usize = 100;
const MAX_SENSITIVE_PATHS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Definition {
    /// An OCI reference. At most one of `image`, `archive`, `dockerfile` and `from` is given.
    pub image: Option<String>,
    /// A file from `docker save`, or an OCI layout in a tar.
    pub archive: Option<String>,
    /// The path of a Dockerfile. The server reads only `dockerfile_text`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<String>,
    /// The content of `dockerfile`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dockerfile_text: Option<String>,
    /// The folder that the Dockerfile copies from. Defaults to the Dockerfile's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
    /// The Dockerfile's stage to build. Defaults to the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Values for the Dockerfile's `ARG`s. The whole team can read them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub build_args: BTreeMap<String, String>,
    /// The path of a `devcontainer.json`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devcontainer: Option<String>,
    /// The content of `devcontainer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devcontainer_text: Option<String>,
    /// A tar of the dev container's local features and lock file, by their paths in the repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devcontainer_upload: Option<Digest>,
    /// The content of `archive`, or a tar of `context`.
    pub upload: Option<Digest>,
    /// Another template. Defaults to `base`.
    pub from: Option<Name>,
    /// The size of the build, and of sessions that ask for none.
    pub cpus: Option<u32>,
    pub memory: Option<Mebibytes>,
    pub disk: Option<Mebibytes>,
    /// What the steps may reach, with the keys from `presets` to `push` on top. Sessions inherit
    /// none of these keys.
    pub policy: Option<Name>,
    pub presets: Vec<Preset>,
    pub allow: Vec<Rule>,
    pub secrets: Vec<Name>,
    /// Allowed, and not intercepted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub passthrough: Vec<Rule>,
    /// Allowed beside what presets and secrets allow.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<HttpRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub push: Vec<RepoRefs>,
    /// For the steps, and for every command in its sessions.
    pub env: BTreeMap<String, String>,
    /// Who commands run as in its sessions: a name or a number, and perhaps `:GROUP`. Defaults to
    /// the image's `USER`, and then to `agent`.
    pub user: Option<String>,
    /// Where commands start in its sessions. Defaults to the image's `WORKDIR`, and then to
    /// `/workspace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Boot the image's systemd, with our agent beside it.
    pub systemd: Option<bool>,
    /// Reads of these paths are audited, beside the usual paths. A folder ends in `/`.
    pub sensitive_paths: Vec<String>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// A shell command.
    pub run: Option<String>,
    /// A file or folder, relative to the template's file.
    pub copy: Option<String>,
    /// Where `copy` goes.
    pub to: Option<String>,
    /// The content of `copy`: a tar that is unpacked at `/`.
    pub upload: Option<Digest>,
    /// Defaults to `root`.
    pub user: Option<String>,
}

impl Definition {
    /// Says what is wrong, apart from missing uploads.
    pub fn check(&self) -> Result<(), String> {
        let has_dockerfile = self.dockerfile.is_some() || self.dockerfile_text.is_some();
        let bases =
            [self.image.is_some(), self.archive.is_some(), has_dockerfile, self.from.is_some()];
        if bases.into_iter().filter(|is_given| *is_given).count() > 1 {
            return Err("give only one of `image`, `archive`, `dockerfile` and `from`".to_owned());
        }
        let has_options =
            self.context.is_some() || self.target.is_some() || !self.build_args.is_empty();
        if has_options && !has_dockerfile && self.devcontainer.is_none() {
            return Err("`context`, `target` and `build_args` need a `dockerfile`".to_owned());
        }
        if self.workdir.as_deref().is_some_and(|folder| !is_absolute(folder)) {
            return Err("`workdir` must be an absolute path without `..`".to_owned());
        }
        if self.steps.len() > MAX_STEPS {
            return Err(format!("there are more than {MAX_STEPS} steps. Join some"));
        }
        let is_watchable = |path: &String| {
            is_absolute(path)
                && (2..=255).contains(&path.len())
                && !path.contains(char::is_whitespace)
        };
        if self.sensitive_paths.len() > MAX_SENSITIVE_PATHS
            || !self.sensitive_paths.iter().all(is_watchable)
        {
            return Err(format!(
                "`sensitive_paths` takes up to {MAX_SENSITIVE_PATHS} absolute paths without spaces"
            ));
        }
        for (step, number) in self.steps.iter().zip(1..) {
            let fault = match (&step.run, &step.copy, &step.to) {
                (Some(_), None, None) => continue,
                (None, Some(_), Some(to)) if is_absolute(to) => continue,
                (None, Some(_), _) => "needs `to`, an absolute path without `..`",
                _ => "needs either `run`, or `copy` and `to`",
            };
            return Err(format!("step {number} {fault}"));
        }
        Ok(())
    }

    /// What the template starts from, for a list of templates.
    pub fn source(&self) -> &str {
        let files = [&self.devcontainer, &self.dockerfile, &self.image, &self.archive];
        let named = files.into_iter().find_map(Option::as_deref);
        let unnamed = self.dockerfile_text.as_ref().map(|_| "a Dockerfile");
        named.or(unnamed).or(self.from.as_ref().map(Name::as_str)).unwrap_or(BASE)
    }
}

pub fn is_absolute(path: &str) -> bool {
    path.starts_with('/') && !path.contains('\0') && !path.split('/').any(|part| part == "..")
}

/// The SHA-256 of some content, as `sha256:HEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct Digest(pub [u8; 32]);

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        let read = text.strip_prefix("sha256:").map(|hex| hex::decode_to_slice(hex, &mut bytes));
        match read {
            Some(Ok(())) => Ok(Self(bytes)),
            _ => Err(format!("{} is not `sha256:` and 64 hex digits", quoted(text))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

crate::serde_as_text!(Digest);
