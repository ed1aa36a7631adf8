//! Firecracker's HTTP socket.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::header;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use paddock_protocol::text::printable;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::requests::{self, Request};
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

    pub async fn is_paused(&self) -> Result<bool> {
        let instance: Value =
            serde_json::from_str(&self.send(requests::describe_instance()).await?)?;
        Ok(instance["state"] == "Paused")
    }

    /// Returns the answer's body.
    pub async fn send(&self, Request { method, path, body }: Request) -> Result<String> {
        let stream = TokioIo::new(connect_in_jail(&self.socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = http::Request::builder()
            .method(method)
            .uri(&path)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::new(Bytes::from(body.map(|body| body.to_string()).unwrap_or_default())))?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(|error| anyhow!(error))?;
        let message = printable(&String::from_utf8_lossy(&body.to_bytes()));
        ensure!(head.status.is_success(), "Firecracker refused {path}: {message}");
        Ok(message)
    }
}
