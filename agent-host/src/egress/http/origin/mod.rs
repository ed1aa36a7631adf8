//! How requests get to their destination.

mod pool;
mod sender;
mod tls;

use std::sync::{Arc, Mutex};

use http::{HeaderValue, Request, Response, header};
use hyper::body::Incoming;
use tokio::sync::Mutex as AsyncMutex;

pub use self::pool::Pool;
use self::{
    pool::AtHand,
    sender::{Origin, absolute},
};
use super::{body::ProxyBody, in_flight::InFlight};
use crate::egress::{connection::Connection, error::ProxyError, upstream::Dialled};

pub enum Transport {
    /// One connection to the destination for each connection of the guest, as without a proxy.
    Plain(AsyncMutex<Plain>),
    /// The session's pool, and the connections that this guest's connection has at hand.
    Tls(Mutex<AtHand>),
    /// No connection: every request is refused with this error.
    Refusing(ProxyError),
}

pub struct Plain {
    unused: Option<Dialled>,
    origin: Option<Origin>,
    is_proxy: bool,
}

impl Transport {
    pub fn plain(unused: Option<Dialled>) -> Self {
        Self::Plain(AsyncMutex::new(Plain { unused, origin: None, is_proxy: false }))
    }

    pub fn tls(unused: Option<Dialled>) -> Self {
        Self::Tls(Mutex::new(AtHand { unused, last: None }))
    }

    pub(super) async fn send(
        &self,
        pool: &Arc<Pool>,
        connection: &Connection,
        in_flight: &InFlight,
        mut request: Request<ProxyBody>,
    ) -> Result<Response<Incoming>, ProxyError> {
        if request.headers().contains_key(header::TRANSFER_ENCODING) {
            request.headers_mut().remove(header::CONTENT_LENGTH);
        }
        match self {
            Self::Plain(plain) => plain.lock().await.send(connection, in_flight, request).await,
            Self::Tls(at_hand) => pool.send(connection, in_flight, at_hand, request).await,
            Self::Refusing(error) => Err(error.clone()),
        }
    }
}

impl Plain {
    async fn send(
        &mut self,
        connection: &Connection,
        in_flight: &InFlight,
        mut request: Request<ProxyBody>,
    ) -> Result<Response<Incoming>, ProxyError> {
        let mut origin = self.origin(connection).await?;
        if self.is_proxy {
            if request.method() == http::Method::TRACE {
                return Err(ProxyError::Refused(
                    "TRACE would echo the login of the operator's proxy".into(),
                ));
            }
            *request.uri_mut() = absolute("http", &request)?;
            let login = connection.session.upstream.proxy_login();
            let login = login.and_then(|login| HeaderValue::try_from(login).ok());
            request.headers_mut().remove(header::PROXY_AUTHORIZATION);
            request.headers_mut().extend(login.map(|login| (header::PROXY_AUTHORIZATION, login)));
        }
        let response =
            origin.send(connection, in_flight, request).await.map_err(|failure| failure.error)?;
        self.origin = Some(origin);
        Ok(response)
    }

    /// The last request's connection if the server has kept it open, or else a new connection.
    async fn origin(&mut self, connection: &Connection) -> Result<Origin, ProxyError> {
        if let Some(mut origin) = self.origin.take()
            && origin.wait_until_ready().await
        {
            return Ok(origin);
        }
        let dialled = connection.reuse_or_dial(self.unused.take(), true).await?;
        self.is_proxy = dialled.is_proxy;
        Origin::plain(dialled).await
    }
}
