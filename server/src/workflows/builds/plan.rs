//! Turns a template's definition into stages. Each stage has a key that covers all that its disk depends on.

use paddock_protocol::{
    Resources, TeamId,
    api::{RegistryLogin, Resize},
    guest::{Command, Process, Tool},
    template::{BASE, BLANK, Definition, Digest, Step},
};
use sha2::{Digest as _, Sha256};

use super::image::{self, archive, source::OciImage};
use crate::{
    catalog::{
        entries,
        templates::{Origin, ProcessDefaults, resolve},
    },
    error::{Error, Result},
    platform::{app::App, objects},
    workflows::shell,
};

pub struct Plan {
    pub origin: Origin,
    pub size: Resources,
    pub defaults: ProcessDefaults,
    pub stages: Vec<Stage>,
}

pub struct Stage {
    pub title: String,
    pub key: Vec<u8>,
    pub work: Work,
}

pub enum Work {
    Unpack(OciImage),
    Run { process: Process, input: Option<Digest> },
}

impl Plan {
    pub async fn new(
        app: &App,
        team: TeamId,
        definition: &Definition,
        login: Option<RegistryLogin>,
    ) -> Result<Self> {
        let resize = Resize {
            cpus: definition.cpus,
            memory_mib: definition.memory,
            disk_mib: definition.disk,
        };
        let parent = definition.from.as_ref().map_or(BASE, |name| name.as_str());
        let (mut origin, size) = resolve(app, team, parent, resize).await?;
        let image = match (&definition.image, definition.archive.as_ref().zip(definition.upload)) {
            (Some(reference), _) => {
                Some(image::pull(reference, login, &app.config.permit_ranges).await?)
            }
            (_, Some((name, upload))) => Some(
                archive::open(name, app.objects.get(&objects::upload(team, upload)).await?, upload)
                    .await?,
            ),
            _ => None,
        };
        if let Some(image) = &image {
            image.check_fit(size.disk)?;
            origin = Origin::built_in(BLANK)?;
            origin.defaults.env.clone_from(&image.env);
        }
        let mut defaults = std::mem::take(&mut origin.defaults);
        defaults.env.extend(definition.env.clone());
        defaults.user = definition.user.clone().or(defaults.user);
        entries::check("variable", &defaults.env)?;

        let root = format!("{:?} {}", origin.image, size.disk);
        let mut plan = Self { origin, size, defaults, stages: Vec::new() };
        if let Some(image) = image {
            plan.add(
                &root,
                format!("Unpack {}", image.name),
                image.identity(),
                Work::Unpack(image),
            );
        }
        for (step, number) in definition.steps.iter().zip(1..) {
            let (title, command) = match step {
                Step { run: Some(line), .. } => {
                    (line.trim().to_owned(), shell::strict(line).command)
                }
                Step { copy: Some(from), to: Some(to), .. } => (
                    format!("copy {from} to {to}"),
                    Command::Tool(Tool::Unpack { path: "/".to_owned() }),
                ),
                _ => return Err(Error::invalid(format!("step {number} is empty"))),
            };
            let title = format!("Step {number}: {}", title.lines().next().unwrap_or_default());
            plan.add_process(
                &root,
                title,
                command,
                step.user.as_deref(),
                step.copy.as_ref().and(step.upload),
            )?;
        }
        let configure = Tool::Configure {
            systemd: definition.systemd,
            path: plan.defaults.env.get("PATH").cloned(),
            sensitive_paths: definition.sensitive_paths.clone(),
        };
        plan.add_process(&root, "Finish".to_owned(), Command::Tool(configure), None, None)?;
        Ok(plan)
    }

    fn add_process(
        &mut self,
        root: &str,
        title: String,
        command: Command,
        user: Option<&str>,
        input: Option<Digest>,
    ) -> Result<()> {
        let user = Some(user.unwrap_or("root").to_owned());
        let env = self.defaults.env.clone();
        let process = Process { command, user, env, ..Process::default() };
        self.add(
            root,
            title,
            serde_json::to_string(&(&process, input))?,
            Work::Run { process, input },
        );
        Ok(())
    }

    fn add(&mut self, root: &str, title: String, identity: String, work: Work) {
        let before = self.stages.last().map_or(root.as_bytes(), |stage| &stage.key);
        let key = Sha256::new().chain_update(before).chain_update(identity).finalize().to_vec();
        self.stages.push(Stage { title, key, work });
    }
}
