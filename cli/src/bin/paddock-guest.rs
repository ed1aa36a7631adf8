//! The agent that runs inside each VM. The agent is a binary of this package so that one
//! `cargo install` brings both programs. `build.rs` links the agent statically.

#[cfg(daemons)]
fn main() -> anyhow::Result<()> {
    paddock_guest::main()
}

#[cfg(not(daemons))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("this program runs inside Paddock's VMs. You probably want `paddock`")
}
