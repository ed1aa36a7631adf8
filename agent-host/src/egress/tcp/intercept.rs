//! Ending a guest's TLS at the proxy, and noticing a client that refuses the proxy's certificate.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use paddock_protocol::policy::Destination;
use tokio::{
    io::AsyncBufReadExt,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::sniff::HANDSHAKE_TIMEOUT;
use crate::{
    egress::{connection::Connection, error::ProxyError, sockets::Duplex, upstream::Dialled},
    lock,
};

/// Some clients, such as Node, check the certificate after the handshake, and then just close.
const LATE_REJECTION_WINDOW: Duration = Duration::from_secs(2);
/// Some clients open a spare connection, and close the spare as soon as their first connection has
/// served.
const SPARE_CONNECTION_GRACE: Duration = Duration::from_millis(500);
const MAX_SERVERS: usize = 1024;
/// As much as hyper offers at once, so that one system call sends it all.
const WRITE_BYTES: usize = 128 * 1024;

/// What one session's connections have shown of each destination and port.
#[derive(Default)]
pub struct Interceptor(Mutex<HashMap<(Destination, u16), Seen>>);

#[derive(Clone, Copy, Default)]
struct Seen {
    serves_https: Option<bool>,
    /// When a client last took the proxy's certificate.
    trusted_at: Option<Instant>,
}

impl Interceptor {
    /// Asks the server, since a guest's word that it speaks another protocol would be a way around
    /// interception. A server that cannot be verified could not be intercepted anyway.
    pub async fn serves_https(
        &self,
        connection: &Connection,
        unused: &mut Option<Dialled>,
    ) -> Result<bool, ProxyError> {
        if let Some(known) = self.with(connection, |seen| seen.serves_https) {
            return Ok(known);
        }
        let stream = connection.reuse_or_dial(unused.take(), false).await?.stream;
        let upstream = &connection.session.upstream;
        match upstream.secure(stream, &connection.destination, &[b"h2", b"http/1.1"]).await {
            Ok(secured) => {
                let serves_https = secured.get_ref().1.alpn_protocol().is_some();
                self.with(connection, |seen| seen.serves_https = Some(serves_https));
                Ok(serves_https)
            }
            // Not remembered, as the cause may pass.
            Err(ProxyError::Tls(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// `None` if the client sent nothing, and nothing suggests that the client rejected the
    /// certificate.
    pub async fn accept<G: Duplex>(
        &self,
        connection: &Arc<Connection>,
        guest: G,
    ) -> Result<Option<TlsStream<G>>, ProxyError> {
        let started = Instant::now();
        let config = connection.session.certificates.config_for(&connection.destination);
        let config = config.map_err(|error| ProxyError::Failed(format!("{error:#}")))?;
        let late = |_| {
            let seconds = HANDSHAKE_TIMEOUT.as_secs();
            ProxyError::Failed(format!(
                "the guest did not finish its TLS handshake within {seconds} s"
            ))
        };
        let accept = TlsAcceptor::from(config)
            .accept_with(guest, |tls| tls.set_buffer_limit(Some(WRITE_BYTES)));
        let handshake = timeout(HANDSHAKE_TIMEOUT, accept);
        let error = match handshake.await.map_err(late)? {
            Err(error) => Some(error),
            Ok(mut guest) => match timeout(LATE_REJECTION_WINDOW, guest.fill_buf()).await {
                Ok(Ok([])) => None,
                Ok(Err(error)) => Some(error),
                Ok(Ok(_)) | Err(_) => {
                    self.with(connection, |seen| seen.trusted_at = Some(Instant::now()));
                    return Ok(Some(guest));
                }
            },
        };
        if let Some(error) = error.filter(|error| error.kind() == io::ErrorKind::InvalidData) {
            return Err(ProxyError::Distrusted(format!("broke off TLS ({error})")));
        }
        sleep(SPARE_CONNECTION_GRACE).await;
        match self.with(connection, |seen| seen.trusted_at) {
            Some(trusted_at) if trusted_at >= started => Ok(None),
            _ => Err(ProxyError::Distrusted("left as soon as it had the certificate".to_owned())),
        }
    }

    fn with<T>(&self, connection: &Connection, act: impl FnOnce(&mut Seen) -> T) -> T {
        let mut servers = lock(&self.0);
        if servers.len() > MAX_SERVERS {
            servers.clear();
        }
        act(servers.entry((connection.destination.clone(), connection.port)).or_default())
    }
}
