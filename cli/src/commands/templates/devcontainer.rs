//! Finds a `devcontainer.json`, and makes a definition of it. Nothing in the file is run on this machine.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use paddock_client::api::Client;
use paddock_protocol::{
    Mebibytes, Resources,
    api::Resize,
    template::{Definition, Step},
    text::{quoted, shell_word},
};
use paddock_text::devcontainer::{Base, Config, LIFECYCLE, WORKSPACE, to_plain_json};
use serde_json::Value;

use super::{
    checkout::{Checkout, Files},
    context,
    uploads::{self, upload},
};
use crate::commands::input::read_text;

const FOLDER: &str = ".devcontainer";
const FILE: &str = "devcontainer.json";
const HIDDEN_FILE: &str = ".devcontainer.json";
/// A session's usual size. `hostRequirements` are minimums, so they count only above this size.
const USUAL: Resources = Resources { cpus: 2, memory: Mebibytes::gib(2), disk: Mebibytes::gib(10) };

pub struct DevContainer {
    pub checkout: Checkout,
    /// The real path of the file.
    pub path: PathBuf,
    pub config: Config,
    text: String,
}

/// The file at `place`, which is a project's folder, a folder that holds the file, or the file itself.
pub fn find(place: &Path) -> Result<Option<PathBuf>> {
    let usual = [Path::new(FOLDER).join(FILE), HIDDEN_FILE.into(), FILE.into()];
    let mut usual = std::iter::once(place.to_owned()).chain(usual.map(|name| place.join(name)));
    if let Some(file) = usual.find(|path| path.is_file()) {
        return Ok(Some(file));
    }
    let folder = if place.ends_with(FOLDER) { place.to_owned() } else { place.join(FOLDER) };
    let inner = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: BTreeSet<_> =
        inner.map(|entry| entry.path().join(FILE)).filter(|path| path.is_file()).collect();
    if files.len() > 1 {
        let folders = files.iter().filter_map(|file| file.parent());
        let names = Vec::from_iter(folders.map(|folder| shell_word(&folder.to_string_lossy())));
        bail!("there are several dev containers. Name one of these: {}", names.join(", "));
    }
    Ok(files.pop_first())
}

impl DevContainer {
    /// Without `within`, the checkout is the one around the file's project.
    pub fn open(place: &Path, within: Option<Checkout>) -> Result<Self> {
        let written = find(place)?.with_context(|| {
            format!("there is no {FOLDER}/{FILE} or {HIDDEN_FILE} in {}", place.display())
        })?;
        let written = std::path::absolute(written)?;
        let beside = written.parent().unwrap_or(&written);
        let project = beside.ancestors().find(|it| it.ends_with(FOLDER)).and_then(Path::parent);
        let checkout = within.map_or_else(|| Checkout::around(project.unwrap_or(beside)), Ok)?;
        let path = checkout.resolve(Path::new(""), &written.to_string_lossy())?;
        let text = read_text(&path)?;
        let name = checkout.name_of(&path);
        let config = Config::parse(&text).map_err(|fault| anyhow!("{name}: {fault}"))?;
        Ok(Self { checkout, path, config, text })
    }

