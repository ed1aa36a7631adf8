//! Cargo, Go and Maven, each of which has one way to fetch and one way to test.

use anyhow::Result;

use super::{Toolchain, unless_present};
use crate::commands::init::checkout::Folder;

pub fn cargo(folder: Folder) -> Result<Option<Toolchain>> {
    Ok(folder.has("Cargo.toml").then(|| Toolchain {
        name: "Cargo",
        evidence: folder.first_of(&["Cargo.lock"]).unwrap_or("Cargo.toml").to_owned(),
        presets: vec!["cargo"],
        install: vec!["cargo fetch".to_owned()],
        check: Some("cargo test --workspace".to_owned()),
        ..Toolchain::default()
    }))
}

pub fn go(folder: Folder) -> Result<Option<Toolchain>> {
    Ok(folder.has("go.mod").then(|| Toolchain {
        name: "Go",
        evidence: "go.mod".to_owned(),
        presets: vec!["go"],
        install: vec!["go mod download".to_owned()],
        check: Some("go test ./...".to_owned()),
        ..Toolchain::default()
    }))
}

/// No built-in template has Java, so Maven and a JDK come from Debian.
pub fn maven(folder: Folder) -> Result<Option<Toolchain>> {
    let from_debian =
        "{ sudo apt-get update; sudo apt-get install -y maven default-jdk-headless; }";
    Ok(folder.has("pom.xml").then(|| Toolchain {
        name: "Maven",
        evidence: "pom.xml".to_owned(),
        presets: vec!["apt", "maven"],
        install: vec![
            unless_present("mvn", from_debian),
            // A module that needs another's jar cannot be resolved yet, and the check builds that jar.
            "mvn --batch-mode --fail-never dependency:go-offline".to_owned(),
        ],
        check: Some("mvn --batch-mode test".to_owned()),
        ..Toolchain::default()
    }))
}
