//! The documents of the OCI image format, and checking content against them.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use paddock_protocol::{guest::LayerCompression, template::Digest, text::quoted};
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};

use crate::{
    error::{Error, Result, TemplateError},
    platform::objects::Content,
};

pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Deserialize)]
pub struct Blob {
    /// Old archives from Docker have no digests.
    pub digest: Option<Digest>,
    pub size: u64,
    #[serde(rename = "mediaType", default)]
    pub media_type: String,
    /// Where the blob starts within an archive.
    #[serde(skip)]
    pub offset: u64,
    platform: Option<Platform>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
}

/// An index of manifests, or one manifest.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Manifest {
    Index { manifests: Vec<Blob> },
    Image { config: Blob, layers: Vec<Blob> },
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        (self.os.as_str(), self.architecture.as_str()) == ("linux", "amd64")
    }
}

impl Blob {
    pub fn at(offset: u64, size: u64) -> Self {
        Self { digest: None, size, media_type: String::new(), offset, platform: None }
    }

    /// OCI's media types end in `.tar+gzip`, and Docker's in `.tar.gzip`.
    pub fn compression(&self) -> Result<LayerCompression> {
        match self.media_type.rsplit_once(".tar").map(|(_, suffix)| suffix) {
            Some("") => Ok(LayerCompression::None),
            Some("+gzip" | ".gzip") => Ok(LayerCompression::Gzip),
            Some("+zstd" | ".zstd") => Ok(LayerCompression::Zstd),
            _ => Err(TemplateError::bad_image(format!(
                "the image has a layer of the type {}. Only a tar, plain or in gzip or zstd, can be unpacked",
                quoted(&self.media_type)
            ))),
        }
    }

    pub fn for_our_platform(manifests: Vec<Self>) -> Result<Self> {
        let ours =
            manifests.into_iter().find(|blob| blob.platform.as_ref().is_none_or(Platform::is_ours));
        ours.ok_or_else(other_platform)
    }
}

pub fn other_platform() -> Error {
    TemplateError::bad_image(
        "the image is not for linux/amd64. Build it with `--platform linux/amd64`",
    )
}

/// Ends with an error if the content is longer than `limit`, or does not have this digest.
pub fn verified(content: Content, limit: u64, digest: Option<Digest>) -> Content {
    let next = move |(mut content, mut hash, mut length): (Content, Sha256, u64)| async move {
        let bytes = content.try_next().await?;
        length += bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
        match bytes {
            Some(bytes) if length <= limit => {
                hash.update(&bytes);
                Ok(Some((bytes, (content, hash, length))))
            }
            None if digest.is_none_or(|digest| digest.0 == *hash.finalize()) => Ok(None),
            _ => Err(TemplateError::bad_image(
                "part of the image is damaged: it does not match its size or digest",
            )),
        }
    };
    stream::try_unfold((content, Sha256::new(), 0), next).boxed()
}

pub async fn parse<T: DeserializeOwned>(content: Content) -> Result<T> {
    from_json(&collect(content).await?)
}

pub async fn collect(content: Content) -> Result<Vec<u8>> {
    let bytes: Vec<Bytes> = verified(content, MAX_DOCUMENT_BYTES, None).try_collect().await?;
    Ok(bytes.concat())
}

pub fn from_json<T: DeserializeOwned>(document: &[u8]) -> Result<T> {
    serde_json::from_slice(document).map_err(|error| {
        TemplateError::bad_image(format!("that is not a container image: {error}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layers_compression_is_what_its_media_type_declares() {
        for (media_type, expected) in [
            ("application/vnd.oci.image.layer.v1.tar", Some(LayerCompression::None)),
            ("application/vnd.oci.image.layer.v1.tar+gzip", Some(LayerCompression::Gzip)),
            ("application/vnd.oci.image.layer.v1.tar+zstd", Some(LayerCompression::Zstd)),
            ("application/vnd.docker.image.rootfs.diff.tar.gzip", Some(LayerCompression::Gzip)),
            ("application/vnd.oci.image.layer.v1.tar+gzip+encrypted", None),
            ("application/wasm", None),
            ("", None),
        ] {
            let layer = Blob { media_type: media_type.to_owned(), ..Blob::at(0, 0) };
            assert_eq!(layer.compression().ok(), expected, "{media_type}");
        }
    }
}
