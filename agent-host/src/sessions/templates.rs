//! Boots each template once for each size, so that sessions can be restored instead of booted.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use paddock_protocol::{
    Resources, SessionId, SnapshotId,
    guest::{Identity, Request},
    host_link::{Image, Spec},
    template,
};
use tracing::Instrument;

use crate::{
    config::Config,
    egress::EgressHandle,
    images::{self, short_hash},
    lock,
    platform::{files, threads},
    storage::{Folder, Snapshot, SnapshotStore, Store, reflink},
    vm::Launcher,
};

/// Snapshots beyond this many are removed, least recently used first.
const KEPT: usize = 8;
/// A snapshot that has not been used for this long is removed.
const UNUSED_LIFETIME: Duration = Duration::from_hours(7 * 24);
/// A snapshot that was handed out this recently may be about to be restored.
const IN_USE: Duration = Duration::from_secs(600);
const CACHE_SCAN_INTERVAL: Duration = Duration::from_secs(5);

type Build = Shared<BoxFuture<'static, Result<(), String>>>;

pub struct Templates {
    store: Store,
    launcher: Arc<Launcher>,
    egress: Arc<EgressHandle>,
    config: Config,
    imports: tokio::sync::Mutex<()>,
    builds: Mutex<HashMap<PathBuf, Build>>,
    /// The built-in templates that were in the cache at the last scan.
    ready: Mutex<Vec<String>>,
}

impl Templates {
    pub fn new(
        store: Store,
        launcher: Arc<Launcher>,
        egress: Arc<EgressHandle>,
        config: Config,
    ) -> Arc<Self> {
        let templates = Arc::new(Self {
            ready: Mutex::new(scan_cache(&config.cache_dir)),
            store,
            launcher,
            egress,
            config,
            imports: Default::default(),
            builds: Mutex::default(),
        });
        tokio::spawn(templates.clone().keep_scanning_cache());
        templates
    }

    /// The disk that sessions of this image start with. `progress` hears of anything slow.
    pub async fn disk(self: &Arc<Self>, image: &Image, progress: impl Fn(&str)) -> Result<PathBuf> {
        let name = match image {
            Image::BuiltIn(name) => name.as_str(),
            Image::Layer(id) => {
                let disk = SnapshotStore(self.store.clone()).named(*id).disk();
                ensure!(disk.exists(), "its template is not on the host. Build that again");
                return Ok(disk);
            }
        };
        let (recipe, file) = match name {
            template::BASE => (images::BASE, "disk.ext4"),
            template::BLANK => (images::BASE, "blank.ext4"),
            template::DEV => (images::DEV, "disk.ext4"),
            other => bail!("this host has no template {other}"),
        };
        if !recipe.folder(&self.config.cache_dir).exists() {
            ensure!(
                !self.config.emulated,
                "the emulated host gets {name} from `paddock up --with-dev`"
            );
            progress("building the template from Debian's packages, once");
            // Outside the import's lock, so that sessions of other templates do not wait for the
            // build.
            let cache = self.config.cache_dir.clone();
            threads::run_to_end(async move { recipe.build(&cache).await }).await??;
        }
        let templates = self.clone();
        let import = async move {
            let _lock = templates.imports.lock().await;
            recipe.import(&templates.config.cache_dir, &templates.store).await
        };
        Ok(threads::run_to_end(import).await??.join(file))
    }

    /// The built-in templates that have been built. Touches no file, since heartbeats carry the
    /// list.
    pub fn ready(&self) -> Vec<String> {
        lock(&self.ready).clone()
    }

