//! Names for sets of destinations.
//!
//! Those of package managers are not listed here, because mirrors and CDNs move. Each is a probe
//! that an admin runs, and the names that it reaches are the preset.

use std::{fmt, str::FromStr};

use crate::template::{BASE, DEV};

#[derive(Clone, Copy, Debug, PartialEq, Eq, utoipa::ToSchema)]
#[schema(value_type = String, example = "anthropic")]
pub struct Preset(usize);

pub enum Source {
    Fixed(&'static [&'static str]),
    Learned {
        template: &'static str,
        /// What it reaches is not learned.
        setup: &'static str,
        probe: &'static str,
    },
}

const fn in_dev(probe: &'static str) -> Source {
    Source::Learned { template: DEV, setup: "", probe }
}

const PRESETS: &[(&str, Source)] = &[
    ("anthropic", Source::Fixed(&["api.anthropic.com"])),
    ("openai", Source::Fixed(&["api.openai.com"])),
    ("gemini", Source::Fixed(&["generativelanguage.googleapis.com"])),
    (
        "github",
        Source::Fixed(&[
            "github.com",
            "api.github.com",
            "codeload.github.com",
            "*.githubusercontent.com",
        ]),
    ),
    (
        "vscode",
        Source::Fixed(&[
            "update.code.visualstudio.com",
            "vscode.download.prss.microsoft.com",
            "*.vscode-cdn.net",
        ]),
    ),
    (
        "apt",
        Source::Learned {
            template: BASE,
            setup: "",
            probe: "sudo apt-get update --error-on=any && apt-get download hello",
        },
    ),
    ("npm", in_dev("npm install --no-save is-number")),
    ("pip", in_dev("pip download six")),
    ("cargo", in_dev("cargo new probe && cd probe && cargo add itoa && cargo fetch")),
    ("go", in_dev("go mod init probe && go get rsc.io/quote")),
    ("docker", in_dev("docker pull busybox")),
    (
        "maven",
        Source::Learned {
            template: BASE,
            setup: "sudo apt-get update && sudo apt-get install --yes --no-install-recommends maven",
            probe: "mvn --batch-mode dependency:get -Dartifact=junit:junit:4.13.2",
        },
    ),
];

impl Preset {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..PRESETS.len()).map(Self)
    }

    pub fn name(self) -> &'static str {
        PRESETS[self.0].0
    }

    pub fn source(self) -> &'static Source {
        &PRESETS[self.0].1
    }
}

impl FromStr for Preset {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::all().find(|preset| preset.name().eq_ignore_ascii_case(text.trim())).ok_or_else(
            || {
                let known: Vec<String> = Self::all().map(|preset| format!("`{preset}`")).collect();
                let written = crate::text::quoted(text).replace(['"', '`'], "");
                format!("unknown preset `{written}`, expected one of {}", known.join(", "))
            },
        )
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

crate::serde_as_text!(Preset);
