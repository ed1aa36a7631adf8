//! Files that are too large for Postgres, in a folder or in S3. Each object is named for the team or
//! session that it belongs to, so knowing a digest or an id is no way into another team's files.
//!
//! Every object is a zstd frame. Snapshots have a SHA-256 in Postgres, and other objects have zstd's own
//! checksum, which is checked before any of the object is used.

use std::{
    fs::{self, File},
    io::{self, SeekFrom},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use object_store::{
    ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder,
    buffered::BufWriter, local::LocalFileSystem, path::Path as Key, prefix::PrefixStore,
};
use paddock_protocol::{RunId, SessionId, TeamId, template::Digest};
use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use uuid::Uuid;

use super::config::{Config, S3};
use crate::error::{Error, PlatformError, Result, unless_missing};

const FORMAT: &str = "v1";
/// S3 takes 10,000 parts, so this size limits an object to 320 GiB.
const PART_BYTES: usize = 32 << 20;
const PROBE: &str = "probe";
const PROBE_BYTES: usize = 64 << 10;
const PART_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Objects {
    store: Arc<dyn ObjectStore>,
    /// A folder for this server's own temporary files.
    scratch: PathBuf,
}

pub type Content = BoxStream<'static, Result<Bytes>>;

impl Objects {
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let objects = Self::beside_server(config)?;
        let _ = fs::remove_dir_all(&objects.scratch);
        [objects.scratch.clone(), objects.recording_drafts()]
            .iter()
            .try_for_each(fs::create_dir_all)?;
        Ok(objects)
    }

    /// Leaves the temporary files of a server that may be running alone.
    pub fn beside_server(config: &Config) -> anyhow::Result<Self> {
        let folder = config.state_dir.join("objects");
        let scratch = config.state_dir.join("scratch");
        fs::create_dir_all(&folder)?;
        let store: Arc<dyn ObjectStore> = match &config.s3 {
            Some(s3) => Arc::new(PrefixStore::new(connect(s3)?, FORMAT)),
            None => Arc::new(PrefixStore::new(
                LocalFileSystem::new_with_prefix(folder)?.with_fsync(true),
                FORMAT,
            )),
        };
        Ok(Self { store, scratch })
    }

    /// The folder of the recordings that are still being written.
    pub fn recording_drafts(&self) -> PathBuf {
        self.scratch.with_file_name("recording")
    }

    /// Writes `content` to a local file, which is removed when its path is dropped.
    pub async fn draft(&self, content: impl Stream<Item = Result<Bytes>>) -> Result<TempPath> {
        let (file, draft) = NamedTempFile::new_in(&self.scratch)?.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        let mut content = pin!(content);
        while let Some(bytes) = content.try_next().await? {
            file.write_all(&bytes).await?;
        }
        file.flush().await?;
        Ok(draft)
    }

    async fn convert(
        &self,
        from: &Path,
        how: fn(File, &File) -> io::Result<()>,
    ) -> io::Result<TempPath> {
        let from = File::open(from)?;
        let to = NamedTempFile::new_in(&self.scratch)?;
        tokio::task::spawn_blocking(move || how(from, to.as_file()).map(|()| to.into_temp_path()))
            .await?
    }

    /// Stores content that is compressed already. The object appears whole or not at all. Returns the
    /// object's SHA-256.
    pub async fn put_compressed(
        &self,
        key: &Key,
        content: impl Stream<Item = Result<Bytes>>,
    ) -> Result<[u8; 32]> {
        let mut writer = BufWriter::with_capacity(self.store.clone(), key.clone(), PART_BYTES)
            .with_max_concurrency(2);
        let mut hash = Sha256::new();
        let mut content = pin!(content);
        let written = async {
            while let Some(bytes) = content.try_next().await? {
                hash.update(&bytes);
                writer.put(bytes).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = written.await {
            let _ = writer.abort().await;
            return Err(error);
        }
        writer.shutdown().await.map_err(store_unavailable)?;
        Ok(hash.finalize().into())
    }

    pub async fn read_compressed(&self, key: &Key) -> Result<Content> {
        Ok(self.store.get(key).await?.into_stream().err_into().boxed())
    }

    pub async fn put(&self, key: &Key, file: &Path) -> Result<()> {
        let compress = |mut from: File, to: &File| {
            let mut encoder = zstd::Encoder::new(to, 1)?;
            encoder.include_checksum(true)?;
            io::copy(&mut from, &mut encoder).and(encoder.finish()).map(drop)
        };
        let compressed = self.convert(file, compress).await?;
        self.put_compressed(key, read_file(&compressed, 0, u64::MAX).await?).await.map(drop)
    }

    /// Returns a local copy of an object, decompressed and checked.
    pub async fn get(&self, key: &Key) -> Result<TempPath> {
        let compressed = self.draft(self.read_compressed(key).await?).await?;
        let plain = self.convert(&compressed, |from, to| zstd::stream::copy_decode(from, to)).await;
        plain.map_err(|error| match error.raw_os_error() {
            Some(_) => error.into(),
            None => Error::from(PlatformError::ObjectDamaged {
                key: key.to_string(),
                error: error.to_string(),
            }),
        })
    }

    pub async fn read(&self, key: &Key) -> Result<Content> {
        read_file(&self.get(key).await?, 0, u64::MAX).await
    }

    pub async fn bytes(&self, key: &Key) -> Result<Vec<u8>> {
        Ok(tokio::fs::read(&self.get(key).await?).await?)
    }

    pub async fn exists(&self, key: &Key) -> Result<bool> {
        Ok(unless_missing(self.store.head(key).await.map_err(Error::from))?.is_some())
    }

    pub async fn remove(&self, key: &Key) -> Result<()> {
        unless_missing(self.store.delete(key).await.map_err(Error::from)).map(drop)
    }

    /// Removes every object of these runs, also any that a server left when it died or lost its lease.
    pub async fn remove_of_runs(&self, runs: &[RunId]) -> Result<()> {
        let prefixes = Vec::from_iter(runs.iter().map(|run| format!("runs/{run}.")));
        let Some(first) = prefixes.iter().min() else { return Ok(()) };
        let mut objects = self.store.list_with_offset(Some(&"runs".into()), &first.as_str().into());
        while let Some(object) = objects.try_next().await? {
            if prefixes.iter().any(|prefix| object.location.as_ref().starts_with(prefix)) {
                self.remove(&object.location).await?;
            }
        }
        Ok(())
    }

    /// Fails if the store takes no writes. A full disk would still take an empty file.
    pub async fn probe(&self) -> Result<()> {
        // Random bytes keep their size when they are compressed.
        let content: Bytes = std::iter::repeat_with(rand::random::<u8>).take(PROBE_BYTES).collect();
        let draft = self.draft(futures_util::stream::iter([Ok(content)])).await?;
        self.put(&PROBE.into(), &draft).await
    }

    /// Every object but the probe, in no order.
    pub fn list(&self) -> BoxStream<'static, Result<ObjectMeta>> {
        let objects = self.store.list(None).err_into();
        objects.try_filter(|object| std::future::ready(object.location.as_ref() != PROBE)).boxed()
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        match error {
            object_store::Error::NotFound { .. } => PlatformError::ObjectNotFound.into(),
            error => store_unavailable(error),
        }
    }
}

pub fn recording(session: SessionId, id: Uuid) -> Key {
    format!("recordings/{session}.{id}.cast.zst").into()
}

/// The key of one of a run's objects. A run's row has the names of its bundles, its diff and the record of
/// its set-up.
pub fn of_run(run: RunId, name: &str) -> Key {
    format!("runs/{run}.{name}.zst").into()
}

pub fn upload(team: TeamId, digest: Digest) -> Key {
    format!("uploads/{team}-{}.zst", hex::encode(digest.0)).into()
}

/// In hex. `None` if the key is not an upload's.
pub fn digest_of_upload(key: &str) -> Option<&str> {
    key.strip_prefix("uploads/")?.strip_suffix(".zst")?.rsplit('-').next()
}

pub fn pack(id: Uuid) -> Key {
    format!("snapshots/{id}.tar.zst").into()
}

fn connect(s3: &S3) -> object_store::Result<impl ObjectStore> {
    let options =
        object_store::ClientOptions::new().with_timeout(PART_TIMEOUT).with_allow_http(true);
    let builder = AmazonS3Builder::new()
        .with_bucket_name(s3.bucket.trim())
        .with_region(s3.region.as_deref().unwrap_or("us-east-1").trim())
        .with_access_key_id(s3.access_key_id.trim())
        .with_secret_access_key(s3.secret_access_key.expose().trim())
        .with_client_options(options)
        .with_retry(RetryConfig { max_retries: 4, ..RetryConfig::default() });
    match &s3.endpoint {
        Some(url) => builder.with_endpoint(url.as_str().trim_end_matches('/')).build(),
        None => builder.build(),
    }
}

fn store_unavailable(cause: impl std::fmt::Display) -> Error {
    tracing::warn!("the object store: {cause}");
    Error::from(PlatformError::StoreUnavailable).caused_by(format!("the object store: {cause}"))
}

pub async fn read_file(path: &Path, offset: u64, length: u64) -> Result<Content> {
    let mut file = tokio::fs::File::open(path).await?;
    file.seek(SeekFrom::Start(offset)).await?;
    Ok(ReaderStream::with_capacity(file.take(length), 1 << 16).err_into().boxed())
}
