//! The agent inside each VM.
//!
//! One program plays several parts, which [`main`] chooses between. As PID 1 it boots the machine and
//! reaps orphans ([`init`]). A child of PID 1 answers the host ([`link`]) and owns the processes that
//! users start, which therefore outlive any connection.
//!
//! The agent depends on nothing in the session's image: it is a static binary, and takes auditd and
//! kernel modules from the read-only toolbox disk. A module uses only those in its own row or below:
//!
//! | Layer | Modules |
//! |---|---|
//! | Entry points | [`init`], [`link`], [`tools`], [`sudo`] |
//! | Users' work | [`channels`], [`jobs`], [`process`], [`forwarding`], [`activity`] |
//! | The machine | [`identity`], [`clock`], [`services`], [`trust`], [`onboarding`], [`git_identity`], [`pam`], [`profile`], [`auditd`], [`volumes`], [`image_config`], [`account`], [`toolbox`] |
//! | Linux | [`mounts`], [`atomic_file`], [`program`], [`vsock`], [`sys`] |
//!
//! Nothing here is a security control. Root in the guest can replace the whole agent.

mod account;
mod activity;
mod atomic_file;
mod auditd;
mod channels;
mod clock;
mod connections;
mod forwarding;
mod git_identity;
mod identity;
mod image_config;
mod init;
mod jobs;
mod link;
mod mounts;
mod onboarding;
mod pam;
mod process;
mod profile;
mod program;
mod services;
mod sudo;
mod sys;
mod toolbox;
mod tools;
mod trust;
mod volumes;
mod vsock;

use std::path::PathBuf;

use anyhow::{Result, bail};

/// What the agent runs on.
#[derive(Clone, Debug)]
enum Machine {
    /// A VM, reached over vsock.
    Virtual,
    /// Namespaces on someone else's kernel, whose clock and audit system are not ours to touch.
    Container { socket: PathBuf },
}

pub fn main() -> Result<()> {
    if sudo::is_invoked() {
        return sudo::main();
    }
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["init"] => init::boot(),
        ["init", socket] => init::boot_container(socket),
        ["probe"] => init::probe(),
        ["tool", tool] => tools::main(tool),
        ["runtime", name, ..] => trust::containers::run_runtime(name, &arguments[2..]),
        ["onboard", variable, key, home] => onboarding::run(variable, key, home.as_ref()),
        ["retrofit"] => trust::retrofit::run(),
        ["watch-launches"] => trust::retrofit::run_exec_hook(),
        ["serve"] => link::serve(Machine::Virtual),
        ["serve", socket] => link::serve(Machine::Container { socket: socket.into() }),
        _ => bail!("this program runs inside Paddock's VMs. You probably want `paddock`"),
    }
}
