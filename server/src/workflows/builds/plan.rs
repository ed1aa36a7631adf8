//! Turns a template's definition into stages. Each stage has a key that covers all that its disk depends on.

use paddock_protocol::{
    ImageReference, Resources, TeamId,
    api::Resize,
    guest::{Command, Process, TemplateSettings, Tool},
    template::{BASE, BLANK, Definition, Digest, Step},
};
use sha2::{Digest as _, Sha256};

use super::{
    devcontainer::{self, Task},
    dockerfile::Dockerfile,
    guest::as_root,
    image::{self, Logins, archive, source::OciImage},
};
use crate::{
    catalog::{
        entries,
        templates::{Origin, ProcessDefaults, resolve},
    },
    error::{Error, Result, TemplateError},
    platform::{app::App, objects, outbound::Guard},
    workflows::shell,
};

const STEPS_FOLDER: &str = "/workspace";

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
    Build(Dockerfile),
    Run { process: Process, input: Option<Digest> },
}

impl Plan {
    pub async fn new(
        app: &App,
        team: TeamId,
        definition: &Definition,
        logins: &Logins,
    ) -> Result<Self> {
        let resize = Resize {
            cpus: definition.cpus,
            memory_mib: definition.memory,
            disk_mib: definition.disk,
        };
        let parent = definition.from.as_ref().map_or(BASE, |name| name.as_str());
        let (mut origin, size) = resolve(app, team, parent, resize).await?;
        let base = Self::base(app, team, definition, logins, size).await?;
        if base.is_some() {
            origin = Origin::built_in(BLANK)?;
        }
        let mut defaults = std::mem::take(&mut origin.defaults);
        defaults.env.extend(definition.env.clone());
        defaults.user = definition.user.clone().or(defaults.user);
        entries::check("variable", &defaults.env)?;

        let root = format!("{:?} {}", origin.image, size.disk);
        let mut plan = Self { origin, size, defaults, stages: Vec::new() };
        if let Some((title, identity, work)) = base {
            plan.add(&root, title, identity, work);
        }
        for Task { title, command, input } in devcontainer::tasks(definition)? {
            let process = Process { env: plan.defaults.env.clone(), ..as_root(command) };
            plan.add_process(&root, title, process, input)?;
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
            let process = Process {
                command,
                user: Some(step.user.as_deref().unwrap_or("root").to_owned()),
                cwd: Some(STEPS_FOLDER.to_owned()),
                env: plan.defaults.env.clone(),
                ..Process::default()
            };
            plan.add_process(&root, title, process, step.copy.as_ref().and(step.upload))?;
        }
        let configure = Tool::Configure(TemplateSettings {
            systemd: definition.systemd,
            path: plan.defaults.env.get("PATH").cloned(),
            sensitive_paths: definition.sensitive_paths.clone(),
            user: plan.defaults.user.clone(),
            workdir: definition.workdir.clone(),
        });
        plan.add_process(&root, "Finish".to_owned(), as_root(Command::Tool(configure)), None)?;
        Ok(plan)
    }

    /// The title, identity and work of the stage that fills an empty disk, unless the build has a parent.
    async fn base(
        app: &App,
        team: TeamId,
        definition: &Definition,
        logins: &Logins,
        size: Resources,
    ) -> Result<Option<(String, String, Work)>> {
        let image = match definition {
            Definition { dockerfile_text: Some(_), .. } => {
                let dockerfile = Dockerfile::open(app, team, definition, logins, size.disk).await?;
                let title = format!("Build {}", definition.source());
                return Ok(Some((title, dockerfile.identity(), Work::Build(dockerfile))));
            }
            Definition { image: Some(name), .. } => {
                let reference = name.parse::<ImageReference>();
                let reference =
                    reference.map_err(|error| TemplateError::bad_image(error.to_string()))?;
                image::pull(name.trim(), &reference, logins, Guard::for_team(app, team).await?)
                    .await?
            }
            Definition { archive: Some(name), upload: Some(upload), .. } => {
                let file = app.objects.get(&objects::upload(team, *upload)).await?;
                archive::open(name, file, *upload).await?
            }
            _ => return Ok(None),
        };
        image.check_fit(size.disk)?;
        Ok(Some((format!("Unpack {}", image.name), image.identity(), Work::Unpack(image))))
    }

    fn add_process(
        &mut self,
        root: &str,
        title: String,
        process: Process,
        input: Option<Digest>,
    ) -> Result<()> {
        let identity = serde_json::to_string(&(&process, input))?;
        self.add(root, title, identity, Work::Run { process, input });
        Ok(())
    }

    fn add(&mut self, root: &str, title: String, identity: String, work: Work) {
        let before = self.stages.last().map_or(root.as_bytes(), |stage| &stage.key);
        let key = Sha256::new().chain_update(before).chain_update(identity).finalize().to_vec();
        self.stages.push(Stage { title, key, work });
    }
}
