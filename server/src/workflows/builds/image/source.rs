//! An image that has been opened, and where its blobs come from.

use paddock_protocol::{Mebibytes, template::Digest};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    manifest::{Blob, Platform, other_platform, parse, verified},
    registry::Repository,
};
use crate::{
    error::{Result, TemplateError},
    platform::objects::{Content, read_file},
};

const MAX_LAYERS: usize = 256;

pub struct OciImage {
    pub name: String,
    /// As the registry sent it. An archive's is empty.
    pub manifest: Vec<u8>,
    pub config: Blob,
    /// Whether the image has `ONBUILD` instructions.
    pub has_triggers: bool,
    pub layers: Vec<Blob>,
    source: Source,
}

pub enum Source {
    Registry(Box<Repository>),
    Archive(tempfile::TempPath, Digest),
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Container>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(rename = "OnBuild")]
    triggers: Option<Vec<String>>,
}

impl Source {
    async fn read(&self, blob: &Blob) -> Result<Content> {
        let content = match (self, blob.digest) {
            (Self::Registry(repository), Some(digest)) => {
                repository.get("blobs", &digest.to_string()).await?
            }
            (Self::Registry(_), None) => {
                return Err(TemplateError::bad_image("the image has a layer without a digest"));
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
        let Configuration { platform, config: container } = source.document(config).await?;
        if !platform.is_ours() {
            return Err(other_platform());
        }
        let triggers = container.and_then(|container| container.triggers);
        Ok(Self {
            name: name.to_owned(),
            manifest: Vec::new(),
            config: config.clone(),
            has_triggers: triggers.is_some_and(|triggers| !triggers.is_empty()),
            layers,
            source,
        })
    }

    /// Layers that only turn out too large as they are unpacked fill the builder's disk instead.
    pub fn check_fit(&self, disk: Mebibytes) -> Result<()> {
        let bytes = self.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        if self.layers.len() > MAX_LAYERS || bytes > disk.bytes() {
            let count = self.layers.len();
            let size = Mebibytes::from_bytes(bytes);
            return Err(TemplateError::bad_image(format!(
                "the image has {count} layers of {size} in all, and there is room for {MAX_LAYERS} and {disk}. \
                 Raise `disk` in the template, or give `--disk`"
            )));
        }
        Ok(())
    }

    pub fn identity(&self) -> String {
        match &self.source {
            Source::Registry(_) => {
                let blobs = self.layers.iter().chain([&self.config]);
                format!("{:?}", Vec::from_iter(blobs.map(|blob| blob.digest)))
            }
            Source::Archive(_, digest) => format!("{digest} {}", self.config.offset),
        }
    }

    /// The log's line for a layer that is about to be read.
    pub fn progress(&self, number: usize, layer: &Blob) -> String {
        format!("layer {number} of {}, {} bytes\n", self.layers.len(), layer.size)
    }

    pub async fn read(&self, layer: &Blob) -> Result<Content> {
        self.source.read(layer).await
    }
}
