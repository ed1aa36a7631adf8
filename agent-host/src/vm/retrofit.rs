//! Gives today's trust in the proxy's CA to a guest whose agent is from 0.1.0.
//!
//! The old agent keeps running in a paused session, in a snapshot, and through an upgrade of its
//! host. The old agent sets up only the system's bundle, which Java, Chromium and containers do not
//! read, but can write files and run commands. So the host sends in a copy of today's agent, and
//! runs the part of the copy that installs the trust.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use paddock_protocol::{
    ChannelId,
    guest::{
        Attach, Channel, Command, Exit, Item, LENT_AGENT, Pipe, Process, RETROFITTED, Reply,
        Request, Target, Tool,
    },
    text::printable,
};
use tokio::time::timeout;
use tracing::Instrument;

use super::guest::Guest;

/// How much of a command's output is kept for an error.
const KEPT_OUTPUT: usize = 500;

/// A guest that refuses, such as one with a full disk, runs on with the trust that it had.
pub async fn run(guest: &Guest) {
    let work = guest.deadlines.within(30.0, "it did not finish", install(guest));
    if let Err(error) = work.await {
        tracing::warn!(
            "Java, Chromium and containers in this guest may not trust the proxy until it is \
             stopped and started: {error:#}"
        );
    }
}

/// Retrofits an adopted VM in the background, since a guest that does not answer must not hold up
/// its session's worker.
pub fn in_background_if_needed(guest: Guest) {
    let check = async move {
        let greeted = timeout(guest.deadlines.seconds(60.0), guest.handshake()).await;
        if greeted.map(|(_, hello)| hello).is_ok_and(|hello| !hello.installs_trust) {
            run(&guest).await;
        }
    };
    tokio::spawn(check.in_current_span());
}

async fn install(guest: &Guest) -> Result<()> {
    let is_done = Tool::Stat { path: RETROFITTED.to_owned() };
    if execute(guest, Command::Tool(is_done), Bytes::new()).await.is_ok() {
        return Ok(());
    }
    let agent = format!("{LENT_AGENT}/paddock-guest");
    send(guest, guest.vmm.agent(), agent.clone()).await?;
    execute(guest, Command::Argv(vec![agent, "retrofit".to_owned()]), Bytes::new()).await
}

async fn send(guest: &Guest, file: &Path, path: String) -> Result<()> {
    let mut content =
        tokio::fs::read(file).await.with_context(|| format!("cannot read {}", file.display()))?;
    let seal: [u8; 16] = rand::random();
    content.extend(seal);
    execute(
        guest,
        Command::Tool(Tool::Write { path, mode: Some(0o755), modified_at: None, seal }),
        content.into(),
    )
    .await
}

/// Runs a command as root, and fails unless the command succeeds.
async fn execute(guest: &Guest, command: Command, input: Bytes) -> Result<()> {
    let process = Process { command, user: Some("root".to_owned()), ..Process::default() };
    let channel = Channel::default();
    let exchange = async {
        let feed = async {
            channel.write(Pipe::Stdin, input).await?;
            channel.end(None).await
        };
        // A command that fails early does not read its input, and says why itself.
        let outcome = tokio::select! {
            outcome = outcome_of(&channel) => outcome,
            Err(closed) = feed => outcome_of(&channel).await.context(closed),
        };
        channel.close();
        outcome
    };
    let carried = carry(guest, &channel, Target::Process(process));
    tokio::try_join!(carried, exchange).map(drop)
}

/// Returns when the channel is closed. A snapshot breaks the connection, and the channel goes on.
async fn carry(guest: &Guest, channel: &Channel, target: Target) -> Result<()> {
    let id = ChannelId::generate();
    let mut resets = guest.resets();
    while !channel.is_closed() {
        let attempt = async {
            let mut link = guest.link().await;
            let attach =
                Attach { channel: id, received: channel.received(), open: Some(target.clone()) };
            match link.call(Request::Attach(Box::new(attach))).await? {
                Reply::Attached { received } => Ok(channel.carry(link, received).await?),
                other => bail!("the guest answered {other:?}"),
            }
        };
        tokio::select! {
            carried = attempt => return carried,
            Ok(()) = resets.changed() => {}
        }
    }
    Ok(())
}

async fn outcome_of(channel: &Channel) -> Result<()> {
    let mut output = Vec::new();
    loop {
        match channel.receive().await.context("the guest closed the channel")? {
            Item::Data(_, bytes) => output.extend(bytes.iter().take(KEPT_OUTPUT - output.len())),
            Item::End(exit) => {
                let output_text = printable(String::from_utf8_lossy(&output).trim());
                ensure!(exit == Some(Exit::Code(0)), "the guest says: {output_text}");
                return Ok(());
            }
        }
    }
}
