//! OCI images, from a registry or an archive. The server reads only their manifests and configurations.

pub mod archive;
mod manifest;
mod registry;
pub mod source;

use ipnet::IpNet;
use paddock_protocol::{ImageReference, api::RegistryLogin};

use self::{
    manifest::{Blob, MAX_DOCUMENT_BYTES, Manifest, verified},
    registry::Repository,
    source::{OciImage, Source},
};
use crate::error::{Result, TemplateError};

pub async fn pull(
    reference: &str,
    login: Option<RegistryLogin>,
    permitted: &[IpNet],
) -> Result<OciImage> {
    let ImageReference { registry, repository, mut version } = reference
        .parse::<ImageReference>()
        .map_err(|error| TemplateError::bad_image(error.to_string()))?;
    let repository = Repository::new(&registry, &repository, login, permitted)?;
    for _ in 0..3 {
        let content = repository.get("manifests", &version).await?;
        match manifest::parse(verified(content, MAX_DOCUMENT_BYTES, version.parse().ok())).await? {
            Manifest::Index { manifests } => {
                version = Blob::for_our_platform(manifests)?
                    .digest
                    .map(|digest| digest.to_string())
                    .unwrap_or_default();
            }
            Manifest::Image { config, layers } => {
                return OciImage::new(
                    reference.trim(),
                    Source::Registry(Box::new(repository)),
                    &config,
                    layers,
                )
                .await;
            }
        }
    }
    Err(TemplateError::bad_image("the registry's indexes lead to no image"))
}
