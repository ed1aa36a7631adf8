//! What a project's sessions start from: its dev container, its Dockerfile, or else the template `dev`.

use anyhow::{Context, Result};
use paddock_protocol::{
    policy::{Preset, Rule},
    template::DEV,
};

use super::{checkout::Checkout, stages, versions};
use crate::commands::{runs::environment::Choice, templates::devcontainer};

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
    pub allow: Vec<Rule>,
    pub found: Option<String>,
    pub notes: Vec<String>,
}

/// A dev container or a Dockerfile that cannot be used is named, and the next choice is tried.
pub fn detect(checkout: &Checkout) -> Environment {
    let mut notes = Vec::new();
    let choices =
        [("dev container", dev_container(checkout)), ("Dockerfile", dockerfile(checkout))];
    for (kind, found) in choices {
        match found {
            Ok(Some(mut environment)) => {
                environment.notes.splice(..0, notes);
                return environment;
            }
            Ok(None) => {}
            Err(error) => notes.push(format!("The {kind} is not used: {error:#}")),
        }
    }
    notes.extend(versions::ignored_pins(checkout.top()));
    Environment { keys: vec![("template", DEV.to_owned())], notes, ..Environment::default() }
}

fn dev_container(checkout: &Checkout) -> Result<Option<Environment>> {
    let Some(file) = devcontainer::find(checkout.path())? else { return Ok(None) };
    let found = format!("a dev container ({})", file.strip_prefix(checkout.path())?.display());
    let choice = Choice { devcontainer: Some(".".to_owned()), ..Choice::default() };
    describe(checkout, choice, found).map(Some)
}

fn dockerfile(checkout: &Checkout) -> Result<Option<Environment>> {
    let top = checkout.top();
    let Some(file) = top.first_of(&DOCKERFILES) else { return Ok(None) };
    let choice = Choice {
        dockerfile: Some(file.to_owned()),
        // A Dockerfile that is kept in a folder is usually built from the top.
        context: file.contains('/').then(|| ".".to_owned()),
        target: stages::work_stage(&top.read(file)?).map(String::from),
        ..Choice::default()
    };
    describe(checkout, choice, format!("a Dockerfile ({file})")).map(Some)
}

fn describe(checkout: &Checkout, choice: Choice, found: String) -> Result<Environment> {
    let opened = choice.open_in(checkout.path())?.context("it names no base")?;
    let needs = opened.needs()?;
    let keys = [
        ("devcontainer", choice.devcontainer),
        ("dockerfile", choice.dockerfile),
        ("context", choice.context),
        ("target", choice.target),
    ];
    Ok(Environment {
        keys: keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect(),
        presets: needs.presets.into_iter().map(Preset::name).collect(),
        allow: needs.allow,
        found: Some(found),
        notes: opened.notes()?,
    })
}
