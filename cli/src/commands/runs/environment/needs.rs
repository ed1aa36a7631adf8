//! A guess at what an environment's build will want to reach, from the words of its files.

use anyhow::Result;
use paddock_protocol::{
    ImageReference,
    policy::{Preset, Rule},
};
use url::Url;

use super::Environment;

/// Each preset, with the programs that use it.
const PROGRAMS: [(&str, &[&str]); 6] = [
    ("apt", &["apt", "apt-get"]),
    ("npm", &["corepack", "npm", "npx", "pnpm", "yarn"]),
    ("pip", &["pip", "pip3", "pipx", "poetry", "uv"]),
    ("cargo", &["cargo"]),
    ("go", &["go"]),
    ("maven", &["./mvnw", "mvn"]),
];

#[derive(Debug, Default)]
pub struct Needs {
    pub presets: Vec<Preset>,
    /// The registries and servers of features. The server pulls images, which therefore need no rule.
    pub allow: Vec<Rule>,
}

impl Environment {
    pub fn needs(&self) -> Result<Needs> {
        let config = self.container().map(|container| &container.config);
        let mut text = self.outline()?.text;
        text += &config.map(|config| config.commands().join("\n")).unwrap_or_default();
        let words =
            Vec::from_iter(text.split(|it: char| it.is_whitespace() || "\"';&|(".contains(it)));
        let is_used = |programs: &[&str]| programs.iter().any(|program| words.contains(program));
        let mut names = Vec::from_iter(PROGRAMS.iter().filter(|it| is_used(it.1)).map(|it| it.0));

        let mut allow = Vec::new();
        for id in config.iter().flat_map(|it| it.features()).filter(|id| !id.starts_with('.')) {
            allow.extend(server_of(id).filter(|rule| !allow.contains(rule)));
            // Most published features install Debian's packages or a release from GitHub, and are stored there.
            names.extend(["apt", "github"]);
        }
        Ok(Needs {
            presets: Preset::all().filter(|it| names.contains(&it.name())).collect(),
            allow,
        })
    }
}

fn server_of(feature: &str) -> Option<Rule> {
    let address = match feature.starts_with("https://") {
        true => feature.to_owned(),
        false if feature.split_once('/')?.0.contains(['.', ':']) => {
            format!("https://{}", feature.to_lowercase().parse::<ImageReference>().ok()?.registry)
        }
        false => return None,
    };
    let url = Url::parse(&address).ok()?;
    Rule::for_connection(url.host_str()?, url.port_or_known_default()?).ok()
}