    /// Other processes also build into the cache.
    async fn keep_scanning_cache(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CACHE_SCAN_INTERVAL).await;
            let cache = self.config.cache_dir.clone();
            if let Ok(ready) = tokio::task::spawn_blocking(move || scan_cache(&cache)).await {
                *lock(&self.ready) = ready;
            }
        }
    }

    pub async fn built_in(self: &Arc<Self>, name: &str) -> Result<PathBuf> {
        self.disk(&Image::BuiltIn(name.parse()?), |_| {}).await
    }

    /// Removes the snapshots that were booted from a layer.
    pub async fn forget(&self, layer: SnapshotId) -> Result<()> {
        for folder in files::list(&self.store.templates())? {
            if files::name_starts_with(&folder, &layer.to_string()) {
                SnapshotStore(self.store.clone()).remove(&Snapshot(folder)).await?;
            }
        }
        Ok(())
    }

    pub async fn snapshot(
        self: &Arc<Self>,
        spec: &Spec,
        progress: impl Fn(&str),
    ) -> Result<Snapshot> {
        let image = self.disk(&spec.image, &progress).await?;
        let key = format!("{} {} {}", image.display(), spec.size, self.launcher.vmm.snapshot_key());
        let source = image.parent().and_then(Path::file_name).unwrap_or_default().display();
        let snapshot = Snapshot(
            self.store.templates().join(format!("{source}-{}", short_hash(key.as_bytes()))),
        );
        if !snapshot.0.exists() {
            progress("booting the template, once for this size");
            let build = self.shared_build(image, spec.size, &snapshot);
            build.await.map_err(|error| anyhow!("cannot boot the template: {error}"))?;
        }
        files::touch(&snapshot.0)?;
        Ok(snapshot)
    }

    /// The build has its own task, and so outlasts the deletion of any session that is waiting.
    fn shared_build(self: &Arc<Self>, image: PathBuf, size: Resources, target: &Snapshot) -> Build {
        let templates = self.clone();
        let key = target.0.clone();
        let start = || {
            let build = async move {
                let builder = templates.clone();
                let target = Snapshot(key.clone());
                let built = threads::run(async move { builder.build(image, size, target).await })
                    .await
                    .flatten();
                lock(&templates.builds).remove(&key);
                built.map_err(|error| format!("{error:#}"))
            };
            let task = tokio::spawn(build.in_current_span());
            task.map(|joined| joined.map_err(|error| error.to_string())?).boxed().shared()
        };
        lock(&self.builds).entry(target.0.clone()).or_insert_with(start).clone()
    }

    async fn build(&self, image: PathBuf, size: Resources, target: Snapshot) -> Result<()> {
        if target.0.exists() {
            return Ok(());
        }
        self.store.require_room(size.memory, "its snapshot")?;
        let folder = Folder(self.store.scratch());
        let built = async {
            let draft = Snapshot(folder.0.join("snapshot"));
            fs::create_dir_all(&draft.0)?;
            reflink(&image, &folder.disk(), 0o600).await?.set_len(size.disk.bytes())?;
            let prepared = self.launcher.prepare(&folder, size).await?;
            // Each session then finds its authorities trusted, and the files of its identity
            // cached.
            let identity = Identity {
                session: SessionId::generate(),
                hostname: "template".parse()?,
                time: SystemTime::now(),
                entropy: rand::random(),
                trusted_cas: self.egress.trusted_cas(),
                volumes: Vec::new(),
                is_template: true,
                has_lost_connections: false,
            };
            let vm = self
                .launcher
                .launch(prepared, None, || Request::Identify(identity.clone()))
                .await?;
            // After a sync, the snapshot's disk also boots without its memory.
            vm.guest
                .deadlines
                .within(60.0, "it did not sync", vm.guest.call(|| Request::Sync))
                .await?;
            vm.freeze_into(&draft).await?;
            files::sync(&draft.0)?;
            fs::rename(&draft.0, &target.0).context("cannot keep the snapshot")
        }
        .await;
        self.launcher.clear(&folder).await?;
        files::remove_folder(&folder.0).await?;
        built?;
        self.evict().await
    }

    /// While less than an eighth of the store is free, only the snapshots that are in use stay.
    pub async fn evict(&self) -> Result<()> {
        let kept = if self.store.free()?.0 < self.store.size()?.0 / 8 { 0 } else { KEPT };
        let folders = files::list(&self.store.templates())?.into_iter();
        let mut by_age = Vec::from_iter(folders.filter_map(|it| Some((files::age(&it).ok()?, it))));
        by_age.sort();
        for (place, (age, folder)) in by_age.into_iter().enumerate() {
            let lifetime = if place < kept { UNUSED_LIFETIME } else { IN_USE };
            if age > lifetime {
                SnapshotStore(self.store.clone()).remove(&Snapshot(folder)).await?;
            }
        }
        Ok(())
    }
}

fn scan_cache(cache: &Path) -> Vec<String> {
    [(template::BASE, images::BASE), (template::DEV, images::DEV)]
        .into_iter()
        .filter(|(_, recipe)| recipe.folder(cache).exists())
        .map(|(name, _)| name.to_owned())
        .collect()
}
