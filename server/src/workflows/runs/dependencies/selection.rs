//! Which of a repository's files an install sees.

use glob::Pattern;

use crate::{
    error::Result,
    workflows::runs::protected::{lists_dependencies, matches_any, pattern},
};

/// In lower case. These names add to those that [`lists_dependencies`] knows.
const NAMES: &[&str] = &[
    ".mise.toml",
    ".node-version",
    ".npmrc",
    ".nvmrc",
    ".pnpmfile.cjs",
    ".pnpmfile.mjs",
    ".python-version",
    ".ruby-version",
    ".tool-versions",
    ".yarnrc",
    ".yarnrc.yml",
    "bunfig.toml",
    "deno.jsonc",
    "gems.locked",
    "gems.rb",
    "go.work.sum",
    "gradle.properties",
    "gradlew",
    "lerna.json",
    "mise.toml",
    "mvnw",
    "package.json5",
    "package.yaml",
    "pip.conf",
    "poetry.toml",
    "pylock.toml",
    "rust-toolchain",
    "rust-toolchain.toml",
    "settings.gradle",
    "settings.gradle.kts",
    "uv.toml",
];
/// Parts of a path, which is given a first slash.
const PLACES: &[&str] = &[
    "/.bundle/config",
    "/.cargo/config",
    "/.mvn/",
    "/.yarn/patches/",
    "/.yarn/plugins/",
    "/.yarn/releases/",
    "/gradle/verification-metadata.xml",
    "/gradle/wrapper/",
];

pub struct Selection {
    /// Each of `install_files`, as it was written and as a pattern.
    globs: Vec<(String, Pattern)>,
}

impl Selection {
    pub fn new(globs: &[String]) -> Result<Self> {
        let globs = globs.iter().map(|glob| Ok((glob.clone(), pattern(glob)?)));
        Ok(Self { globs: globs.collect::<Result<_>>()? })
    }

    pub fn covers(&self, path: &str) -> bool {
        is_built_in(path) || self.globs.iter().any(|(_, pattern)| matches(pattern, path))
    }

    /// The globs that match none of `paths`.
    pub fn unmatched(&self, paths: &[String]) -> Vec<String> {
        let is_unmatched = |pattern| !paths.iter().any(|path| matches(pattern, path));
        self.globs.iter().filter(|(_, it)| is_unmatched(it)).map(|(glob, _)| glob.clone()).collect()
    }
}

fn matches(pattern: &Pattern, path: &str) -> bool {
    matches_any(std::slice::from_ref(pattern), path)
}

fn is_built_in(path: &str) -> bool {
    let path = format!("/{}", path.to_ascii_lowercase());
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_patch =
        path.contains("/patches/") && (name.ends_with(".patch") || name.ends_with(".diff"));
    // A gemspec usually loads its gem's version.
    let is_gem_version = name == "version.rb" && path.contains("/lib/");
    let is_listed = lists_dependencies(&path)
        || NAMES.contains(&name)
        || PLACES.iter().any(|place| path.contains(place));
    !path.contains("/node_modules/") && (is_listed || is_patch || is_gem_version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tools_manifests_are_seen_in_any_folder_and_source_is_not() {
        let selection = Selection::new(&[]).unwrap();
        let seen = "package.json packages/ui/package.json package-lock.json .npmrc pnpm-workspace.yaml yarn.lock
            .yarnrc.yml .yarn/releases/yarn-4.cjs patches/left-pad+1.3.0.patch bun.lock requirements-dev.txt
            requirements/base.txt uv.lock poetry.lock pyproject.toml .python-version crates/a/Cargo.toml Cargo.lock
            .cargo/config.toml rust-toolchain.toml go.mod go.work.sum core/pom.xml .mvn/wrapper/maven-wrapper.jar
            gradlew settings.gradle.kts gradle/libs.versions.toml gradle/wrapper/gradle-wrapper.jar Gemfile
            Gemfile.lock web.gemspec lib/web/version.rb";
        for path in seen.split_whitespace() {
            assert!(selection.covers(path), "{path}");
        }
        let unseen = "README.md src/main.rs index.js .env patches/apply.js lib/web.rb notes.txt
            node_modules/a/package.json .yarn/cache/a.zip";
        for path in unseen.split_whitespace() {
            assert!(!selection.covers(path), "{path}");
        }
    }

    #[test]
    fn a_glob_adds_files_or_whole_folders_and_one_that_matches_nothing_is_named() {
        let globs = [" ./prisma/ ", "*.proto", "nothing"].map(String::from);
        let selection = Selection::new(&globs).unwrap();
        let paths = ["prisma/a/schema.prisma", "api/a.proto"].map(String::from);
        assert!(paths.iter().all(|path| selection.covers(path)));
        assert!(!selection.covers("src/prisma/client.ts"));
        assert_eq!(selection.unmatched(&paths), ["nothing"]);
    }
}
