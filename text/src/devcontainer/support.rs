//! What becomes of each key of `devcontainer.json`.

use paddock_protocol::text::quoted;
use serde_json::{Map, Value};

/// Keys that are honoured, that only describe, or that a VM with a root user fulfils anyway.
const SUPPORTED: &[&str] = &[
    "$schema",
    "build",
    "build.args",
    "build.context",
    "build.dockerFile",
    "build.dockerfile",
    "build.target",
    "capAdd",
    "containerEnv",
    "containerUser",
    "context",
    "dockerFile",
    "dockerfile",
    "features",
    "hostRequirements",
    "hostRequirements.cpus",
    "hostRequirements.memory",
    "hostRequirements.storage",
    "image",
    "init",
    "name",
    "onCreateCommand",
    "overrideFeatureInstallOrder",
    "postAttachCommand",
    "postCreateCommand",
    "postStartCommand",
    "privileged",
    "remoteEnv",
    "remoteUser",
    "securityOpt",
    "updateContentCommand",
    "updateRemoteUserUID",
    "userEnvProbe",
    "waitFor",
    "workspaceFolder",
    "workspaceMount",
];
const NESTED: [&str; 2] = ["build", "hostRequirements"];

/// A sentence for each key that asks for something in vain.
pub fn notes(keys: &Map<String, Value>) -> Vec<String> {
    let nested = NESTED.into_iter().flat_map(|outer| {
        let inner = keys.get(outer).and_then(Value::as_object).into_iter().flatten();
        inner.map(move |(key, value)| (format!("{outer}.{key}"), value))
    });
    let all = keys.iter().map(|(key, value)| (key.clone(), value)).chain(nested);
    all.filter(|(key, value)| !SUPPORTED.contains(&key.as_str()) && asks_for_something(key, value))
        .map(|(key, _)| match consequence(&key) {
            Some(consequence) => format!("`{key}` is not supported. {consequence}"),
            None => format!("{} is not a key that Paddock knows, and is not used", quoted(&key)),
        })
        .collect()
}

fn asks_for_something(key: &str, value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on != (key == "overrideCommand"),
        Value::Array(items) => !items.is_empty(),
        Value::Object(keys) => !keys.is_empty(),
        Value::Number(_) | Value::String(_) => true,
    }
}

fn consequence(key: &str) -> Option<&'static str> {
    Some(match key {
        "initializeCommand" => "The command is meant for your own machine, and is never run",
        "mounts" => "Nothing of your machine is mounted, and a volume is an empty folder",
        "runArgs" => "A session is a VM. Give variables in `containerEnv`, or with `--env`",
        "appPort" | "forwardPorts" | "otherPortsAttributes" | "portsAttributes" => {
            "`paddock port` reaches a session's port"
        }
        "customizations" | "devPort" | "extensions" | "settings" => {
            "No editor's settings or extensions are installed"
        }
        "secrets" => "Store each with `paddock secret set`, and grant it in `secrets`",
        "overrideCommand" => "The image's own command is not run. Start it in `postStartCommand`",
        "shutdownAction" => "A session runs until it is stopped",
        "build.cacheFrom" => "No cache is taken from another image",
        "build.options" => "The builder is given no further options",
        "hostRequirements.gpu" => "A session has no GPU",
        _ => return None,
    })
}
