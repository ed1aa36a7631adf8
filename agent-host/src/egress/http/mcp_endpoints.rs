//! The addresses that MCP servers have announced to one session.
//!
//! Under the SSE transport, a stream first announces an *endpoint*. The client posts its messages there, and reads
//! their answers only from the stream. So an endpoint is allowed while its stream lasts, a request to the endpoint
//! is decided as one to the stream's address, and a refusal is put into the stream.

use std::sync::Mutex;

use paddock_protocol::policy::Request;
use tokio::sync::mpsc;
use url::Url;

use crate::lock;

/// Each stream has at most one endpoint, and counts among the session's requests.
#[derive(Default)]
pub struct Endpoints(Mutex<Vec<Endpoint>>);

#[derive(Clone)]
pub struct Endpoint {
    url: Url,
    /// The request that opened the stream.
    pub stream: Request,
    refusals: mpsc::Sender<String>,
}

impl Endpoints {
    pub fn find(&self, request: &Request) -> Option<Endpoint> {
        let is_for = |Endpoint { url, stream, refusals }: &&Endpoint| {
            request.method == "POST"
                && (&stream.destination, stream.port) == (&request.destination, request.port)
                && (url.path(), url.query()) == (&request.path, request.query.as_deref())
                && !refusals.is_closed()
        };
        lock(&self.0).iter().find(is_for).cloned()
    }

    /// Ignores an endpoint at another destination, which the official clients refuse too.
    pub fn add(&self, stream: &Request, announced: &str, refusals: mpsc::Sender<String>) {
        let base = Url::parse(&format!("https://{}{}", stream.destination, stream.path));
        let url = base.ok().and_then(|base| {
            base.join(announced.trim()).ok().filter(|url| url.host() == base.host())
        });
        let mut endpoints = lock(&self.0);
        endpoints.retain(|it| !it.refusals.is_closed());
        endpoints.extend(url.map(|url| Endpoint { url, stream: stream.clone(), refusals }));
    }
}

impl Endpoint {
    /// Says whether the stream had room for the message.
    pub fn answer(&self, message: String) -> bool {
        self.refusals.try_send(message).is_ok()
    }
}
