//! A project's own environment: the Dockerfile or dev container that its runs start from. This side only reads
//! and sends files. The server builds them, unless it has built the same files before.

mod needs;
#[cfg(test)]
mod tests;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use paddock_client::{api::Client, output};
use paddock_flags::values::parse_pair;
use paddock_protocol::{
    Name,
    api::{self, CreateSession, PrepareEnvironment, Resize},
    dockerfile::{EVERYTHING, Outline},
    template::Definition,
};
use paddock_text::abridged;

use super::{git, options::Uncommitted};
use crate::commands::{
    input::read_text,
    templates::{
        self,
        checkout::Checkout,
        devcontainer::{DevContainer, pack_context},
        login::Login,
        uploads::upload,
    },
};

// The flags that choose an environment. The keys of `paddock.toml` have the same meanings.
#[derive(Args, Clone, Default)]
pub struct Choice {
    /// Start from this Dockerfile, which is built again only when it or a file that it copies has changed
    #[arg(long, value_name = "FILE", conflicts_with = "devcontainer")]
    pub dockerfile: Option<String>,
    /// Start from the dev container of this folder, or from this devcontainer.json [default: .]
    #[arg(long, value_name = "FOLDER", num_args = 0..=1, default_missing_value = ".")]
    pub devcontainer: Option<String>,
    /// The folder that the Dockerfile copies from [default: the Dockerfile's own]
    #[arg(long, value_name = "FOLDER")]
    pub context: Option<String>,
    /// The Dockerfile's stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// Give one of the Dockerfile's ARGs a value, which the whole team can read
    #[arg(long = "build-arg", value_name = "KEY=VALUE", value_parser = parse_pair)]
    pub build_args: Vec<(String, String)>,
}

/// An environment whose files have been found, and not yet sent.
pub struct Environment {
    /// Its paths are absolute.
    definition: Definition,
    origin: Origin,
}

enum Origin {
    Dockerfile(Checkout),
    DevContainer(DevContainer),
}

/// The uploads of an environment.
struct Packed {
    definition: Definition,
    context: Option<File>,
    features: Option<File>,
    notes: Vec<String>,
}

impl Choice {
    pub fn names_base(&self) -> bool {
        self.dockerfile.is_some() || self.devcontainer.is_some()
    }

    /// Opens what a person has named on the command line, which may be in any checkout.
    pub fn open(&self) -> Result<Option<Environment>> {
        let paths = [&self.dockerfile, &self.devcontainer, &self.context];
        paths.into_iter().flatten().try_for_each(|path| git::refuse_link_out(Path::new(path)))?;
        let real = |path: &String| {
            Path::new(path).canonicalize().with_context(|| format!("cannot open {path}"))
        };
        let context = self.context.as_ref().map(real).transpose()?;
        let origin = match (&self.dockerfile, &self.devcontainer) {
            (Some(path), _) => {
                let path = real(path)?;
                let folder = context.as_deref().or(path.parent()).unwrap_or(&path);
                let origin = Origin::Dockerfile(Checkout::around(folder)?);
                return Environment::new(self, origin, Some(path), context).map(Some);
            }
            (None, Some(place)) => {
                Origin::DevContainer(DevContainer::open(Path::new(place), None)?)
            }
            (None, None) => return self.without_base(),
        };
        Environment::new(self, origin, None, context).map(Some)
    }

    /// Opens what a file at the top of a checkout names, which must be in that checkout.
    pub fn open_in(&self, top: &Path) -> Result<Option<Environment>> {
        ensure!(
            self.dockerfile.is_none() || self.devcontainer.is_none(),
            "give only one of `dockerfile` and `devcontainer`"
        );
        if !self.names_base() {
            return self.without_base();
        }
        let checkout = Checkout::around(top)?;
        let resolve = |key: &str, written: &Option<String>| {
            let path = written.as_ref().map(|written| checkout.resolve(top, written)).transpose();
            path.with_context(|| format!("`{key}`"))
        };
        let dockerfile = resolve("dockerfile", &self.dockerfile)?;
        let context = resolve("context", &self.context)?;
        let origin = match resolve("devcontainer", &self.devcontainer)? {
            Some(place) => Origin::DevContainer(DevContainer::open(&place, Some(checkout))?),
            None => Origin::Dockerfile(checkout),
        };
        Environment::new(self, origin, dockerfile, context).map(Some)
    }

