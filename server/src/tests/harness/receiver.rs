//! An HTTP server on loopback, for the requests that Paddock's server makes.

use std::{convert::Infallible, net::SocketAddr};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use super::eventually;

#[derive(Clone)]
pub struct Receiver {
    address: SocketAddr,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// `None` while requests get no answer.
    status: Option<u16>,
    /// Whether each answer's status is one higher than the last.
    is_counting: bool,
    requests: Vec<Request>,
    open_connections: usize,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub headers: HeaderMap,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

impl Receiver {
    pub async fn answering(status: u16) -> Self {
        let receiver = Self::hanging().await;
        receiver.answer(status);
        receiver
    }

    /// It answers its first request with 501, its second with 502, and so on. An error that the
    /// server shows then says which request it is about.
    pub async fn counting() -> Self {
        let receiver = Self::answering(500).await;
        receiver.state.send_modify(|state| state.is_counting = true);
        receiver
    }

    /// It takes requests, and answers none until [`Self::answer`] is called.
    pub async fn hanging() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let receiver = Self { address, state: watch::Sender::default() };
        let serving = receiver.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serving.clone().serve(stream));
            }
        });
        receiver
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn answer(&self, status: u16) {
        self.state.send_modify(|state| state.status = Some(status));
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.borrow().requests.clone()
    }

    #[track_caller]
    pub fn until_requests(&self, count: usize) -> impl Future<Output = Vec<Request>> {
        eventually(async || self.requests(), move |requests| requests.len() >= count)
    }

    /// Whether the sender of every request so far is still waiting for its answer.
    pub fn is_still_awaited(&self) -> bool {
        let state = self.state.borrow();
        state.open_connections >= state.requests.len()
    }

    async fn serve(self, stream: TcpStream) {
        self.state.send_modify(|state| state.open_connections += 1);
        let service = service_fn(|request| self.take(request));
        let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
        self.state.send_modify(|state| state.open_connections -= 1);
    }

    async fn take(
        &self,
        request: http::Request<Incoming>,
    ) -> Result<Response<Empty<Bytes>>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap_or_default().to_bytes();
        let body = String::from_utf8_lossy(&body).into_owned();
        self.state
            .send_modify(|state| state.requests.push(Request { headers: head.headers, body }));
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| state.status.is_some()).await.unwrap();
        let count = if state.is_counting { state.requests.len() as u16 } else { 0 };
        Ok(Response::builder().status(state.status.unwrap() + count).body(Empty::new()).unwrap())
    }
}
