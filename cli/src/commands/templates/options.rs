//! The flags of `template build` that make a definition, or add to the one in a file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use paddock_client::saved;
use paddock_flags::values::parse_pair;
use paddock_protocol::{
    Mebibytes, Name,
    policy::{Preset, Rule},
    template::Definition,
};

#[derive(Args)]
pub struct Options {
    /// The template's TOML file. The flags add to that file [default: NAME.toml]
    file: Option<PathBuf>,
    /// Build this Dockerfile, with no TOML file
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    dockerfile: Option<String>,
    /// Build the dev container of this folder, or this devcontainer.json, with no TOML file [default: .]
    #[arg(long, value_name = "FOLDER", num_args = 0..=1, default_missing_value = ".")]
    #[arg(conflicts_with_all = ["file", "dockerfile"])]
    devcontainer: Option<String>,
    /// The folder that the Dockerfile copies from [default: the Dockerfile's own]
    #[arg(long, value_name = "FOLDER")]
    context: Option<String>,
    /// The Dockerfile's stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Give one of the Dockerfile's ARGs a value, which the whole team can read
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    build_arg: Vec<(String, String)>,
    /// Who commands run as in sessions [default: the image's USER, or agent]
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The number of CPUs, for the build and its sessions
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// The amount of memory for the build and its sessions, such as 4G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Mebibytes>,
    /// The disk's size for the build and its sessions, such as 20G
    #[arg(long, value_name = "SIZE")]
    disk: Option<Mebibytes>,
    /// Put the build under one of the team's policies [default: a policy that allows nothing]
    #[arg(long, value_name = "NAME")]
    policy: Option<Name>,
    /// Let the build download from a preset's destinations, such as apt or npm
    #[arg(long, value_name = "NAME")]
    preset: Vec<Preset>,
    /// Let the build reach a destination: example.com, '*.example.org' or db.example.com:5432
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Let the build reach a destination without interception, for pinned or client certificates
    #[arg(long, value_name = "RULE")]
    passthrough: Vec<Rule>,
    /// Let the build use a secret at that secret's destinations
    #[arg(long, value_name = "NAME")]
    secret: Vec<Name>,
}

impl Options {
    /// Returns the definition, and the folder that its paths start from.
    pub fn read(self, name: &Name) -> Result<(Definition, PathBuf)> {
        let (mut definition, file) = match self.dockerfile.clone().or(self.devcontainer.clone()) {
            Some(path) => {
                let dockerfile = self.dockerfile.clone();
                let devcontainer = self.devcontainer.clone();
                (
                    Definition { dockerfile, devcontainer, ..Definition::default() },
                    PathBuf::from(path),
                )
            }
            None => {
                let file = self.file.clone().unwrap_or_else(|| format!("{name}.toml").into());
                let missing = || {
                    format!(
                        "there is no file {}. Without one, give `--dockerfile` or `--devcontainer`",
                        file.display()
                    )
                };
                (saved::read_toml(&file)?.with_context(missing)?, file)
            }
        };
        let folder = file
            .parent()
            .filter(|_| self.dockerfile.is_none() && self.devcontainer.is_none())
            .unwrap_or(Path::new(""));
        self.add_to(&mut definition, folder)?;
        definition.check().map_err(|fault| anyhow!("{}: {fault}", file.display()))?;
        Ok((definition, folder.to_owned()))
    }

    fn add_to(self, definition: &mut Definition, folder: &Path) -> Result<()> {
        if let Some(context) = self.context {
            // A flag's path starts at the present folder, and a key's path at `folder`.
            definition.context = Some(match folder.as_os_str().is_empty() {
                true => context,
                false => std::path::absolute(context)?.display().to_string(),
            });
        }
        definition.target = self.target.or(definition.target.take());
        definition.user = self.user.or(definition.user.take());
        definition.policy = self.policy.or(definition.policy.take());
        definition.cpus = self.cpus.or(definition.cpus);
        definition.memory = self.memory.or(definition.memory);
        definition.disk = self.disk.or(definition.disk);
        definition.build_args.extend(self.build_arg);
        definition.presets.extend(self.preset);
        definition.allow.extend(self.allow);
        definition.passthrough.extend(self.passthrough);
        definition.secrets.extend(self.secret);
        Ok(())
    }
}
