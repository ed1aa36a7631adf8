//! Gives the CAs to each container and build step, and leaves no trace of them in an image.
//!
//! Docker, BuildKit, Podman and Buildah all start a container by running an OCI runtime on a bundle:
//! a folder with the container's `config.json`. A wrapper stands in front of the runtime, and so
//! acts after the engine has stored the configuration that goes into images. A container gets:
//!
//! - a [`trust_mount`] under its `/dev`, which is in no layer, and variables that name the files there;
//! - an [`injection`] of the CAs into its own stores, for programs that read no variable or have lost it.
//!
//! ```text
//! create, restore ─┐                     ┌─ pause (before a commit) ─┐
//! run ─────────────┼─► CAs are injected ─┼─ delete ──────────────────┼─► the stores are as they were
//! exec, resume ────┘                     └─ the end of `run` ────────┘
//! ```
//!
//! A container that cannot be given the CAs starts without them.

mod injection;
mod invocation;
mod spec;
mod trust_mount;

use std::{
    env, fs,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use serde::Deserialize;

use self::{
    invocation::{Action, Invocation},
    spec::Container,
};
use super::authorities::Authorities;
use crate::{atomic_file, program, sys, toolbox};

/// First on the `PATH` of every daemon. Docker searches at each call, and so needs no restart.
pub const WRAPPER: &str = "/usr/local/sbin/runc";
/// Where a real runtime goes that was installed in the wrapper's place.
const DIVERTED: &str = "/usr/local/sbin/runc.distrib";
/// Podman and Buildah go by their configuration, and not by the `PATH`.
const CRUN_WRAPPER: &str = "/etc/paddock/crun";
const PODMAN_CONFIG: &str = "/etc/containers/containers.conf.d/00-paddock-trust.conf";
const CONTAINERD_BUNDLES: &[&str] = &[
    "/run/containerd/io.containerd.runtime.v2.task/moby",
    "/run/docker/containerd/daemon/io.containerd.runtime.v2.task/moby",
];

pub fn wrap_runtimes() -> Result<()> {
    if Path::new(WRAPPER).exists() && !is_wrapper(WRAPPER.as_ref()) {
        fs::rename(WRAPPER, DIVERTED)?;
    }
    for (path, name) in [(WRAPPER, "runc"), (CRUN_WRAPPER, "crun")] {
        let command = format!("{} runtime {name}", program::path());
        atomic_file::replace(path, toolbox::script(&command), 0o755)?;
    }
    let config =
        format!("[engine.runtimes]\nrunc = [\"{WRAPPER}\"]\ncrun = [\"{CRUN_WRAPPER}\"]\n");
    atomic_file::replace(PODMAN_CONFIG, config, 0o644)
}

fn is_wrapper(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() < 1024)
        && atomic_file::read(path).is_ok_and(|script| script.contains("/paddock-guest runtime "))
}

/// The wrapper, which becomes the runtime called `name`, or ends as that runtime does.
pub fn run_runtime(name: &str, arguments: &[String]) -> Result<()> {
    let runtime = find_runtime(name).with_context(|| format!("{name} is not installed"))?;
    let mut command = Command::new(&runtime);
    command.args(arguments);
    let Some(invocation) = Invocation::parse(arguments) else { return Err(command.exec().into()) };

    // Whatever the wrapper printed would be taken for the container's output.
    let container = bundle_of(&runtime, &invocation).and_then(|bundle| Container::open(&bundle));
    let Ok(mut container) = container else { return Err(command.exec().into()) };
    let _ = prepare(&mut container, &invocation);
    if invocation.action != Action::Run {
        return Err(command.exec().into());
    }
    // BuildKit takes its snapshot as soon as `run` returns, and deletes the container later.
    let status = sys::spawn::kill_with_parent(&mut command).status();
    let _ = injection::revert(&container);
    let status = status?;
    std::process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

fn find_runtime(name: &str) -> Option<PathBuf> {
    let path = format!("{}:{}", env::var("PATH").unwrap_or_default(), program::PATH);
    let diverted = (name == "runc").then(|| DIVERTED.into());
    let installed = env::split_paths(&path).map(|folder| folder.join(name));
    let mut candidates = diverted.into_iter().chain(installed);
    candidates.find(|file| file.is_absolute() && file.is_file() && !is_wrapper(file))
}

fn bundle_of(runtime: &Path, invocation: &Invocation) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct State {
        bundle: PathBuf,
    }
    if matches!(invocation.action, Action::Create | Action::Run) {
        return Ok(fs::canonicalize(invocation.option("--bundle", "-b").unwrap_or("."))?);
    }
    let mut state = Command::new(runtime);
    state.args(invocation.global_options).args(["state", invocation.container()?]);
    let printed = state.stdin(Stdio::null()).output()?.stdout;
    Ok(serde_json::from_slice::<State>(&printed)?.bundle)
}

fn prepare(container: &mut Container, invocation: &Invocation) -> Result<()> {
    let authorities = Authorities::installed();
    match invocation.action {
        Action::Create | Action::Run => {
            let authorities = authorities?;
            let injected = injection::inject(container, &authorities);
            trust_mount::add(container, &authorities).and(injected)
        }
        Action::Exec => {
            let authorities = authorities?;
            let injected = injection::inject(container, &authorities);
            let process =
                invocation.option("--process", "-p").context("no process file is named")?;
            trust_mount::add_to_exec(container, &authorities, process.as_ref()).and(injected)
        }
        Action::Resume => injection::inject(container, &authorities?),
        Action::PauseOrDelete => injection::revert(container),
    }
}

/// Serves Docker's containers that started before there was a wrapper.
pub fn inject_into_running(authorities: &Authorities) {
    let bundles = CONTAINERD_BUNDLES.iter().flat_map(fs::read_dir).flatten().flatten();
    for container in bundles.flat_map(|bundle| Container::open(&bundle.path())) {
        let _ = injection::inject(&container, authorities);
    }
}
