//! The login for a private registry.

use std::{fs, path::PathBuf};

use anyhow::Result;
use clap::Args;
use docker_credential::DockerCredential;
use paddock_client::saved;
use paddock_protocol::{ImageReference, api::RegistryLogin};
use paddock_text::encoding;
use serde_json::{Value, json};

use crate::commands::input::read_secret;

#[derive(Args)]
pub struct Login {
    /// Log in to the image's registry, with a password from standard input or a hidden prompt.
    /// Without it, what `docker login` saved in its config.json is used
    #[arg(long, value_name = "USER")]
    registry_user: Option<String>,
}

impl Login {
    pub fn find(self, image: Option<&str>) -> Result<Option<RegistryLogin>> {
        match self.registry_user {
            Some(user) => {
                Ok(Some(RegistryLogin { user, password: read_secret("Registry password: ")? }))
            }
            None => Ok(image.and_then(saved_by_docker)),
        }
    }
}

fn saved_by_docker(image: &str) -> Option<RegistryLogin> {
    let folder = saved::variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or(Some(saved::home().ok()?.join(".docker")))?;
    find_in_config(&fs::read(folder.join("config.json")).ok()?, image)
}

fn find_in_config(file: &[u8], image: &str) -> Option<RegistryLogin> {
    let ImageReference { registry, .. } = image.parse().ok()?;
    let saved: Value = serde_json::from_str(&encoding::decode(file)?).ok()?;
    // The library would run any credential helper that the other keys name.
    let logins = json!({ "auths": saved["auths"] }).to_string();
    match docker_credential::get_credential_from_reader(logins.as_bytes(), &registry).ok()? {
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
        let user = |image| Some(find_in_config(file.to_string().as_bytes(), image)?.user);
        assert_eq!(user("alpine").as_deref(), Some("hub"));
        assert_eq!(user("r.test:5000/web").as_deref(), Some("ci"));
        assert_eq!(user("r.test/web"), None);
    }
}
