//! Forwarded connections. They start and end in the guest, so they reach only what the guest can.

use std::{
    collections::HashMap,
    future::poll_fn,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use paddock_protocol::guest::{Address, Channel, Item, MAX_CHUNK, Pipe};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixStream},
    time::{sleep, timeout},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A pending connection has been announced to the caller, who has not taken it yet.
const MAX_PENDING: usize = 64;
const PENDING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a socket has to take the input that came before its channel closed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Socket for T {}

pub async fn connect(address: &Address) -> Result<Box<dyn Socket>> {
    let connect = async {
        anyhow::Ok(match address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?) as Box<dyn Socket>,
            Address::Tcp(host, port) => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
        })
    };
    let connected = timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|late| Err(late.into()));
    connected.with_context(|| format!("cannot connect to {address} in the session"))
}

pub async fn relay(socket: impl Socket, channel: Channel) {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let (has_read_all, read_all) = tokio::sync::oneshot::channel();
    let output = async {
        let mut buffer = vec![0; MAX_CHUNK];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            let _ = channel.write(Pipe::Stdout, Bytes::copy_from_slice(&buffer[..length])).await;
        }
        let _ = channel.end(None).await;
        let _ = has_read_all.send(());
    };
    let input = async {
        while let Some(Item::Data(_, bytes)) = channel.receive().await {
            if writer.write_all(&bytes).await.is_err() {
                // The socket's remaining output goes first, and then the caller must stop sending.
                let _ = read_all.await;
                return channel.close();
            }
        }
        let _ = writer.shutdown().await;
    };
    let output_while_wanted = async {
        tokio::select! {
            () = output => {}
            () = channel.closed() => {}
        }
    };

    let drain_expired = async {
        channel.closed().await;
        sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        _ = async { tokio::join!(output_while_wanted, input) } => {}
        () = drain_expired => {}
    }
}

/// Returns at least one socket. As under sshd, a guest without IPv6 still gets the port on IPv4.
fn bind(port: u16, everywhere: bool) -> io::Result<Vec<TcpListener>> {
    let bind = |address: SocketAddr| {
        let socket = std::net::TcpListener::bind(address)?;
        socket.set_nonblocking(true)?;
        TcpListener::from_std(socket)
    };
    if everywhere {
        // This IPv6 socket takes IPv4's connections too.
        let socket = bind((Ipv6Addr::UNSPECIFIED, port).into());
        return Ok(vec![socket.or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into()))?]);
    }
    let first = bind((Ipv4Addr::LOCALHOST, port).into())?;
    let second = bind((Ipv6Addr::LOCALHOST, first.local_addr()?.port()).into());
    Ok(std::iter::once(first).chain(second).collect())
}

async fn accept_any(sockets: &[TcpListener]) -> io::Result<TcpStream> {
    let accepted = poll_fn(|context| {
        let mut attempts = sockets.iter().map(|socket| socket.poll_accept(context));
        attempts.find(Poll::is_ready).unwrap_or(Poll::Pending)
    });
    accepted.await.map(|(stream, _)| stream)
}

#[derive(Default)]
pub struct Listeners {
    pending: Mutex<HashMap<u64, TcpStream>>,
    next_number: AtomicU64,
}

impl Listeners {
    /// Listens for as long as the channel is open. The channel gets the port, and then a number for
    /// each connection.
    pub fn listen(self: &Arc<Self>, port: u16, everywhere: bool, channel: Channel) -> Result<()> {
        let sockets = bind(port, everywhere)
            .with_context(|| format!("cannot listen on port {port} in the session"))?;
        let port = sockets[0].local_addr()?.port();
        let listeners = self.clone();
        tokio::spawn(async move {
            let announce = |number: u64| {
                channel.write(Pipe::Stdout, Bytes::copy_from_slice(&number.to_be_bytes()))
            };
            let accept = async {
                let _ = announce(port.into()).await;
                loop {
                    match accept_any(&sockets).await {
                        Ok(stream) if listeners.pending().len() < MAX_PENDING => {
                            _ = announce(listeners.add_pending(stream)).await
                        }
                        _ => sleep(Duration::from_millis(20)).await,
                    }
                }
            };
            tokio::select! {
                never = accept => never,
                () = channel.closed() => {}
            }
        });
        Ok(())
    }

    pub fn take(&self, number: u64) -> Result<TcpStream> {
        let stream = self.pending().remove(&number).context("the connection has gone")?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn add_pending(self: &Arc<Self>, stream: TcpStream) -> u64 {
        let number = self.next_number.fetch_add(1, Relaxed);
        let listeners = self.clone();
        self.pending().insert(number, stream);
        tokio::spawn(async move {
            sleep(PENDING_TIMEOUT).await;
            listeners.pending().remove(&number);
        });
        number
    }

    fn pending(&self) -> MutexGuard<'_, HashMap<u64, TcpStream>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