    pub fn name(&self) -> String {
        self.checkout.name_of(&self.path)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The folder that holds nothing but the dev container's files, if there is such a folder.
    pub fn own_folder(&self) -> Option<&Path> {
        let inside = self.path.ancestors().take_while(|it| *it != self.checkout.top);
        inside.filter(|it| it.ends_with(FOLDER)).last()
    }

    /// What `hostRequirements` asks for beyond a session's usual size.
    pub fn size(&self) -> Resize {
        let Resources { cpus, memory, disk } = USUAL;
        let size = self.config.size;
        Resize {
            cpus: size.cpus.filter(|it| *it > cpus),
            memory_mib: size.memory_mib.filter(|it| *it > memory),
            disk_mib: size.disk_mib.filter(|it| *it > disk),
        }
    }

    /// Gives a definition the file's base. The definition's own `context`, `target` and `build_args` win. The
    /// paths of `dockerfile` and `context` are absolute.
    pub fn apply(&self, definition: &mut Definition) -> Result<()> {
        let name = self.name();
        let resolve = |key: &str, written: &str| {
            let path = self.checkout.resolve(self.folder(), written);
            anyhow::Ok(path.with_context(|| format!("`{key}` in {name}"))?.display().to_string())
        };
        match &self.config.base {
            Base::Image(image) => {
                ensure!(
                    definition.context.is_none()
                        && definition.target.is_none()
                        && definition.build_args.is_empty(),
                    "{name} names an image, so it takes no `context`, `target` or `build_args`"
                );
                definition.image = Some(image.clone());
            }
            Base::Dockerfile { path, context, target, arguments } => {
                definition.dockerfile = Some(resolve("build.dockerfile", path)?);
                if definition.context.is_none() {
                    definition.context = Some(resolve("build.context", context)?);
                }
                definition.target = definition.target.take().or(target.clone());
                let own = std::mem::take(&mut definition.build_args);
                definition.build_args = arguments.clone().into_iter().chain(own).collect();
            }
        }
        definition.devcontainer = Some(name);
        definition.devcontainer_text = Some(self.text.clone());
        Ok(())
    }

    /// A tar of the local features and the lock file, if there are any.
    pub fn pack_features(&self, files: &Files) -> Result<Option<File>> {
        let is_local = |id: &&str| id.starts_with(['.', '/']);
        let mut waiting = Vec::from_iter(self.config.features().filter(is_local).map(String::from));
        let mut paths = BTreeSet::new();
        while let Some(id) = waiting.pop() {
            let about = || format!("the feature {} of {}", quoted(&id), self.name());
            let folder = self.checkout.resolve(self.folder(), &id).with_context(about)?;
            let inside = Path::new(&self.checkout.name_of(&folder)).to_owned();
            ensure!(
                inside.iter().any(|part| part == FOLDER),
                "{} is not in a {FOLDER} folder, as the specification asks. Move it there",
                about()
            );
            let description = self.checkout.resolve(&folder, "devcontainer-feature.json");
            let text = read_text(&description.with_context(about)?)?;
            let json: Value = serde_json::from_str(&to_plain_json(&text)).with_context(about)?;
            let needed = json["dependsOn"].as_object().into_iter().flat_map(|it| it.keys());
            let earlier = json["installsAfter"].as_array().into_iter().flatten();
            let earlier =
                earlier.filter_map(Value::as_str).filter(|id| self.folder().join(id).exists());
            if paths.insert(folder) {
                let others = needed.map(String::as_str).chain(earlier);
                waiting.extend(others.filter(is_local).map(String::from));
            }
        }
        let is_hidden = self.path.ends_with(HIDDEN_FILE);
        let lock = if is_hidden { ".devcontainer-lock.json" } else { "devcontainer-lock.json" };
        let lock = self.folder().join(lock);
        paths.extend(lock.symlink_metadata().is_ok_and(|it| it.is_file()).then_some(lock));
        // A person may keep their own dev container out of git, and its features with it.
        let files = if files.has(&self.path) { files } else { &Files::ALL };
        (!paths.is_empty()).then(|| self.checkout.pack(&paths, files, "")).transpose()
    }
}

/// Packs a Dockerfile's context, and then names the Dockerfile and the context as the checkout does, so that the
/// definition is the same on every machine.
pub fn pack_context(
    checkout: &Checkout,
    definition: &mut Definition,
    keep: &dyn Fn(&Path) -> bool,
) -> Result<File> {
    let tar = context::pack(definition, &checkout.top, keep)?;
    for path in [&mut definition.dockerfile, &mut definition.context].into_iter().flatten() {
        *path = checkout.name_of(Path::new(path));
    }
    Ok(tar)
}

/// Sends all that a template of a dev container needs. A template has no clone to wait for, so the commands that
/// create the container run in its build, on a copy of the checkout.
pub async fn send(client: &Client, definition: &mut Definition, folder: &Path) -> Result<()> {
    let folder = Path::new(".").join(folder);
    let place = folder.join(definition.devcontainer.as_deref().unwrap_or_default().trim());
    ensure!(
        [&definition.image, &definition.archive, &definition.dockerfile]
            .iter()
            .all(|it| it.is_none())
            && definition.from.is_none(),
        "give only one of `image`, `archive`, `dockerfile`, `devcontainer` and `from`"
    );
    let container = DevContainer::open(&place, None)?;
    let checkout = &container.checkout;
    if let Some(context) = &mut definition.context {
        *context = std::path::absolute(folder.join(&context))?.display().to_string();
    }
    // A fault of the file shows before anything is sent.
    let mut own = definition.clone();
    container.apply(&mut own)?;
    let files = checkout.files()?;
    let features = container.pack_features(&files)?;
    if own.dockerfile.is_some() {
        let tar = pack_context(checkout, &mut own, &|_| true)?;
        own.upload = Some(upload(client, "the context", Ok(tar)).await?);
    }
    if let Some(tar) = features {
        own.devcontainer_upload = Some(upload(client, "the local features", Ok(tar)).await?);
    }
    uploads::send(client, definition, &folder).await?;
    own.steps = std::mem::take(&mut definition.steps);
    if !container.config.commands().is_empty() {
        let everything = BTreeSet::from([checkout.top.clone()]);
        let tar = checkout.pack(&everything, &files, WORKSPACE.trim_start_matches('/'))?;
        own.steps.push(Step {
            copy: Some("the checkout".to_owned()),
            to: Some(WORKSPACE.to_owned()),
            upload: Some(upload(client, "the checkout", Ok(tar)).await?),
            ..Step::default()
        });
    }
    own.steps.push(Step { run: Some(format!("{LIFECYCLE} prebuild")), ..Step::default() });
    let size = container.size();
    *definition = Definition {
        cpus: own.cpus.or(size.cpus),
        memory: own.memory.or(size.memory_mib),
        disk: own.disk.or(size.disk_mib),
        ..own
    };
    Ok(())
}
