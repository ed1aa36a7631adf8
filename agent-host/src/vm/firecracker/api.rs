//! Firecracker's HTTP socket.
//!
//! The SDK's own client kills its VM when dropped and ignores HTTP status, so only its models are
//! used. The models here are those that the SDK serialises wrongly.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use paddock_protocol::text::printable;
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

use crate::platform::jail::connect_in_jail;

const MAX_RESPONSE_BYTES: usize = 8192;

pub struct Api {
    socket: PathBuf,
}

impl Api {
    pub fn at(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// Waits for a Firecracker that is just starting. The caller sets the deadline.
    pub async fn listening(&self) -> Result<()> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(1))
            .with_factor(1.1)
            .with_max_delay(Duration::from_millis(50))
            .without_max_times();
        (|| connect_in_jail(&self.socket)).retry(backoff).await.map(drop)
    }

    pub async fn put(&self, path: &str, body: &(impl Serialize + Sync)) -> Result<()> {
        self.send(Method::PUT, path, serde_json::to_vec(body)?).await
    }

    pub async fn patch(&self, path: &str, body: &(impl Serialize + Sync)) -> Result<()> {
        self.send(Method::PATCH, path, serde_json::to_vec(body)?).await
    }

    async fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<()> {
        let stream = TokioIo::new(connect_in_jail(&self.socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::new(Bytes::from(body)))?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(|error| anyhow!(error))?;
        let message = printable(&String::from_utf8_lossy(&body.to_bytes()));
        ensure!(head.status.is_success(), "Firecracker refused {path}: {message}");
        Ok(())
    }
}

#[derive(Serialize)]
pub struct Drive<'a> {
    drive_id: &'a str,
    path_on_host: &'a str,
    is_root_device: bool,
    is_read_only: bool,
    cache_type: &'static str,
}

impl<'a> Drive<'a> {
    pub fn new(name: &'a str, is_read_only: bool) -> Self {
        // The default cache type ignores the guest's flushes.
        let cache_type = "Writeback";
        Self { drive_id: name, path_on_host: name, is_root_device: false, is_read_only, cache_type }
    }
}

#[derive(Serialize)]
pub struct NetworkInterface {
    iface_id: &'static str,
    host_dev_name: &'static str,
    guest_mac: &'static str,
}

impl NetworkInterface {
    pub fn new(tap: &'static str) -> Self {
        Self { iface_id: "eth0", host_dev_name: tap, guest_mac: "06:00:00:00:00:02" }
    }
}
