//! One connection to a destination, in HTTP/1 or HTTP/2.

use std::{error::Error, net::IpAddr};

use http::{HeaderValue, Request, Response, Uri, header};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::Instant;

use super::tls::{CertificateDemand, OriginStream};
use crate::{
    egress::{
        connection::Connection,
        error::ProxyError,
        http::{
            body::ProxyBody,
            in_flight::InFlight,
            limits::{MAX_HEAD_BYTES, MAX_HEADERS, MAX_REQUESTS, STREAM_WINDOW},
        },
        memory,
        sockets::Duplex,
        upstream::Dialled,
    },
    lock,
};

pub struct Origin {
    sender: Sender,
    demand: CertificateDemand,
    pub addresses: Vec<IpAddr>,
    /// `None` until the connection has served a request.
    pub last_used: Option<Instant>,
}

enum Sender {
    Http1(http1::SendRequest<ProxyBody>),
    Http2(http2::SendRequest<ProxyBody>),
}

pub struct Failure {
    pub error: ProxyError,
    /// The request's body, if nothing of the request was sent.
    pub unsent: Option<Box<ProxyBody>>,
}

impl From<ProxyError> for Failure {
    fn from(error: ProxyError) -> Self {
        Self { error, unsent: None }
    }
}

impl Origin {
    pub async fn plain(Dialled { stream, addresses, .. }: Dialled) -> Result<Self, ProxyError> {
        let sender = start_http1(stream).await?;
        Ok(Self { sender, demand: CertificateDemand::default(), addresses, last_used: None })
    }

    pub async fn over_tls(
        connection: &Connection,
        unused: Option<Dialled>,
        protocols: &[&[u8]],
    ) -> Result<Origin, ProxyError> {
        let Dialled { stream, addresses, .. } = connection.reuse_or_dial(unused, false).await?;
        let upstream = &connection.session.upstream;
        let stream = upstream.secure(stream, &connection.destination, protocols).await?;
        let demand = CertificateDemand::default();
        let stream = OriginStream::new(stream, demand.clone());
        let started =
            if stream.is_http2() { start_http2(stream).await } else { start_http1(stream).await };
        let sender = started.map_err(|error| demand.explain(error))?;
        Ok(Origin { sender, demand, addresses, last_used: None })
    }

    pub async fn send(
        &mut self,
        connection: &Connection,
        in_flight: &InFlight,
        mut request: Request<ProxyBody>,
    ) -> Result<Response<Incoming>, Failure> {
        lock(&in_flight.addresses).clone_from(&self.addresses);
        let checked = connection.session.rules().check_addresses(&self.addresses, connection.port);
        checked.map_err(ProxyError::Denied)?;
        if let Some(address) = self.addresses.first() {
            let _ = connection.dialled.set(*address);
        }
        let sent = match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => {
                *request.uri_mut() = absolute("https", &request)?;
                request.headers_mut().remove(header::HOST);
                sender.try_send_request(request).await
            }
        };
        sent.map_err(|mut error| Failure {
            unsent: error.take_message().map(|request| Box::new(request.into_body())),
            error: self.demand.explain(broken(&error.into_error())),
        })
    }

    /// Another handle on the connection, if the connection can carry several requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        let sender = Sender::Http2(sender.clone());
        Some(Self {
            sender,
            demand: self.demand.clone(),
            addresses: self.addresses.clone(),
            last_used: self.last_used,
        })
    }

    /// Whether the connection takes a request now.
    pub fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    pub async fn wait_until_ready(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender) => sender.ready().await.is_ok(),
            Sender::Http2(sender) => sender.ready().await.is_ok(),
        }
    }
}

pub fn absolute(scheme: &str, request: &Request<ProxyBody>) -> Result<Uri, ProxyError> {
    let host = request.headers().get(header::HOST).map_or(&[][..], HeaderValue::as_bytes);
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let uri = Uri::builder().scheme(scheme).authority(host).path_and_query(target).build();
    uri.map_err(|error| broken(&error))
}

/// Gives the deepest cause, which is the most telling.
fn broken(error: &(dyn Error + 'static)) -> ProxyError {
    let cause =
        std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    ProxyError::Broken(cause.to_string())
}

async fn start_http1(stream: impl Duplex) -> Result<Sender, ProxyError> {
    let mut builder = http1::Builder::new();
    builder
        .preserve_header_case(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_header_size(MAX_HEAD_BYTES)
        .max_headers(MAX_HEADERS)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true);
    let (sender, driver) =
        builder.handshake(TokioIo::new(stream)).await.map_err(|error| broken(&error))?;
    memory::spawn(driver.with_upgrades());
    Ok(Sender::Http1(sender))
}

async fn start_http2(stream: impl Duplex) -> Result<Sender, ProxyError> {
    let mut builder = http2::Builder::new(memory::Executor);
    builder
        .timer(TokioTimer::new())
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .initial_stream_window_size(2 * STREAM_WINDOW)
        // Every stream can fill its own window without filling the connection's.
        .initial_connection_window_size(2 * STREAM_WINDOW * MAX_REQUESTS as u32);
    let (sender, driver) =
        builder.handshake(TokioIo::new(stream)).await.map_err(|error| broken(&error))?;
    memory::spawn(driver);
    Ok(Sender::Http2(sender))
}
