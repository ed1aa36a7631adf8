//! How to install and run one coding agent. People write a profile as TOML.

use std::collections::BTreeMap;

use paddock_protocol::{
    Name, NameError,
    api::InteractiveAgent,
    run::{CallHome, is_word},
};
use serde::{Deserialize, Serialize};

use crate::error::Result;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// The npm package, with its version. Without a package, the template must have the agent already.
    pub package: Option<String>,
    /// The secret that the run is granted. `{provider}` stands for what comes before the `/` in the model's name.
    /// A model server that takes no key needs no secret.
    pub secret: Option<String>,
    /// The agent's command, which gets the prompt on its standard input. An argument with `{model}` is left
    /// out if there is no model.
    pub command: Vec<String>,
    /// The command that carries on from the last conversation. Defaults to `command`.
    pub resume: Option<Vec<String>>,
    /// The agent's task ends with a note on how to ask for the time and money that are left.
    #[serde(default)]
    pub mention_limits: bool,
    /// The command for a person at a terminal. Defaults to the program of `command`, without arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interactive: Option<Vec<String>>,
    /// The model for a run that names no model.
    pub model: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The content of files, by their paths under the user's home.
    #[serde(default)]
    pub files: BTreeMap<String, String>,
    /// What the agent asks for of its own accord. The list allows nothing, and only keeps these denials from
    /// raising an alarm.
    #[serde(default)]
    pub calls_home: Vec<CallHome>,
}

impl Profile {
    pub fn check(&self) -> Result<(), String> {
        let texts = self
            .command
            .iter()
            .chain(self.resume.iter().flatten())
            .chain(self.interactive.iter().flatten())
            .chain(self.files.keys())
            .chain(self.files.values());
        if self.command.is_empty() || self.resume.iter().chain(&self.interactive).any(Vec::is_empty)
        {
            Err("`command`, `resume` and `interactive` must name a program".to_owned())
        } else if texts.chain(&self.model).chain(&self.secret).any(|text| text.contains('\0')) {
            Err("a profile holds no NUL".to_owned())
        } else if self.package.as_ref().is_some_and(|package| !is_word(package)) {
            Err("write `package` like @acme/agent@1.2.3".to_owned())
        } else {
            Ok(())
        }
    }

    pub fn argv(&self, model: Option<&str>, resume: bool) -> Vec<String> {
        self.with_model(self.resume.as_ref().filter(|_| resume).unwrap_or(&self.command), model)
    }

    /// Fails if the model's provider cannot be the name of a secret.
    pub fn interactive(&self, model: Option<&str>) -> Result<InteractiveAgent, NameError> {
        let program = self.command.get(..1).unwrap_or_default();
        Ok(InteractiveAgent {
            argv: self.with_model(self.interactive.as_deref().unwrap_or(program), model),
            env: self.env.clone(),
            files: self.files.clone(),
            secret: self.secret_for(model).transpose()?,
        })
    }

    fn with_model(&self, words: &[String], model: Option<&str>) -> Vec<String> {
        let fill = |word: &String| match model.or(self.model.as_deref()) {
            Some(model) => Some(word.replace("{model}", model)),
            None => (!word.contains("{model}")).then(|| word.clone()),
        };
        words.iter().filter_map(fill).collect()
    }

    pub fn secret_for(&self, model: Option<&str>) -> Option<Result<Name, NameError>> {
        let provider = model
            .or(self.model.as_deref())
            .and_then(|model| model.split('/').next())
            .unwrap_or_default();
        let built_in = match provider {
            "google" => "gemini",
            "azure" => "azure-openai",
            "amazon-bedrock" => "bedrock",
            provider => provider,
        };
        Some(self.secret.as_ref()?.replace("{provider}", built_in).parse())
    }
}
