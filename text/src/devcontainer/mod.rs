//! `devcontainer.json`, as far as the client and the server read it: what to build, and what is not supported.
//! Features, users, variables and commands are worked out in the build's VM, where the image's label is.

mod comments;
mod support;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use paddock_protocol::{Mebibytes, api::Resize, text::quoted};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use self::comments::to_plain_json;

/// The file's JSON is one argument of a command in the guest.
const MAX_BYTES: usize = 100 * 1024;
const COMMANDS: [&str; 5] = [
    "onCreateCommand",
    "updateContentCommand",
    "postCreateCommand",
    "postStartCommand",
    "postAttachCommand",
];
/// Where every session has its repository.
pub const WORKSPACE: &str = "/workspace/repo";
/// The program that runs the lifecycle commands, in a template that was built from a dev container.
pub const LIFECYCLE: &str = "/etc/paddock/devcontainer/lifecycle";

#[derive(Debug)]
pub struct Config {
    keys: Map<String, Value>,
    pub base: Base,
    /// `hostRequirements`.
    pub size: Resize,
}

/// Paths are relative to the file's folder.
#[derive(Debug, PartialEq)]
pub enum Base {
    Image(String),
    Dockerfile {
        path: String,
        context: String,
        target: Option<String>,
        arguments: BTreeMap<String, String>,
    },
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("the file is larger than {} KiB", MAX_BYTES / 1024));
        }
        let json: Value =
            serde_json::from_str(&to_plain_json(text)).map_err(|error| error.to_string())?;
        let keys = json.as_object().ok_or("the file is not a JSON object")?.clone();
        if keys.contains_key("dockerComposeFile") {
            return Err(
                "Docker Compose (`dockerComposeFile`) is not supported. Give the service's \
                        Dockerfile as `dockerfile`, or run Compose itself in the template `dev`"
                    .to_owned(),
            );
        }
        check_types(&json)?;
        Ok(Self { base: read_base(&json)?, size: read_size(&json)?, keys })
    }

    /// The file without its comments.
    pub fn to_json(&self) -> String {
        Value::Object(self.keys.clone()).to_string()
    }

    /// The ids of the features: references to a registry, addresses of tarballs, and paths.
    pub fn features(&self) -> impl Iterator<Item = &str> {
        let features = self.keys.get("features").and_then(Value::as_object);
        features.into_iter().flat_map(Map::keys).map(String::as_str)
    }

    /// The words of each lifecycle command that the file itself has.
    pub fn commands(&self) -> Vec<String> {
        let commands = COMMANDS.iter().filter_map(|key| self.keys.get(*key));
        commands.map(|command| strings(command).join(" ")).collect()
    }

    /// A sentence for each thing that the file asks for in vain.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = support::notes(&self.keys);
        let is_used = |key: &str| {
            !["customizations", "initializeCommand", "mounts", "runArgs"].contains(&key)
        };
        let mut names = BTreeSet::new();
        for (_, value) in self.keys.iter().filter(|(key, _)| is_used(key)) {
            strings(value).into_iter().for_each(|text| drop(substitute(text, &mut names)));
        }
        if !names.is_empty() {
            notes.push(format!(
                "`${{localEnv:…}}` is never read from your machine, so these have their defaults or no value: {}. \
                 Give a variable with `--env`, or a key with `paddock secret set`",
                Vec::from_iter(names.iter().map(|name| quoted(name))).join(", ")
            ));
        }
        notes
    }
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(keys) => keys.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

/// The value at a path of keys such as `build.args`. Null counts as absent.
fn read<T: DeserializeOwned>(json: &Value, path: &str) -> Result<Option<T>, String> {
    let value = path.split('.').fold(json, |value, key| &value[key]);
    serde_json::from_value(value.clone()).map_err(|error| format!("`{path}`: {error}"))
}

