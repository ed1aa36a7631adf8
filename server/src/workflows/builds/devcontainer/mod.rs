//! The stages that make a dev container of an image. `setup.js` does the work in the build's VM, with the
//! toolbox's Node, since the image's label and the features are a stranger's files.

use paddock_protocol::{
    guest::{Command, Tool},
    template::{Definition, Digest, is_absolute},
};
use paddock_text::devcontainer::Config;

use crate::{
    error::{Error, Result},
    workflows::shell,
};

const SOURCE: &str = "/etc/paddock/devcontainer/source";
const DEFAULT_PATH: &str = ".devcontainer/devcontainer.json";
const PROGRAMS: [[&str; 2]; 5] = [
    ["features.js", include_str!("features.js")],
    ["lifecycle.js", include_str!("lifecycle.js")],
    ["machine.js", include_str!("machine.js")],
    ["metadata.js", include_str!("metadata.js")],
    ["setup.js", include_str!("setup.js")],
];

/// A command to run as root, with the upload that is its input.
pub struct Task {
    pub title: String,
    pub command: Command,
    pub input: Option<Digest>,
}

/// The file of a definition that is for a dev container.
pub fn read(definition: &Definition) -> Result<Option<Config>> {
    let path = path_of(definition);
    let Some(text) = &definition.devcontainer_text else {
        return match definition.devcontainer.is_some() || definition.devcontainer_upload.is_some() {
            true => Err(Error::invalid("`devcontainer` needs `devcontainer_text`")),
            false => Ok(None),
        };
    };
    let config = Config::parse(text).map_err(|fault| Error::invalid(format!("{path}: {fault}")))?;
    let bases = [&definition.image, &definition.archive, &definition.dockerfile_text];
    if bases.iter().all(|base| base.is_none()) {
        return Err(Error::invalid(format!(
            "give what {path} builds on as `image` or `dockerfile_text`"
        )));
    } else if path.starts_with('/') || !is_absolute(&format!("/{path}")) {
        return Err(Error::invalid("`devcontainer` is a path in the repository, without `..`"));
    }
    Ok(Some(config))
}

fn path_of(definition: &Definition) -> &str {
    definition.devcontainer.as_deref().unwrap_or(DEFAULT_PATH)
}

/// A sentence for each thing that the file asks for in vain.
pub fn notes(definition: &Definition) -> Result<Vec<String>> {
    let notes = read(definition)?.map(|config| config.notes()).unwrap_or_default();
    Ok(notes.iter().map(|note| format!("{}: {note}", path_of(definition))).collect())
}

pub fn tasks(definition: &Definition) -> Result<Vec<Task>> {
    let Some(config) = read(definition)? else { return Ok(Vec::new()) };
    let path = path_of(definition);
    let copy = definition.devcontainer_upload.map(|upload| Task {
        title: "Copy the local features".to_owned(),
        command: Command::Tool(Tool::Unpack { path: SOURCE.to_owned() }),
        input: Some(upload),
    });
    let json = config.to_json();
    let user = definition.user.as_deref().unwrap_or_default();
    let arguments = [&[json.as_str(), path, user], PROGRAMS.as_flattened()].concat();
    let set_up = Task {
        title: format!("Set up {path}"),
        command: shell::script(include_str!("install.sh"), &arguments).command,
        input: None,
    };
    Ok(copy.into_iter().chain([set_up]).collect())
}