    fn without_base(&self) -> Result<Option<Environment>> {
        ensure!(
            self.context.is_none() && self.target.is_none() && self.build_args.is_empty(),
            "`context`, `target` and `build_args` need a `dockerfile` or a `devcontainer`"
        );
        Ok(None)
    }
}

impl Environment {
    fn new(
        choice: &Choice,
        origin: Origin,
        dockerfile: Option<PathBuf>,
        context: Option<PathBuf>,
    ) -> Result<Self> {
        let context = context.or_else(|| Some(dockerfile.as_ref()?.parent()?.to_owned()));
        let mut definition = Definition {
            dockerfile: dockerfile.map(|path| path.display().to_string()),
            context: context.map(|path| path.display().to_string()),
            target: choice.target.clone(),
            build_args: BTreeMap::from_iter(choice.build_args.clone()),
            ..Definition::default()
        };
        if let Origin::DevContainer(container) = &origin {
            container.apply(&mut definition)?;
        }
        if let Some(path) = &definition.dockerfile {
            ensure!(Path::new(path).is_file(), "{path} is not a file");
            definition.dockerfile_text = Some(read_text(Path::new(path))?);
        }
        Ok(Self { definition, origin })
    }

    fn checkout(&self) -> &Checkout {
        match &self.origin {
            Origin::Dockerfile(checkout) => checkout,
            Origin::DevContainer(container) => &container.checkout,
        }
    }

    fn container(&self) -> Option<&DevContainer> {
        match &self.origin {
            Origin::Dockerfile(_) => None,
            Origin::DevContainer(container) => Some(container),
        }
    }

    /// What the environment asks for beyond a session's usual size.
    pub fn size(&self) -> Resize {
        self.container().map(DevContainer::size).unwrap_or_default()
    }

    /// Gives a session the environment's size, where the session has none of its own.
    pub fn complete(&self, session: &mut CreateSession) {
        let size = self.size();
        session.cpus = session.cpus.or(size.cpus);
        session.memory_mib = session.memory_mib.or(size.memory_mib);
        session.disk_mib = session.disk_mib.or(size.disk_mib);
    }

    fn outline(&self) -> Result<Outline> {
        Outline::read(&self.definition).map_err(anyhow::Error::msg)
    }

    /// A sentence for each thing that is not supported, or that a person would not expect.
    pub fn notes(&self) -> Result<Vec<String>> {
        let outline = self.outline()?;
        let mut notes = Vec::new();
        if let Some(container) = self.container() {
            let name = container.name();
            notes.extend(container.config.notes().iter().map(|note| format!("{name}: {note}")));
        }
        let Some(path) = &self.definition.dockerfile else { return Ok(notes) };
        let name = self.checkout().name_of(Path::new(path));
        notes.extend(outline.notes.iter().map(|note| format!("{name}: {note}")));
        let is_top =
            self.definition.context.as_deref().map(Path::new) == Some(&self.checkout().top);
        if is_top && outline.sources.iter().any(|it| it.trim_end_matches('/') == EVERYTHING) {
            notes.push(format!(
                "{name} copies the whole checkout, so every change builds it again. \
                 To avoid that, give an earlier stage as `target`"
            ));
        }
        Ok(notes)
    }

