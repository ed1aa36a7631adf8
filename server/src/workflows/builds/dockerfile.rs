//! Has Buildah build a Dockerfile, in a session of its own.
//!
//! ```text
//! registries ─► server ─ images, context ─► session 1: Buildah ─ a tar ─► server ─► session 2: the template
//! ```
//!
//! The server pulls the images, so the session needs no login and no way to a registry. The server keeps the
//! tar as opaque bytes. Since the second session starts from an empty disk, not even the template's free
//! blocks hold anything of Buildah, the context, or the other stages.

use std::{collections::BTreeMap, future::ready};

use bytes::Bytes;
use futures_util::{Stream, stream};
use paddock_protocol::{
    Mebibytes, TeamId,
    dockerfile::Outline,
    guest::{BUILDAH_SCRIPT, Command, Process, Tool},
    secret::Binding,
    template::{Definition, Digest},
    text::{printable, quoted},
};
use tempfile::TempPath;

use super::{
    guest::{Guest, as_root},
    image::{self, Logins, source::OciImage},
};
use crate::{
    error::{Error, Result, TemplateError},
    platform::{app::App, objects, outbound::Guard},
    sessions,
};

/// As large as an `archive` may be. The tar takes room on the server's disk.
const MAX_IMAGE: Mebibytes = Mebibytes::gib(16);

pub struct Dockerfile {
    outline: Outline,
    /// By their names in the outline.
    images: BTreeMap<String, OciImage>,
    build_args: BTreeMap<String, String>,
    context: Option<Digest>,
    team: TeamId,
    disk: Mebibytes,
}

impl Dockerfile {
    /// Pulls the manifests of the images, and none of their layers.
    pub async fn open(
        app: &App,
        team: TeamId,
        definition: &Definition,
        logins: &Logins,
        disk: Mebibytes,
    ) -> Result<Self> {
        let outline = Outline::read(definition).map_err(Error::invalid)?;
        let mut images = BTreeMap::new();
        for (name, reference) in &outline.images {
            let pulled =
                image::pull(name, reference, logins, Guard::for_team(app, team).await?).await;
            let failed = |error: Error| TemplateError::bad_image(format!("{name}: {error}"));
            let image = pulled.map_err(failed)?;
            image.check_fit(disk)?;
            images.insert(name.clone(), image);
        }
        let build_args = definition.build_args.clone();
        Ok(Self { outline, images, build_args, context: definition.upload, team, disk })
    }

    pub fn identity(&self) -> String {
        let images = Vec::from_iter(self.images.values().map(OciImage::identity));
        format!("{:?}", (&self.outline.text, images, &self.build_args, self.context))
    }

    pub fn notes(&self) -> Vec<String> {
        let triggered = self.images.values().filter(|image| image.has_triggers).map(|image| {
            format!(
                "{} has ONBUILD instructions. They see only the files that the Dockerfile itself copies",
                image.name
            )
        });
        self.outline.notes.iter().cloned().chain(triggered).collect()
    }

    /// Returns a tar of the image's files.
    pub async fn build(&self, guest: Guest<'_>) -> Result<TempPath> {
        guest.tool(buildah(["prepare"]), stream::empty()).await?;
        for (name, image) in &self.images {
            load(guest, name, image).await?;
        }
        if let Some(upload) = self.context {
            let tar = guest.app.objects.read(&objects::upload(self.team, upload)).await?;
            guest.tool(buildah(["unpack_context"]), tar).await?;
        }
        guest.tool(buildah(["receive", "Dockerfile"]), once(self.outline.text.clone())).await?;
        guest.run(self.build_process(guest).await?, stream::empty()).await?;
        guest.log.heading("Exporting the image").await?;
        self.export(guest).await
    }

    /// This command is no tool, so that the audit trail has all that the Dockerfile runs.
    async fn build_process(&self, guest: Guest<'_>) -> Result<Process> {
        let mut argv = vec![BUILDAH_SCRIPT.to_owned(), "build".to_owned()];
        argv.extend(
            self.build_args.iter().map(|(name, value)| format!("--build-arg={name}={value}")),
        );
        let bindings = sessions::load(&guest.app.db, guest.session).await?.bindings;
        let mut env = BTreeMap::new();
        for id in &self.outline.secrets {
            match bindings.iter().find(|binding| is_known_as(binding, id)) {
                Some(binding) => {
                    let variable = format!("PADDOCK_SECRET_{}", env.len());
                    argv.push(format!("--secret=id={id},env={variable}"));
                    env.insert(variable, binding.placeholder.clone());
                }
                None => {
                    let note = format!(
                        "The secret {} is mounted, but not granted. `--secret NAME` grants a secret of that \
                         name or variable",
                        quoted(id)
                    );
                    guest.log.heading(&note).await?;
                }
            }
        }
        Ok(Process { env, ..as_root(Command::Argv(argv)) })
    }

    async fn export(&self, guest: Guest<'_>) -> Result<TempPath> {
        let attachment = guest.start(as_root(Command::Tool(buildah(["export_image"])))).await?;
        let attachment = &attachment;
        let limit = self.disk.min(MAX_IMAGE);
        let next = move |length: u64| async move {
            let Some(bytes) = attachment.result().await? else { return Ok(None) };
            match length + bytes.len() as u64 {
                length if length <= limit.bytes() => Ok(Some((bytes, length))),
                _ => Err(TemplateError::build_failed(format!(
                    "the image is larger than {limit}. `--disk` raises that limit, up to {MAX_IMAGE}"
                ))),
            }
        };
        guest.app.objects.draft(stream::try_unfold(0, next)).await
    }
}

async fn load(guest: Guest<'_>, name: &str, image: &OciImage) -> Result<()> {
    guest.log.heading(&format!("Pull {}", printable(name))).await?;
    let receive = |file: &str| buildah(["receive", &format!("image/{file}")]);
    let file_of = |digest: Option<Digest>| digest.map(|it| hex::encode(it.0)).unwrap_or_default();
    guest.tool(receive("manifest.json"), once(image.manifest.clone())).await?;
    guest.tool(receive(&file_of(image.config.digest)), image.read(&image.config).await?).await?;
    for (layer, number) in image.layers.iter().zip(1..) {
        guest.log.output(&image.progress(number, layer)).await?;
        guest.tool(receive(&file_of(layer.digest)), image.read(layer).await?).await?;
    }
    guest.tool(buildah(["load", name]), stream::empty()).await
}

/// A mount's id may be the secret's name, or one of the secret's variables.
fn is_known_as(binding: &Binding, id: &str) -> bool {
    let plain = |name: &str| name.to_ascii_lowercase().replace('_', "-");
    binding.env.iter().chain([&binding.name]).any(|name| plain(name) == plain(id))
}

fn buildah<const N: usize>(arguments: [&str; N]) -> Tool {
    Tool::Buildah { arguments: arguments.map(str::to_owned).into() }
}

fn once(content: impl Into<Bytes>) -> impl Stream<Item = Result<Bytes>> {
    stream::once(ready(Ok(content.into())))
}
