//! How many connections to the API one address may hold.

use std::net::{Ipv4Addr, SocketAddr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use super::harness::{PATIENCE, Paddock, eventually};

const LIMIT: usize = 1024;
const CLIENT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const OTHER_CLIENT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);

/// Both ends of each connection are in this process.
fn allow_many_open_files() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// Returns the connection, still open, if the server has served a request on it.
async fn connect(paddock: &Paddock, source: Ipv4Addr) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from((source, 0))).unwrap();
    let mut stream = socket.connect(paddock.address()).await.ok()?;
    stream.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").await.ok()?;
    let mut status = [0; 12];
    let read = timeout(PATIENCE, stream.read_exact(&mut status)).await;
    read.expect("the connection is neither served nor closed").ok()?;
    (&status == b"HTTP/1.1 200").then_some(stream)
}

async fn hold(paddock: &Paddock, source: Ipv4Addr, count: usize) -> Vec<TcpStream> {
    let mut held = Vec::new();
    for number in 1..=count {
        let connection = connect(paddock, source).await;
        held.push(connection.unwrap_or_else(|| panic!("connection {number} was refused")));
    }
    held
}

#[tokio::test]
async fn one_address_cannot_take_every_connection() {
    allow_many_open_files();
    let paddock = Paddock::without_host(|_| {}).await;
    let mut held = hold(&paddock, CLIENT, LIMIT).await;
    assert!(connect(&paddock, CLIENT).await.is_none(), "one more connection was served");
    assert!(connect(&paddock, OTHER_CLIENT).await.is_some());
    held.pop();
    eventually(async || connect(&paddock, CLIENT).await, Option::is_some).await;

    // A reverse proxy brings everyone's connections from the server's own address.
    drop(held);
    hold(&paddock, Ipv4Addr::LOCALHOST, LIMIT + 1).await;
}
