//! Connections to the API: how many one address may hold, and one that outlasts its key.

use std::net::{Ipv4Addr, SocketAddr};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use super::harness::{PATIENCE, Paddock, eventually, text};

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

#[tokio::test]
async fn a_request_into_a_sandbox_whose_body_is_held_back_ends_with_its_key() {
    let paddock = Paddock::start().await;
    let key = paddock.admin.post("/v1/tokens", json!({"name": "sdk"})).await.ok();
    let sdk = paddock.admin.with_token(&text(&key["secret"]));
    let sandbox = sdk.create_sandbox(json!({})).await;
    let opened = sdk.post(&format!("/e2b/sandboxes/{sandbox}/connect"), json!({})).await.ok();
    let body = r#"{"path": "notes.txt"}"#;
    let head = format!(
        "POST /e2b/filesystem.Filesystem/Remove HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\n\
         e2b-sandbox-id: {sandbox}\r\nx-access-token: {}\r\ncontent-length: {}\r\n\r\n",
        text(&opened["envdAccessToken"]),
        body.len(),
    );
    let mut stream = TcpStream::connect(paddock.address()).await.unwrap();
    stream.write_all(head.as_bytes()).await.unwrap();
    // The server asks for the body once it has authenticated the head.
    let mut go_ahead = [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()];
    stream.read_exact(&mut go_ahead).await.unwrap();
    assert!(go_ahead.starts_with(b"HTTP/1.1 100"));

    paddock.admin.delete(&format!("/v1/tokens/{}", text(&key["id"]))).await.ok();
    paddock.advance(std::time::Duration::from_secs(1)).await;
    stream.write_all(body.as_bytes()).await.unwrap();
    let mut status = [0; b"HTTP/1.1 401".len()];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&status), "HTTP/1.1 401");
}
