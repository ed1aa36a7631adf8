//! Forwarded connections. They start and end in here, so they reach only what the guest can.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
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

const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// Connections that have been announced and not taken yet.
const MAX_WAITING: usize = 64;
const WAITING_LIMIT: Duration = Duration::from_secs(60);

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
    let connected = timeout(CONNECT_LIMIT, connect).await.unwrap_or_else(|late| Err(late.into()));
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
                // Its last words first, and then the caller must stop sending.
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
    // Input that came before the close is still delivered, to a reader that takes it.
    let given_up = async {
        channel.closed().await;
        sleep(WAITING_LIMIT).await;
    };
    tokio::select! {
        _ = async { tokio::join!(output_while_wanted, input) } => {}
        () = given_up => {}
    }
}

#[derive(Default)]
pub struct Listeners {
    waiting: Mutex<HashMap<u64, TcpStream>>,
    count: AtomicU64,
}

impl Listeners {
    /// Listens for as long as the channel is open.
    pub fn listen(self: &Arc<Self>, port: u16, everywhere: bool, channel: Channel) -> Result<()> {
        let address = if everywhere { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
        let listener = std::net::TcpListener::bind((address, port))
            .with_context(|| format!("cannot listen on port {port} in the session"))?;
        listener.set_nonblocking(true)?;
        let (port, listener, listeners) =
            (listener.local_addr()?.port(), TcpListener::from_std(listener)?, self.clone());
        tokio::spawn(async move {
            let announce = |number: u64| {
                channel.write(Pipe::Stdout, Bytes::copy_from_slice(&number.to_be_bytes()))
            };
            let accept = async {
                let _ = announce(port.into()).await;
                loop {
                    match listener.accept().await {
                        Ok((stream, _)) if listeners.waiting().len() < MAX_WAITING => {
                            _ = announce(listeners.hold(stream)).await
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
        let stream = self.waiting().remove(&number).context("the connection has gone")?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn hold(self: &Arc<Self>, stream: TcpStream) -> u64 {
        let (number, listeners) = (self.count.fetch_add(1, Relaxed), self.clone());
        self.waiting().insert(number, stream);
        tokio::spawn(async move {
            sleep(WAITING_LIMIT).await;
            listeners.waiting().remove(&number);
        });
        number
    }

    fn waiting(&self) -> MutexGuard<'_, HashMap<u64, TcpStream>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
