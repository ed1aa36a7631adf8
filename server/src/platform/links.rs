//! The links that hosts hold open to this server. Each link carries any number of streams.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use http::Request;
use http_body_util::Empty;
use hyper::{client::conn::http2::SendRequest, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use paddock_protocol::{
    HostId, SessionId,
    api::UsageSample,
    host_link::{STREAM_HEADER, Stream, messages},
};
use paddock_telemetry::trace;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub type HostStream = TokioIo<Upgraded>;

#[derive(Default)]
pub struct Links(Mutex<HashMap<HostId, Link>>);

#[derive(Clone)]
pub struct Link {
    requests: SendRequest<Empty<Bytes>>,
    /// Cancelled when the host has connected again.
    pub replaced: CancellationToken,
}

impl Links {
    /// Makes a connection the host's link, in place of any older link.
    pub fn insert(&self, host: HostId, requests: SendRequest<Empty<Bytes>>) -> Link {
        let link = Link { requests, replaced: CancellationToken::new() };
        if let Some(older) = self.all().insert(host, link.clone()) {
            older.replaced.cancel();
        }
        link
    }

    /// Returns false, and removes nothing, if a newer link has replaced `link`.
    pub fn remove(&self, host: HostId, link: &Link) -> bool {
        let mut links = self.all();
        !link.replaced.is_cancelled() && links.remove(&host).is_some()
    }

    pub async fn open(&self, host: HostId, stream: Stream) -> anyhow::Result<HostStream> {
        let link = self.all().get(&host).cloned();
        link.context("its host is not connected")?.open(stream).await
    }

    pub fn hosts(&self) -> Vec<uuid::Uuid> {
        self.all().keys().map(|host| host.0).collect()
    }

    pub async fn usage(&self, host: HostId, session: SessionId) -> Vec<UsageSample> {
        self.ask(host, Stream::Usage(session)).await.unwrap_or_default()
    }

    /// The one message that comes up a stream, if the host answers in time.
    pub async fn ask<T: DeserializeOwned>(&self, host: HostId, stream: Stream) -> Option<T> {
        let answer = async {
            let mut answers = messages::<_, T, ()>(self.open(host, stream).await.ok()?);
            answers.next().await?.ok()?.ok()
        };
        tokio::time::timeout(ANSWER_TIMEOUT, answer).await.ok()?
    }

    fn all(&self) -> MutexGuard<'_, HashMap<HostId, Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link {
    pub async fn open(&self, stream: Stream) -> anyhow::Result<HostStream> {
        let mut request =
            Request::connect("host:0").header(STREAM_HEADER, serde_json::to_string(&stream)?);
        if let Some(traceparent) = trace::current() {
            request = request.header(paddock_protocol::TRACE_HEADER, traceparent);
        }
        let response = self.requests.clone().send_request(request.body(Empty::new())?).await?;
        ensure!(response.status().is_success(), "its host cannot reach it ({})", response.status());
        Ok(TokioIo::new(hyper::upgrade::on(response).await?))
    }
}
