//! An OCI image, from a registry or an archive. Only its manifest and configuration are read here.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use paddock_protocol::{Mebibytes, guest::LayerCompression, template::Digest, text::quoted};
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};

use super::registry::Repository;
use crate::{
    error::{Error, Result},
    platform::objects::{Content, read_file},
};

pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;

pub struct OciImage {
    pub name: String,
    pub env: BTreeMap<String, String>,
    pub layers: Vec<Blob>,
    source: Source,
}

pub enum Source {
    Registry(Box<Repository>),
    Archive(tempfile::TempPath, Digest),
}

#[derive(Clone, Debug, Deserialize)]
pub struct Blob {
    /// Old archives from Docker have none.
    pub digest: Option<Digest>,
    pub size: u64,
    #[serde(rename = "mediaType", default)]
    pub media_type: String,
    /// Within an archive.
    #[serde(skip)]
    pub offset: u64,
    platform: Option<Platform>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Platform {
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

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Container>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(rename = "Env")]
    env: Option<Vec<String>>,
}

impl Platform {
    fn is_ours(&self) -> bool {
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
            _ => Err(Error::invalid(format!(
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

fn other_platform() -> Error {
    Error::invalid("the image is not for linux/amd64. Build it with `--platform linux/amd64`")
}

impl Source {
    async fn read(&self, blob: &Blob) -> Result<Content> {
        let content = match (self, blob.digest) {
            (Self::Registry(repository), Some(digest)) => {
                repository.get("blobs", &digest.to_string()).await?
            }
            (Self::Registry(_), None) => {
                return Err(Error::invalid("the image has a layer without a digest"));
            }
            (Self::Archive(file, _), _) => read_file(file, blob.offset, blob.size).await?,
        };
        Ok(verified(content, blob.size, blob.digest))
    }

    pub async fn document<T: DeserializeOwned>(&self, blob: &Blob) -> Result<T> {
        parse(self.read(blob).await?).await
    }
}

impl OciImage {
    pub async fn new(name: &str, source: Source, config: &Blob, layers: Vec<Blob>) -> Result<Self> {
        let Configuration { platform, config } = source.document(config).await?;
        if !platform.is_ours() {
            return Err(other_platform());
        }
        let variables = config.and_then(|config| config.env).unwrap_or_default();
        let pairs = variables.iter().filter_map(|variable| variable.split_once('='));
        // These describe the container's user and name, and a session has its own.
        let pairs = pairs.filter(|(name, _)| !["HOME", "HOSTNAME", "USER"].contains(name));
        let env = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Ok(Self { name: name.to_owned(), env, layers, source })
    }

    /// Layers that only turn out too large as they are unpacked fill the builder's disk instead.
    pub fn check_fit(&self, disk: Mebibytes) -> Result<()> {
        let bytes = self.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        if self.layers.len() > MAX_LAYERS || bytes > disk.bytes() {
            let (count, size) = (self.layers.len(), Mebibytes::from_bytes(bytes));
            return Err(Error::invalid(format!(
                "the image has {count} layers of {size} in all, and there is room for {MAX_LAYERS} and {disk}. \
                 Raise `disk` in the template"
            )));
        }
        Ok(())
    }

    pub fn identity(&self) -> String {
        match &self.source {
            Source::Registry(_) => {
                format!("{:?}", self.layers.iter().map(|layer| layer.digest).collect::<Vec<_>>())
            }
            Source::Archive(_, digest) => digest.to_string(),
        }
    }

    pub async fn read(&self, layer: &Blob) -> Result<Content> {
        self.source.read(layer).await
    }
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
            _ => Err(Error::invalid(
                "part of the image is damaged: it does not match its size or digest",
            )),
        }
    };
    stream::try_unfold((content, Sha256::new(), 0), next).boxed()
}

pub async fn parse<T: DeserializeOwned>(content: Content) -> Result<T> {
    let bytes: Vec<Bytes> = verified(content, MAX_DOCUMENT_BYTES, None).try_collect().await?;
    serde_json::from_slice(&bytes.concat())
        .map_err(|error| Error::invalid(format!("that is not a container image: {error}")))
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
