//! What must be known of a Dockerfile before Buildah runs it: the images to pull, the files to send, and
//! whatever a build cannot do. No instruction is carried out here.

mod instructions;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::{BTreeMap, BTreeSet};

use self::{
    instructions::{Instruction, words},
    variables::{PLATFORM, Variables},
};
use crate::{ImageReference, template::Definition, text::quoted};

/// As a source, the whole context.
pub const EVERYTHING: &str = ".";
const MAX_BYTES: usize = 256 * 1024;
/// The search for a heredoc's end reads the lines that follow, so these two limits bound that work.
const MAX_LINES: usize = 10_000;
const MAX_HEREDOCS: usize = 1000;
const MAX_IMAGES: usize = 32;

/// Covers only the stages that the target needs.
#[derive(Debug, Default)]
pub struct Outline {
    /// The images that the build reads, by the names that they have in [`Self::text`].
    pub images: BTreeMap<String, ImageReference>,
    /// The paths and patterns that the build reads in its context.
    pub sources: BTreeSet<String>,
    /// The ids of the secrets that the build mounts.
    pub secrets: BTreeSet<String>,
    /// What the file asks for and the build does without.
    pub notes: Vec<String>,
    /// The Dockerfile in the terms that Buildah has. Its last stage is the target.
    pub text: String,
}

struct Stage {
    from: Instruction,
    /// In lower case, as Docker compares the names of stages.
    name: Option<String>,
    body: Vec<Instruction>,
}

/// Reads one stage, and rewrites its instructions.
struct Reader<'a> {
    outline: &'a mut Outline,
    variables: &'a Variables,
    earlier: &'a [Stage],
    needed: &'a mut BTreeSet<usize>,
}

impl Outline {
    /// A definition without a Dockerfile has an empty outline.
    pub fn read(definition: &Definition) -> Result<Self, String> {
        let Some(text) = &definition.dockerfile_text else { return Ok(Self::default()) };
        let name = definition.dockerfile.as_deref().unwrap_or("the Dockerfile");
        Self::read_text(text, definition).map_err(|fault| format!("{name}: {fault}"))
    }

    fn read_text(text: &str, definition: &Definition) -> Result<Self, String> {
        if text.len() > MAX_BYTES
            || text.lines().count() > MAX_LINES
            || text.matches("<<").count() > MAX_HEREDOCS
        {
            return Err(format!(
                "there is room for {} KiB, {MAX_LINES} lines and {MAX_HEREDOCS} heredocs. Move some into scripts",
                MAX_BYTES / 1024
            ));
        }
        let parsed = instructions::parse(text)?;
        let mut outline = Self::default();
        if let Some(syntax) = parsed.syntax.filter(|image| !image.contains("docker/dockerfile")) {
            outline.notes.push(format!(
                "`# syntax` names {}, which is not used. The file is read as a standard Dockerfile",
                quoted(syntax)
            ));
        }
        let mut header = format!("# escape={}\n", parsed.escape);
        let mut variables = Variables::new();
        let mut stages: Vec<Stage> = Vec::new();
        for instruction in parsed.instructions {
            match (instruction.keyword.as_str(), stages.last_mut()) {
                ("FROM", _) => stages.push(Stage::new(instruction)?),
                (_, Some(stage)) => stage.body.push(instruction),
                ("ARG", None) => {
                    variables.declare(&instruction.arguments, &definition.build_args);
                    header += &instruction.to_string();
                }
                _ => return Err(format!("line {}: only ARG may precede FROM", instruction.line)),
            }
        }
        let target = find_target(&stages, definition.target.as_deref())?;
        stages.truncate(target + 1);

        // A stage needs only earlier stages, so one pass from the target finds them all.
        let mut needed = BTreeSet::from([target]);
        while let Some(mut stage) = stages.pop() {
            let is_needed = needed.contains(&stages.len());
            let mut reader = Reader {
                outline: &mut outline,
                variables: &variables,
                earlier: &stages,
                needed: &mut needed,
            };
            let text = match is_needed {
                true => reader.read_stage(&mut stage)?,
                // The later stages keep their numbers.
                false => "FROM scratch\n".to_owned(),
            };
            outline.text.insert_str(0, &text);
        }
        outline.text.insert_str(0, &header);
        match outline.images.len() {
            0..=MAX_IMAGES => Ok(outline),
            _ => Err(format!("the build reads more than {MAX_IMAGES} images")),
        }
    }
}

