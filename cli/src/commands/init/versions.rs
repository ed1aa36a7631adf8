//! Files that pin a language's version. The template `dev` has one version of each language, and ignores them.

use super::checkout::Folder;

/// Go is missing, because `go` fetches the version that `go.mod` asks for.
const PINS: [(&str, &[&str]); 4] = [
    ("Node", &[".nvmrc", ".node-version"]),
    ("Python", &[".python-version"]),
    ("Rust", &["rust-toolchain.toml", "rust-toolchain"]),
    ("tools", &[".tool-versions", "mise.toml"]),
];

/// A note for each pin that a session from `dev` would not follow.
pub fn ignored_pins(top: Folder) -> Vec<String> {
    // uv fetches the pinned Python itself.
    let is_ignored = |(language, _): &(&str, _)| *language != "Python" || !top.has("uv.lock");
    let note = |(language, files): (&str, _)| {
        Some(format!(
            "The template `dev` has Debian's {language}, whatever {} asks for. If the version matters, \
             add a Dockerfile or a dev container, remove `template`, and run `paddock init` again",
            top.first_of(files)?
        ))
    };
    PINS.into_iter().filter(is_ignored).filter_map(note).collect()
}
