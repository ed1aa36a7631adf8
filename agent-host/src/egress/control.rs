//! How the supervisor instructs the egress process: one request to a connection, as JSON, after
//! one byte that carries any file descriptors.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use anyhow::{Result, ensure};
use paddock_protocol::{SessionId, host_link::Authority};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time::timeout,
};

use super::rules::Rules;

const MAX_MESSAGE: u64 = 8 << 20;
const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(8));

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Serves a session by these rules, from the moment of the reply.
    Attach {
        session: SessionId,
        rules: Box<Rules>,
        authority: Option<Authority>,
        network: u64,
        /// The least that the session's ledger may show.
        spent: u64,
    },
    Detach(SessionId),
    /// Asks only for a sign of life.
    Ping,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The process is not listening in that network yet. Ask again, with the sockets.
    NeedsSockets,
}

/// The outer error is the connection's, and the inner error is the process's refusal.
pub async fn call(
    mut stream: UnixStream,
    request: &Request,
    fds: &[BorrowedFd<'_>],
) -> Result<Result<Reply, String>> {
    let send_fds = || -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            ancillary.push(SendAncillaryMessage::ScmRights(fds));
        }
        Ok(sendmsg(&stream, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send_fds).await?;
    write(&mut stream, request).await?;
    read(&mut stream).await
}

pub async fn serve_one(
    mut stream: UnixStream,
    handle: impl FnOnce(Request, Vec<OwnedFd>) -> Result<Reply>,
) -> Result<()> {
    ensure!(stream.peer_cred()?.uid() == 0, "the caller is not root");
    timeout(Duration::from_secs(30), async {
        let fds = stream.async_io(Interest::READABLE, || receive_fds(&stream)).await?;
        let reply = handle(read(&mut stream).await?, fds).map_err(|error| format!("{error:#}"));
        write(&mut stream, &reply).await
    })
    .await?
}

fn receive_fds(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    let rights = ancillary.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    Ok(rights.flatten().collect())
}

async fn write(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    Ok(stream.shutdown().await?)
}

async fn read<T: DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut bytes = Vec::new();
    stream.take(MAX_MESSAGE).read_to_end(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}
