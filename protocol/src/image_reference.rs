//! The name of a container image, as `docker pull` takes it.

use std::str::FromStr;

use crate::{template::Digest, text::quoted};

const DOCKER_HUB: &str = "index.docker.io";
const MAX_REPOSITORY_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, with Docker's defaults filled in. Each part is safe to
/// put in a URL as it is.
#[derive(Debug, PartialEq, Eq)]
pub struct ImageReference {
    /// A host, and perhaps a port.
    pub registry: String,
    pub repository: String,
    /// The digest if there is one, and otherwise the tag.
    pub version: String,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0} is not an image reference. Write one like node:22 or registry.example.com/team/image:1.2"
)]
pub struct ImageReferenceError(String);

impl ImageReference {
    /// A registry's host as people write it, in the form that [`Self::registry`] has.
    pub fn registry_at(host: &str) -> String {
        match host.trim().trim_start_matches("https://").trim_end_matches('/') {
            "docker.io" => DOCKER_HUB.to_owned(),
            other => other.to_owned(),
        }
    }
}

impl FromStr for ImageReference {
    type Err = ImageReferenceError;

    fn from_str(text: &str) -> Result<Self, ImageReferenceError> {
        parse(text.trim().trim_start_matches("docker://").trim_start_matches("https://"))
            .ok_or_else(|| ImageReferenceError(quoted(text)))
    }
}

fn parse(text: &str) -> Option<ImageReference> {
    // Docker takes the first component for a registry only if the component looks like a host.
    let (registry, rest) = match text.split_once('/') {
        Some(("docker.io", rest)) => (DOCKER_HUB, rest),
        Some((host, rest)) if host == "localhost" || host.contains(['.', ':']) => (host, rest),
        _ => (DOCKER_HUB, text),
    };
    let (rest, digest) = match rest.split_once('@') {
        Some((rest, digest)) => (rest, Some(digest.parse::<Digest>().ok()?)),
        None => (rest, None),
    };
    let (path, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
    let is_official = registry == DOCKER_HUB && !path.contains('/');
    let repository = if is_official { format!("library/{path}") } else { path.to_owned() };
    (is_registry(registry) && is_repository(&repository) && is_tag(tag)).then(|| ImageReference {
        registry: registry.to_owned(),
        repository,
        version: digest.map_or_else(|| tag.to_owned(), |digest| digest.to_string()),
    })
}

fn is_registry(text: &str) -> bool {
    let (host, port) = text.split_once(':').unwrap_or((text, "443"));
    let is_label = |label: &str| {
        label.starts_with(|c: char| c.is_ascii_alphanumeric())
            && label.ends_with(|c: char| c.is_ascii_alphanumeric())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    host.split('.').all(is_label) && port.parse::<u16>().is_ok()
}

fn is_repository(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    let is_component = |component: &str| {
        component.starts_with(is_plain)
            && component.ends_with(is_plain)
            && component.split(is_plain).all(is_separator)
    };
    text.len() <= MAX_REPOSITORY_BYTES && text.split('/').all(is_component)
}

fn is_tag(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= MAX_TAG_BYTES
        && text.starts_with(is_word)
        && text.chars().all(|c| is_word(c) || ".-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<String> {
        let ImageReference { registry, repository, version } = text.parse().ok()?;
        Some(format!("{registry} {repository} {version}"))
    }

    #[test]
    fn dockers_defaults_are_filled_in() {
        for (text, expected) in [
            ("alpine", "index.docker.io library/alpine latest"),
            ("docker.io/alpine:3", "index.docker.io library/alpine 3"),
            ("team/a__b.c:V1.2-rc_1", "index.docker.io team/a__b.c V1.2-rc_1"),
            ("r.test:5000", "index.docker.io library/r.test 5000"),
            (" r.test:5000/a/b ", "r.test:5000 a/b latest"),
            ("docker://localhost/a", "localhost a latest"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
    }

    #[test]
    fn a_digest_wins_over_a_tag() {
        let digest = format!("sha256:{}", "0".repeat(64));
        assert_eq!(read(&format!("r.test/a:1@{digest}")).unwrap(), format!("r.test a {digest}"));
    }

    #[test]
    fn separators_are_those_that_a_registry_accepts() {
        for text in ["a.b", "a_b", "a__b", "a---b", "r-1.test/a"] {
            assert!(read(text).is_some(), "{text}");
        }
        for text in ["a..b", "a___b", "a.-b", "a-", "r-.test/a", "-r.test/a"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn a_reference_cannot_leave_its_repository() {
        for text in [
            "",
            "r.test/../x",
            "r.test//x",
            "r.test/a:../x",
            "r.test/a:..",
            "r.test/a?x",
            "r.test/%2e%2e/x",
            "r.test#/a",
            "r.test:x/a",
            "u@r.test/a",
            "r.test/a@md5:0",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