/// The registries that a build pulls from, for its `image` or for its Dockerfile.
pub fn registries(definition: &Definition) -> Result<BTreeSet<String>, String> {
    let image = definition.image.as_deref().and_then(|name| name.parse().ok());
    let images = Outline::read(definition)?.images.into_values().chain(image);
    Ok(images.map(|image| image.registry).collect())
}

impl Stage {
    fn new(from: Instruction) -> Result<Self, String> {
        let name = match words(&from.arguments)[..] {
            [_] => None,
            [_, word, name] if word.eq_ignore_ascii_case("as") => Some(name.to_lowercase()),
            _ => return Err(format!("line {}: write `FROM IMAGE [AS NAME]`", from.line)),
        };
        Ok(Self { from, name, body: Vec::new() })
    }
}

fn find_stage(stages: &[Stage], name: &str) -> Option<usize> {
    let name = Some(name.trim().to_lowercase());
    stages.iter().rposition(|stage| stage.name == name)
}

fn find_target(stages: &[Stage], target: Option<&str>) -> Result<usize, String> {
    let last = stages.len().checked_sub(1).ok_or("there is no FROM")?;
    let Some(target) = target.filter(|target| !target.is_empty()) else { return Ok(last) };
    find_stage(stages, target).ok_or_else(|| {
        let names = Vec::from_iter(stages.iter().filter_map(|stage| stage.name.as_deref()));
        let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        format!("there is no stage {}. The stages with names are: {names}", quoted(target))
    })
}

