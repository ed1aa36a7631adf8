//! How requests get to their destination.

mod pool;
mod sender;
mod tls;

use std::sync::{Arc, Mutex};

use http::{HeaderValue, Request, Response, header};
use hyper::body::Incoming;
use tokio::sync::Mutex as AsyncMutex;

pub use self::pool::Pool;
use self::sender::{Origin, absolute};
use super::{body::Flow, in_flight::Flight};
use crate::{
    egress::{connection::Connection, error::Stop, upstream::Dialled},
    lock,
};

pub enum Transport {
    /// One connection for the guest's one, as the guest would have had.
    Plain(AsyncMutex<Plain>),
    /// The session's pool, and any connection that was dialled before the guest had spoken.
    Tls(Mutex<Option<Dialled>>),
    /// There is only a reason to give.
    Refusing(Stop),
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
        Self::Tls(Mutex::new(unused))
    }

    pub(super) async fn send(
        &self,
        pool: &Arc<Pool>,
        connection: &Connection,
        flight: &Flight,
        mut request: Request<Flow>,
    ) -> Result<Response<Incoming>, Stop> {
        if request.headers().contains_key(header::TRANSFER_ENCODING) {
            request.headers_mut().remove(header::CONTENT_LENGTH);
        }
        match self {
            Self::Plain(plain) => plain.lock().await.send(connection, flight, request).await,
            Self::Tls(unused) => {
                let unused = lock(unused).take();
                pool.send(connection, flight, unused, request).await
            }
            Self::Refusing(stop) => Err(stop.clone()),
        }
    }
}

impl Plain {
    async fn send(
        &mut self,
        connection: &Connection,
        flight: &Flight,
        mut request: Request<Flow>,
    ) -> Result<Response<Incoming>, Stop> {
        let mut origin = self.origin(connection).await?;
        if self.is_proxy {
            if request.method() == http::Method::TRACE {
                return Err(Stop::Refused(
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
            origin.send(connection, flight, request).await.map_err(|failure| failure.stop)?;
        self.origin = Some(origin);
        Ok(response)
    }

    /// The last request's connection if the server has kept it open, or else a new one.
    async fn origin(&mut self, connection: &Connection) -> Result<Origin, Stop> {
        if let Some(mut origin) = self.origin.take()
            && origin.becomes_free().await
        {
            return Ok(origin);
        }
        let dialled = connection.reuse_or_dial(self.unused.take(), true).await?;
        self.is_proxy = dialled.is_proxy;
        Origin::plain(dialled).await
    }
}
