//! Bytes that are passed through stay in the kernel: from one socket, through a pipe, to the other.

use std::{io, os::fd::OwnedFd, sync::Mutex};

use rustix::{
    net::Shutdown,
    pipe::{self, PipeFlags, SpliceFlags},
};
use tokio::{io::Interest, net::TcpStream};

use crate::{egress::bandwidth::Meter, lock};

const PIPE_BYTES: usize = 256 * 1024;
const MAX_SPARE: usize = 16;

/// A connection has a pipe only while bytes are in it. The spare pipes are all empty.
static SPARE: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn take() -> io::Result<Self> {
        if let Some(spare) = lock(&SPARE).pop() {
            return Ok(spare);
        }
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // Past the kernel's limit for one user the pipe stays small, which is only slower.
        let _ = pipe::fcntl_setpipe_size(&writer, PIPE_BYTES);
        Ok(Self { reader, writer })
    }

    fn give_back_empty(self) {
        let mut spare = lock(&SPARE);
        if spare.len() < MAX_SPARE {
            spare.push(self);
        }
    }
}

/// Returns when both directions have ended, or either has failed. `first` has been read from the
/// guest already.
pub async fn pass_through(
    guest: &TcpStream,
    first: &[u8],
    upstream: &TcpStream,
    meter: &Meter,
) -> io::Result<()> {
    let up = async {
        meter.send(first.len()).await;
        let mut rest = first;
        while !rest.is_empty() {
            rest = &rest[upstream
                .async_io(Interest::WRITABLE, || Ok(rustix::io::write(upstream, rest)?))
                .await?..];
        }
        carry(guest, upstream, |length| meter.send(length)).await
    };
    tokio::try_join!(up, carry(upstream, guest, |length| meter.receive(length))).map(drop)
}

async fn carry<F: Future<Output = ()>>(
    from: &TcpStream,
    to: &TcpStream,
    pay: impl Fn(usize) -> F,
) -> io::Result<()> {
    let fill = || {
        let pipe = Pipe::take()?;
        match pipe::splice(from, None, &pipe.writer, None, PIPE_BYTES, SpliceFlags::NONBLOCK) {
            Ok(length) => Ok((pipe, length)),
            Err(error) => {
                pipe.give_back_empty();
                Err(error.into())
            }
        }
    };
    loop {
        let (pipe, length) = from.async_io(Interest::READABLE, fill).await?;
        let mut left = length;
        while left > 0 {
            let drain =
                || Ok(pipe::splice(&pipe.reader, None, to, None, left, SpliceFlags::NONBLOCK)?);
            left -= to.async_io(Interest::WRITABLE, drain).await?;
        }
        pipe.give_back_empty();
        if length == 0 {
            return Ok(rustix::net::shutdown(to, Shutdown::Write)?);
        }
        pay(length).await;
    }
}