/// Checks the keys that only the build's VM reads, so that a slip shows before an image is pulled.
fn check_types(json: &Value) -> Result<(), String> {
    for key in ["containerUser", "remoteUser", "userEnvProbe", "workspaceFolder", "workspaceMount"]
    {
        read::<String>(json, key)?;
    }
    for key in ["build", "containerEnv", "features", "hostRequirements", "remoteEnv"] {
        read::<Map<String, Value>>(json, key)?;
    }
    read::<Vec<Value>>(json, "mounts")?;
    read::<Vec<String>>(json, "overrideFeatureInstallOrder")?;
    let is_one = |command: &Value| match command {
        Value::Array(words) => words.iter().all(Value::is_string),
        other => other.is_string() || other.is_null(),
    };
    let is_valid = |command: &Value| {
        command.as_object().map_or_else(|| is_one(command), |named| named.values().all(is_one))
    };
    match COMMANDS.iter().find(|key| !is_valid(&json[key])) {
        Some(key) => {
            Err(format!("`{key}` takes a string, a list of strings, or an object of those"))
        }
        None => Ok(()),
    }
}

fn read_base(json: &Value) -> Result<Base, String> {
    let fill = |text: &str| substitute(text, &mut BTreeSet::new());
    let first = |paths: &[&str]| -> Result<Option<String>, String> {
        let found = paths.iter().map(|path| read::<String>(json, path));
        let found = found.collect::<Result<Vec<_>, _>>()?;
        Ok(found.iter().flatten().map(|it| fill(it.trim())).find(|it| !it.is_empty()))
    };
    let names = ["build.dockerfile", "build.dockerFile", "dockerFile", "dockerfile"];
    let Some(path) = first(&names)? else {
        let image = first(&["image"])?.ok_or("the file needs `image` or `build.dockerfile`")?;
        return Ok(Base::Image(image));
    };
    let arguments = read::<Map<String, Value>>(json, "build.args")?.unwrap_or_default();
    let arguments = arguments.into_iter().filter(|(_, value)| !value.is_null());
    let text_of = |value: Value| value.as_str().map_or_else(|| value.to_string(), fill);
    let context = first(&["build.context", "context"])?;
    // As in the reference CLI, the Dockerfile's folder is the default.
    let beside = || path.rsplit_once('/').map_or(".", |(folder, _)| folder).to_owned();
    Ok(Base::Dockerfile {
        context: context.unwrap_or_else(beside),
        target: first(&["build.target"])?,
        arguments: arguments.map(|(name, value)| (name, text_of(value))).collect(),
        path,
    })
}

fn read_size(json: &Value) -> Result<Resize, String> {
    let amount = |path: &str| {
        let fault = || format!("write `{path}` like \"8gb\"");
        let text = read::<String>(json, path)?;
        text.map(|text| parse_amount(&text).ok_or_else(fault)).transpose()
    };
    Ok(Resize {
        cpus: read(json, "hostRequirements.cpus")?,
        memory_mib: amount("hostRequirements.memory")?,
        disk_mib: amount("hostRequirements.storage")?,
    })
}

/// The specification's units are powers of 1024.
fn parse_amount(text: &str) -> Option<Mebibytes> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit.trim_end_matches('b'))?;
    let bytes = number.trim().parse::<u64>().ok()?.checked_mul(1 << (10 * power))?;
    Some(Mebibytes(bytes.div_ceil(1 << 20).try_into().ok()?))
}

/// Fills in the variables that need no container, and adds the names in any `${localEnv:NAME}` to `local`.
fn substitute(mut text: &str, local: &mut BTreeSet<String>) -> String {
    let mut filled = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((inside, after)) = rest.split_once('}')
    {
        filled += before;
        match Vec::from_iter(inside.splitn(3, ':'))[..] {
            ["env" | "localEnv", name, ref default @ ..] => {
                local.insert(name.to_owned());
                filled += &default.concat();
            }
            ["containerWorkspaceFolder" | "localWorkspaceFolder"] => filled += WORKSPACE,
            ["containerWorkspaceFolderBasename" | "localWorkspaceFolderBasename"] => {
                filled += "repo";
            }
            _ => filled += &format!("${{{inside}}}"),
        }
        text = after;
    }
    filled + text
}
