//! `CONNECT` through the operator's proxy.
//!
//! hyper-util's `Tunnel` discards bytes that arrive together with the proxy's response, such as an
//! SSH server's greeting, and does not say with which status the proxy refused.

use anyhow::{Result, ensure};
use paddock_protocol::text::quoted;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::egress::sockets::Duplex;

const MAX_HEAD_BYTES: usize = 16 * 1024;

/// `login` is the value for `Proxy-Authorization`.
pub async fn open(proxy: &mut impl Duplex, target: &str, login: Option<String>) -> Result<()> {
    let login = login.map(|login| format!("Proxy-Authorization: {login}\r\n")).unwrap_or_default();
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
    proxy.write_all(request.as_bytes()).await?;
    // Byte by byte, because what follows the head is the destination's.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(head.len() < MAX_HEAD_BYTES, "its answer is too long");
        head.push(proxy.read_u8().await?);
    }
    let head = String::from_utf8_lossy(&head);
    let status = head.lines().next().unwrap_or_default();
    ensure!(status.split(' ').nth(1) == Some("200"), "it answered {}", quoted(status));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_greeting_that_comes_with_the_proxys_response_is_kept() {
        let (mut ours, mut proxy) = tokio::io::duplex(1024);
        proxy.write_all(b"HTTP/1.1 200 OK\r\n\r\nSSH-2.0").await.unwrap();
        open(&mut ours, "a.test:22", None).await.unwrap();
        drop(proxy);
        let mut rest = String::new();
        ours.read_to_string(&mut rest).await.unwrap();
        assert_eq!(rest, "SSH-2.0");
    }
}
