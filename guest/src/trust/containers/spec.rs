//! A container as its `config.json` describes it, and its files as seen from outside.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use anyhow::Result;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    atomic_file,
    trust::stores::{self, keystore},
};

/// The keystores that Debian's and Red Hat's JDKs share.
const SYSTEM_KEYSTORES: &[&str] = &["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
const JDK_PARENTS: &[&str] = &["/usr/lib/jvm", "/usr/java", "/opt", "/opt/java"];

/// Each part keeps the keys that it does not know, for the runtime.
#[derive(Serialize, Deserialize)]
pub struct Spec {
    root: Root,
    pub process: Process,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Root {
    path: PathBuf,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    #[serde(default)]
    env: Vec<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub destination: PathBuf,
    #[serde(rename = "type", default)]
    pub kind: String,
    #[serde(default)]
    pub source: PathBuf,
    #[serde(default)]
    pub options: Vec<String>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Process {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn set(&mut self, name: &str, value: &str) {
        let start = format!("{name}=");
        self.env.retain(|entry| !entry.starts_with(&start));
        self.env.push(start + value);
    }

    pub fn uid(&self) -> u32 {
        self.other.get("user").and_then(|user| user["uid"].as_u64()).unwrap_or(0) as u32
    }
}

impl Mount {
    pub fn is_bind(&self) -> bool {
        self.kind == "bind"
            || self.options.iter().any(|option| option == "bind" || option == "rbind")
    }
}

pub struct Container {
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub spec: Spec,
    /// Health checks and `docker exec` run the wrapper several times at once.
    lock_file: File,
}

impl Container {
    pub fn open(bundle: &Path) -> Result<Self> {
        let spec: Spec = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
        let rootfs = bundle.join(&spec.root.path).canonicalize()?;
        Ok(Self { bundle: bundle.to_owned(), rootfs, spec, lock_file: File::open(bundle)? })
    }

    /// Runs `work` while no other wrapper works on this container.
    pub fn with_lock<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.lock_file.lock()?;
        let outcome = work();
        self.lock_file.unlock()?;
        outcome
    }

    pub fn save(&self) -> Result<()> {
        atomic_file::rewrite(&self.bundle.join("config.json"), &serde_json::to_vec(&self.spec)?)
    }

    /// The mount that the container sees at `path`.
    pub fn mount_at(&self, path: &Path) -> Option<&Mount> {
        self.spec.mounts.iter().rev().find(|mount| path.starts_with(&mount.destination))
    }

    /// Where `path` is in the root filesystem, unless it is missing or a mount hides it. Links are
    /// followed as the container would resolve them, and so never lead out.
    pub fn in_rootfs(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let inside = self.resolve(path.as_ref())?;
        self.mount_at(&inside)
            .is_none()
            .then(|| self.rootfs.join(inside.strip_prefix("/").unwrap_or(&inside)))
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let root = File::open(&self.rootfs).ok()?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let file = openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
        let outside = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        Some(Path::new("/").join(outside.strip_prefix(&self.rootfs).ok()?))
    }

    /// The text that the container would read at `path`, from its image or from a volume.
    pub fn read(&self, path: &str) -> Option<String> {
        let inside = self.resolve(path.as_ref()).unwrap_or_else(|| path.into());
        let outside = match self.mount_at(&inside) {
            Some(mount) if !mount.is_bind() => return None,
            Some(mount) => {
                mount.source.iter().chain(inside.strip_prefix(&mount.destination).ok()?).collect()
            }
            None => self.in_rootfs(&inside)?,
        };
        Some(String::from_utf8_lossy(&stores::read(&outside).ok()?).into_owned())
    }

    /// The keystores of the JDKs that are in the usual places, or that the variables lead to.
    pub fn keystores(&self) -> BTreeSet<PathBuf> {
        let process = &self.spec.process;
        let on_path =
            process.variable("PATH").unwrap_or_default().split(':').filter_map(|folder| {
                Some(self.resolve(&Path::new(folder).join("java"))?.ancestors().nth(2)?.to_owned())
            });
        let installed = JDK_PARENTS.iter().flat_map(|parent| {
            let entries =
                self.in_rootfs(parent).into_iter().flat_map(fs::read_dir).flatten().flatten();
            entries.map(move |entry| Path::new(parent).join(entry.file_name()))
        });
        on_path
            .chain(installed)
            .chain(process.variable("JAVA_HOME").map(PathBuf::from))
            .flat_map(|home| keystore::IN_JAVA_HOME.iter().map(move |keystore| home.join(keystore)))
            .chain(SYSTEM_KEYSTORES.iter().map(PathBuf::from))
            .filter_map(|keystore| self.in_rootfs(keystore))
            .collect()
    }
}
