//! The logins for private registries.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use anyhow::{Result, bail};
use clap::Args;
use docker_credential::DockerCredential;
use paddock_client::saved;
use paddock_protocol::{ImageReference, api::RegistryLogin, dockerfile, template::Definition};
use paddock_text::encoding;
use serde_json::{Value, json};

use crate::commands::input::read_secret;

#[derive(Args, Default)]
pub struct Login {
    /// Log in to the image's registry, with a password from standard input or a hidden prompt.
    /// Without this flag, what `docker login` saved in its config.json is used
    #[arg(long, value_name = "USER")]
    registry_user: Option<String>,
    /// The registry that --registry-user is for, if a Dockerfile pulls from several
    #[arg(long, value_name = "HOST", requires = "registry_user")]
    registry: Option<String>,
}

impl Login {
    /// The logins for the registries that the build pulls from, and for no others.
    pub fn find(self, definition: &Definition) -> Result<BTreeMap<String, RegistryLogin>> {
        let registries = dockerfile::registries(definition).map_err(anyhow::Error::msg)?;
        let saved = |registry: &String| Some((registry.clone(), saved_by_docker(registry)?));
        let mut logins: BTreeMap<_, _> = registries.iter().filter_map(saved).collect();
        if let Some(user) = self.registry_user.filter(|_| !registries.is_empty()) {
            let registry = choose(&registries, self.registry.as_deref())?;
            let password = read_secret("Registry password: ")?;
            logins.insert(registry, RegistryLogin { user, password });
        }
        Ok(logins)
    }
}

/// A password goes to one registry, and which one is never guessed.
fn choose(registries: &BTreeSet<String>, named: Option<&str>) -> Result<String> {
    let named = named.map(ImageReference::registry_at);
    let fitting = registries.iter().filter(|it| named.as_ref().is_none_or(|named| named == *it));
    match Vec::from_iter(fitting)[..] {
        [registry] => Ok(registry.clone()),
        _ => bail!(
            "the build pulls from {}. Say which of those the login is for, with `--registry`",
            Vec::from_iter(registries.iter().map(String::as_str)).join(", ")
        ),
    }
}

fn saved_by_docker(registry: &str) -> Option<RegistryLogin> {
    let folder = saved::variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or(Some(saved::home().ok()?.join(".docker")))?;
    find_in_config(&fs::read(folder.join("config.json")).ok()?, registry)
}

fn find_in_config(file: &[u8], registry: &str) -> Option<RegistryLogin> {
    let saved: Value = serde_json::from_str(&encoding::decode(file)?).ok()?;
    // The library would run any credential helper that the other keys name.
    let logins = json!({ "auths": saved["auths"] }).to_string();
    match docker_credential::get_credential_from_reader(logins.as_bytes(), registry).ok()? {
        DockerCredential::UsernamePassword(user, password) => {
            Some(RegistryLogin { user, password })
        }
        DockerCredential::IdentityToken(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_gets_only_its_own_registrys_saved_login_and_no_helper_is_asked() {
        let file = json!({
            "auths": {
                "https://index.docker.io/v1/": { "auth": "aHViOnB3" },
                "r.test:5000": { "auth": "Y2k6cHc=" },
            },
            "credHelpers": { "r.test:5000": "missing" },
        });
        let user = |image: &str| {
            let ImageReference { registry, .. } = image.parse().unwrap();
            Some(find_in_config(file.to_string().as_bytes(), &registry)?.user)
        };
        assert_eq!(user("alpine").as_deref(), Some("hub"));
        assert_eq!(user("r.test:5000/web").as_deref(), Some("ci"));
        assert_eq!(user("r.test/web"), None);
    }

    #[test]
    fn a_password_goes_only_to_the_registry_that_it_is_for() {
        let both = BTreeSet::from(["index.docker.io", "r.test"].map(str::to_owned));
        assert_eq!(choose(&both, Some("docker.io")).unwrap(), "index.docker.io");
        assert!(choose(&both, None).is_err() && choose(&both, Some("s.test")).is_err());
    }
}
