//! OCI images, from a registry or an archive. The server reads only their manifests and configurations.

pub mod archive;
mod manifest;
mod registry;
pub mod source;

use std::collections::{BTreeMap, BTreeSet};

use paddock_protocol::{ImageReference, api::RegistryLogin};

use self::{
    manifest::{Blob, MAX_DOCUMENT_BYTES, Manifest, verified},
    registry::Repository,
    source::{OciImage, Source},
};
use crate::{
    error::{Error, Result, TemplateError},
    platform::outbound::Guard,
};

/// The login for each registry, by its host and port.
pub struct Logins(BTreeMap<String, RegistryLogin>);

impl Logins {
    /// A login that names no registry must not be shown to a registry that it is not for.
    pub fn new(
        unnamed: Option<RegistryLogin>,
        named: BTreeMap<String, RegistryLogin>,
        registries: BTreeSet<String>,
    ) -> Result<Self> {
        if unnamed.is_some() && registries.len() > 1 {
            return Err(Error::invalid(
                "the build pulls from several registries. Give `registry_logins` in place of `registry_login`",
            ));
        }
        let named =
            named.into_iter().map(|(host, login)| (ImageReference::registry_at(&host), login));
        Ok(Self(registries.into_iter().zip(unnamed).chain(named).collect()))
    }
}

pub async fn pull(
    name: &str,
    reference: &ImageReference,
    logins: &Logins,
    guard: Guard,
) -> Result<OciImage> {
    let login = logins.0.get(&reference.registry).cloned();
    let repository = Repository::new(&reference.registry, &reference.repository, login, guard)?;
    let mut version = reference.version.clone();
    for _ in 0..3 {
        let content = repository.get("manifests", &version).await?;
        let content = verified(content, MAX_DOCUMENT_BYTES, version.parse().ok());
        let document = manifest::collect(content).await?;
        match manifest::from_json(&document)? {
            Manifest::Index { manifests } => {
                version = Blob::for_our_platform(manifests)?
                    .digest
                    .map(|digest| digest.to_string())
                    .unwrap_or_default();
            }
            Manifest::Image { config, layers } => {
                let source = Source::Registry(Box::new(repository));
                let mut image = OciImage::new(name, source, &config, layers).await?;
                image.manifest = document;
                return Ok(image);
            }
        }
    }
    Err(TemplateError::bad_image("the registry's indexes lead to no image"))
}
