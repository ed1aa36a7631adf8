//! Starts the script that builds a Dockerfile.

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use paddock_protocol::guest::BUILDAH_SCRIPT;

use crate::atomic_file;

pub fn run(arguments: &[String]) -> Result<()> {
    atomic_file::replace(BUILDAH_SCRIPT, include_str!("buildah.sh"), 0o755)?;
    Err(Command::new(BUILDAH_SCRIPT).args(arguments).exec()).context("cannot start Buildah")
}
