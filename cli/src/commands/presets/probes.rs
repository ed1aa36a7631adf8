//! The commands that `preset learn` runs. The names that a probe reaches become its preset.

use paddock_protocol::{
    policy::Preset,
    template::{BASE, DEV},
};

pub struct Probe {
    pub template: &'static str,
    /// Runs before `command`. What the set-up reaches is not learned.
    pub setup: &'static str,
    pub command: &'static str,
}

impl Probe {
    /// `None` for a preset whose rules are fixed.
    pub fn of(preset: Preset) -> Option<Self> {
        let in_dev = |command| Self { template: DEV, setup: "", command };
        Some(match preset.name() {
            "apt" => Self {
                template: BASE,
                setup: "",
                command: "sudo apt-get update --error-on=any && apt-get download hello",
            },
            // A `yarn.lock` names Yarn's own registry.
            "npm" => in_dev(
                "npm install --no-save is-number yarn@1 && mkdir probe && cd probe && ../node_modules/.bin/yarn add is-odd",
            ),
            "pip" => in_dev("pip download six"),
            "cargo" => in_dev("cargo new probe && cd probe && cargo add itoa && cargo fetch"),
            // The module proxy serves small modules itself, and redirects to an object store for large ones.
            "go" => in_dev(
                "go mod init probe && go get rsc.io/quote && go mod download github.com/klauspost/compress@v1.18.0",
            ),
            "docker" => in_dev("docker pull busybox"),
            "maven" => Self {
                template: BASE,
                setup: "sudo apt-get update && sudo apt-get install --yes --no-install-recommends maven",
                command: "mvn --batch-mode dependency:get -Dartifact=junit:junit:4.13.2",
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use paddock_protocol::policy::Source;

    use super::*;

    #[test]
    fn exactly_the_learned_presets_have_a_probe() {
        for preset in Preset::all() {
            let is_learned = matches!(preset.source(), Source::Learned);
            assert_eq!(Probe::of(preset).is_some(), is_learned, "{preset}");
        }
    }
}