    /// The Dockerfile and the dev container's own folder are taken as they are, like `paddock.toml`.
    fn pack(&self, uncommitted: Uncommitted) -> Result<Packed> {
        let checkout = self.checkout();
        let files = checkout.files()?;
        let features = self.container().map(|it| it.pack_features(&files)).transpose()?.flatten();
        let mut packed =
            Packed { definition: self.definition.clone(), context: None, features, notes: vec![] };
        let Some(folder) = self.definition.context.as_deref().map(Path::new) else {
            return Ok(packed);
        };
        for name in [".dockerignore", ".containerignore"] {
            if folder.join(name).is_symlink() {
                checkout.resolve(folder, name)?;
            }
        }
        let (mut new, mut changed) = match uncommitted {
            Uncommitted::Send => Default::default(),
            Uncommitted::Leave => checkout.uncommitted()?,
        };
        let own = self.container().and_then(DevContainer::own_folder);
        let is_own = |path: &Path| own.is_some_and(|own| path.starts_with(own));
        new.retain(|path| !is_own(path));
        changed.retain(|path| !is_own(path));
        let is_kept_from_git = self.container().is_some_and(|it| !files.has(&it.path));
        let withheld = RefCell::new(BTreeSet::new());
        let keep = |path: &Path| {
            let is_seen = files.has(path) || (is_kept_from_git && is_own(path));
            let is_kept = is_seen && !new.contains(path);
            if (!is_kept || changed.contains(path)) && !path.ends_with(".git") {
                withheld.borrow_mut().insert(checkout.name_of(path));
            }
            is_kept
        };
        let tar = pack_context(checkout, &mut packed.definition, &keep);
        let note = describe_withheld(withheld.take());
        let tar = match &note {
            Some(note) => tar.with_context(|| note.clone())?,
            None => tar?,
        };
        packed.notes.extend(note);
        packed.context =
            Some(if changed.is_empty() { tar } else { checkout.revert(tar, folder, &changed)? });
        Ok(packed)
    }

    /// Uploads the environment's files, and returns the definition that names the uploads.
    pub async fn send(&self, client: &Client, uncommitted: Uncommitted) -> Result<Definition> {
        let Packed { mut definition, context, features, notes } = self.pack(uncommitted)?;
        self.notes()?.iter().chain(&notes).for_each(|note| output::note(note));
        if let Some(tar) = context {
            definition.upload = Some(upload(client, "the Dockerfile's files", Ok(tar)).await?);
        }
        if let Some(tar) = features {
            let digest = upload(client, "the local features", Ok(tar)).await?;
            definition.devcontainer_upload = Some(digest);
        }
        Ok(definition)
    }
}

fn describe_withheld(paths: BTreeSet<String>) -> Option<String> {
    let named = abridged(&paths);
    (!paths.is_empty()).then(|| {
        format!(
            "The Dockerfile gets nothing that git ignores, and no change that stays here ({named})"
        )
    })
}

fn request(session: &CreateSession, environment: Option<Definition>) -> Result<PrepareEnvironment> {
    let logins = environment.as_ref().map(|definition| Login::default().find(definition));
    Ok(PrepareEnvironment {
        session: session.clone(),
        registry_logins: logins.transpose()?.unwrap_or_default(),
        environment,
        agent: None,
    })
}

/// A run stores no login, so a build that needs one is started from here. The run then waits for that build.
pub async fn start_with_logins(
    client: &Client,
    session: &CreateSession,
    definition: &Definition,
) -> Result<()> {
    let request = request(session, Some(definition.clone()))?;
    if !request.registry_logins.is_empty() {
        client.post::<api::Environment>(&["environments"], &request).await?;
    }
    Ok(())
}

/// Returns the template with the environment as it is now and the agent, once that template is built. `None` if
/// the session needs neither, or starts from a snapshot.
pub async fn template_for(
    client: &Client,
    environment: Option<&Environment>,
    session: &CreateSession,
    agent: Option<&Name>,
) -> Result<Option<Name>> {
    if session.from.is_some() || (environment.is_none() && agent.is_none()) {
        return Ok(None);
    }
    let definition = match environment {
        Some(environment) => Some(environment.send(client, Uncommitted::Send).await?),
        None => None,
    };
    let request = PrepareEnvironment { agent: agent.cloned(), ..request(session, definition)? };
    loop {
        let api::Environment { template, build } = client.post(&["environments"], &request).await?;
        let Some(build) = build else { return Ok(Some(template)) };
        output::note(&format!("Building {template}, which takes minutes the first time"));
        templates::follow(client, &build, output::note).await?;
    }
}