impl Reader<'_> {
    fn read_stage(&mut self, stage: &mut Stage) -> Result<String, String> {
        let mut text = String::new();
        for instruction in std::iter::once(&mut stage.from).chain(&mut stage.body) {
            let read = match instruction.keyword.as_str() {
                "FROM" => self.read_from(instruction, stage.name.as_deref()),
                "ADD" | "COPY" => self.read_copy(instruction),
                "RUN" => self.read_run(instruction),
                "ARG" | "CMD" | "ENTRYPOINT" | "ENV" | "EXPOSE" | "HEALTHCHECK" | "LABEL"
                | "MAINTAINER" | "ONBUILD" | "SHELL" | "STOPSIGNAL" | "USER" | "VOLUME"
                | "WORKDIR" => Ok(()),
                other => Err(format!("{} is not an instruction", quoted(other))),
            };
            read.map_err(|fault| format!("line {}: {fault}", instruction.line))?;
            text += &instruction.to_string();
        }
        Ok(text)
    }

    fn read_from(&mut self, from: &mut Instruction, name: Option<&str>) -> Result<(), String> {
        if let Some(platform) = from.take_flag("--platform") {
            let platform = self.variables.expand(&platform)?.to_lowercase();
            let is_ours = ["", "linux", "amd64", "linux/x86_64"].contains(&platform.as_str());
            if !is_ours && !platform.starts_with(PLATFORM) {
                return Err(format!(
                    "the platform {} is not supported. Sessions are {PLATFORM}",
                    quoted(&platform)
                ));
            }
        }
        let base = self.resolve(words(&from.arguments)[0])?;
        from.arguments = name.map_or_else(|| base.clone(), |name| format!("{base} AS {name}"));
        Ok(())
    }

    /// Records that the build needs a stage or an image, and returns Buildah's name for that stage or image.
    fn resolve(&mut self, word: &str) -> Result<String, String> {
        let name = self.variables.expand(word)?;
        let numbered = name.parse().ok().filter(|index| *index < self.earlier.len());
        if let Some(index) = find_stage(self.earlier, &name).or(numbered) {
            self.needed.insert(index);
            return Ok(name.to_lowercase());
        }
        if name == "scratch" {
            return Ok(name);
        }
        let image = name.parse::<ImageReference>().map_err(|error| match word.contains('$') {
            true => format!("{error}, or give {} a value with `--build-arg`", quoted(word)),
            false => error.to_string(),
        })?;
        // The digest of an index is not that of the image that is pulled, so a digest becomes a tag.
        let tag = image.version.replace(':', "-");
        let local = format!("{}/{}:{tag}", image.registry, image.repository);
        self.outline.images.insert(local.clone(), image);
        Ok(local)
    }

    fn read_copy(&mut self, copy: &mut Instruction) -> Result<(), String> {
        // The flag only lets a layer be reused.
        copy.take_flag("--link");
        if copy.take_flag("--parents").is_some_and(|value| value != "false") {
            return Err("`COPY --parents` is not supported. Copy each folder by itself".to_owned());
        }
        if let Some(from) = copy.take_flag("--from") {
            copy.flags.push(format!("--from={}", self.resolve(&from)?));
            return Ok(());
        }
        let unquoted = |word: &str| word.replace(['"', '\''], "");
        let mut paths = copy
            .json_arguments()
            .unwrap_or_else(|| words(&copy.arguments).into_iter().map(unquoted).collect());
        paths.pop();
        for path in paths.iter().filter(|path| !path.starts_with("<<")) {
            let is_url = path.contains("://");
            let is_git = path.split('#').next().is_some_and(|url| url.ends_with(".git"));
            if path.starts_with("git@") || (is_url && is_git) {
                return Err("ADD of a git repository is not supported. Use `RUN git clone`".into());
            } else if !is_url {
                self.add_source(path);
            }
        }
        Ok(())
    }

    fn add_source(&mut self, path: &str) {
        // A variable may come from an image, so only Buildah knows its value.
        let source = if path.contains('$') { EVERYTHING } else { path };
        self.outline.sources.insert(source.to_owned());
    }

    fn read_run(&mut self, run: &mut Instruction) -> Result<(), String> {
        if run.take_flag("--security").is_some_and(|value| value != "sandbox") {
            return Err("`RUN --security` is not supported. Use a step of the template".to_owned());
        }
        let mounts = Vec::from_iter(std::iter::from_fn(|| run.take_flag("--mount")));
        for written in mounts {
            let mut mount = Mount::parse(&written);
            if let Some(from) = mount.0.get_mut("from") {
                *from = self.resolve(from)?;
            }
            match mount.get(&["type"]).unwrap_or("bind") {
                "bind" if mount.get(&["from"]).is_none() => {
                    self.add_source(mount.get(&["source", "src"]).unwrap_or(EVERYTHING));
                }
                "secret" => self.read_secret(&mut mount, run)?,
                "ssh" => self.outline.notes.push(format!(
                    "Line {}: `--mount=type=ssh` is not supported, so the command has no SSH agent. \
                     Fetch over HTTPS, with a secret",
                    run.line
                )),
                _ => {}
            }
            run.flags.push(mount.to_flag());
        }
        Ok(())
    }

    /// Buildah mounts a secret only as a file, so the command itself reads a secret that is to be a variable.
    fn read_secret(&mut self, mount: &mut Mount, run: &mut Instruction) -> Result<(), String> {
        let variable = mount.0.remove("env");
        let target = mount.get(&["target", "dst", "destination"]).map(str::to_owned);
        let file_name = target.as_deref().and_then(|target| target.rsplit('/').next());
        let id = mount.get(&["id"]).or(file_name).or(variable.as_deref());
        let id = id.ok_or("a secret's mount needs an id")?.to_owned();
        mount.0.insert("id".to_owned(), id.clone());
        self.outline.secrets.insert(id.clone());
        let Some(variable) = variable else { return Ok(()) };

        mount.0.entry("mode".to_owned()).or_insert("0444".to_owned());
        let file = target.unwrap_or_else(|| format!("/run/secrets/{id}"));
        let export =
            format!("[ ! -e {file} ] || {{ read -r {variable} <{file} || :; export {variable}; }}");
        let is_script = run.arguments.starts_with("<<") && words(&run.arguments).len() == 1;
        if run.json_arguments().is_some() || (is_script && run.heredocs.starts_with("#!")) {
            return Err("a secret's `env` is supported only for a command of the shell".to_owned());
        } else if is_script {
            run.heredocs.insert_str(0, &format!("{export}\n"));
        } else {
            run.arguments.insert_str(0, &format!("{export}; "));
        }
        Ok(())
    }
}

/// The options of one `--mount`. An option without a value has an empty one.
struct Mount(BTreeMap<String, String>);

impl Mount {
    fn parse(written: &str) -> Self {
        let option = |text: &str| {
            let (key, value) = text.split_once('=').unwrap_or((text, ""));
            (key.to_ascii_lowercase(), value.to_owned())
        };
        Self(written.replace(['"', '\''], "").split(',').map(option).collect())
    }

    fn get(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.0.get(*name)).map(String::as_str)
    }

    /// Buildah takes a switch only by its bare name.
    fn to_flag(&self) -> String {
        let options = self.0.iter().filter_map(|(key, value)| match value.as_str() {
            "false" => None,
            "" | "true" => Some(key.clone()),
            _ => Some(format!("{key}={value}")),
        });
        let options = Vec::from_iter(options).join(",");
        match options.contains(char::is_whitespace) {
            true => format!("--mount=\"{options}\""),
            false => format!("--mount={options}"),
        }
    }
}
