//! A stream of events from an MCP server, with its lists of tools filtered and the proxy's refusals put in.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use paddock_protocol::policy::Request;
use tokio::sync::mpsc;

use super::events::{Splitter, with_data};
use crate::egress::http::{body::ProxyBody, mcp_endpoints::Endpoints};

const MAX_QUEUED_REFUSALS: usize = 16;

pub struct EventStream<F> {
    source: ProxyBody,
    splitter: Splitter,
    request: Request,
    filter: F,
    endpoints: Arc<Endpoints>,
    /// Goes to the endpoint, once the stream has announced one.
    refusal_sender: Option<mpsc::Sender<String>>,
    refusals: mpsc::Receiver<String>,
}

impl<F> EventStream<F> {
    /// `filter` may give another text for each message.
    pub fn new(source: ProxyBody, request: Request, endpoints: Arc<Endpoints>, filter: F) -> Self {
        let (sender, refusals) = mpsc::channel(MAX_QUEUED_REFUSALS);
        let refusal_sender = request.is_get().then_some(sender);
        Self {
            source,
            splitter: Splitter::default(),
            request,
            filter,
            endpoints,
            refusal_sender,
            refusals,
        }
    }
}

impl<F: Fn(&str) -> Option<String> + Unpin> Body for EventStream<F> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { source, splitter, request, filter, endpoints, refusal_sender, refusals } =
            self.get_mut();
        loop {
            if splitter.is_between_events()
                && let Poll::Ready(Some(refusal)) = refusals.poll_recv(context)
            {
                let event = format!("event: message\n{}", with_data(&refusal));
                return Poll::Ready(Some(Ok(Frame::data(event.into()))));
            }
            let bytes = match ready!(Pin::new(&mut *source).poll_frame(context))
                .transpose()?
                .map(Frame::into_data)
            {
                Some(Ok(bytes)) => bytes,
                end => return Poll::Ready(end.and_then(Result::err).map(Ok)),
            };
            let passed = splitter.push(&bytes, |name, data| {
                if name != "endpoint" {
                    return filter(data);
                }
                endpoints.add(request, data, refusal_sender.take()?);
                None
            });
            if !passed.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(passed.into()))));
            }
        }
    }
}
