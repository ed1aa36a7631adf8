//! Which stage of a Dockerfile an agent can work in.

/// What projects call the stage that is for working in, best first.
const WORK_STAGES: [&str; 6] = ["dev", "development", "devel", "test", "tests", "testing"];
/// Parts of the names of images that have a compiler or a package manager.
const TOOLCHAIN_IMAGES: [&str; 9] =
    ["node", "python", "uv", "rust", "golang", "maven", "gradle", "jdk", "devcontainers"];

struct Stage<'a> {
    name: Option<&'a str>,
    /// The image that the stage starts from, through any earlier stages.
    image: String,
}

/// `None` for the last stage. That stage is often only the finished program, and then an earlier
/// stage has the tools.
pub fn work_stage(dockerfile: &str) -> Option<&str> {
    let stages = stages(dockerfile);
    let is_named = |stage: &Stage, name| stage.name.is_some_and(|it| it.eq_ignore_ascii_case(name));
    let has_tools = |stage: &Stage| {
        let image = stage.image.split([':', '@']).next().unwrap_or_default();
        !image.contains("distroless") && TOOLCHAIN_IMAGES.iter().any(|it| image.contains(it))
    };
    let named = WORK_STAGES.iter().find_map(|name| stages.iter().find(|it| is_named(it, name)));
    match named {
        Some(stage) => stage.name,
        None if stages.last().is_none_or(has_tools) => None,
        None => stages.iter().rev().filter(|stage| has_tools(stage)).find_map(|stage| stage.name),
    }
}

fn stages(dockerfile: &str) -> Vec<Stage<'_>> {
    let mut stages: Vec<Stage> = Vec::new();
    for line in dockerfile.lines() {
        let mut words = line.split_whitespace().filter(|word| !word.starts_with("--"));
        if !words.next().is_some_and(|word| word.eq_ignore_ascii_case("from")) {
            continue;
        }
        let (base, name) = match Vec::from_iter(words)[..] {
            [base] => (base, None),
            [base, keyword, name] if keyword.eq_ignore_ascii_case("as") => (base, Some(name)),
            _ => continue,
        };
        let is_base = |stage: &&Stage| stage.name.is_some_and(|it| it.eq_ignore_ascii_case(base));
        let image = stages.iter().find(is_base).map_or(base, |stage| &stage.image);
        stages.push(Stage { name, image: image.to_ascii_lowercase() });
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::work_stage;

    #[test]
    fn the_stage_with_the_tools_is_chosen() {
        for (dockerfile, stage) in [
            ("FROM debian\nRUN true", None),
            ("FROM node:22 AS base\nFROM base AS build\nFROM base", None),
            ("FROM node:22 AS base\nfrom base as Dev\nFROM base AS test\nFROM base", Some("Dev")),
            ("FROM --platform=$P golang:1 AS build\nFROM scratch", Some("build")),
            ("FROM node AS a\nFROM a AS b\nFROM r.test/distroless/nodejs22", Some("b")),
            ("FROM debian AS a\nRUN <<E\nfrom os import path\nE\nFROM nginx", None),
        ] {
            assert_eq!(work_stage(dockerfile), stage, "{dockerfile}");
        }
    }
}
