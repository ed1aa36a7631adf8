//! Names for sets of destinations.
//!
//! The destinations of package managers are not listed here, because mirrors and CDNs move. An
//! admin runs a probe for each, and the names that the probe reaches are the preset.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, utoipa::ToSchema)]
#[schema(value_type = String, example = "anthropic")]
pub struct Preset(usize);

pub enum Source {
    Fixed(&'static [&'static str]),
    /// `paddock preset learn` finds the rules, and the server stores them.
    Learned,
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
    ("apt", Source::Learned),
    ("npm", Source::Learned),
    ("pip", Source::Learned),
    ("cargo", Source::Learned),
    ("go", Source::Learned),
    ("docker", Source::Learned),
    ("maven", Source::Learned),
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
