//! What a project's sessions start from: its dev container, its Dockerfile, or else the template `dev`.

use anyhow::Result;
use paddock_protocol::template::DEV;

use super::{checkout::Checkout, stages};

const DOCKERFILES: [&str; 6] = [
    "Dockerfile.dev",
    "dev.Dockerfile",
    "Dockerfile",
    "dockerfile",
    "Containerfile",
    "docker/Dockerfile",
];

#[derive(Default)]
pub struct Environment {
    pub keys: Vec<(&'static str, String)>,
    pub presets: Vec<&'static str>,
    pub found: Option<String>,
    pub notes: Vec<String>,
}

pub fn detect(checkout: &Checkout) -> Result<Environment> {
    let top = checkout.top();
    let mut environment = Environment::default();
    if let Some(file) = top.first_of(&DOCKERFILES) {
        environment.found = Some(format!("a Dockerfile ({file})"));
        environment.keys.push(("dockerfile", file.to_owned()));
        let text = top.read(file)?;
        environment.keys.extend(stages::work_stage(&text).map(|it| ("target", it.to_owned())));
    } else {
        environment.keys.push(("template", DEV.to_owned()));
    }
    Ok(environment)
}
