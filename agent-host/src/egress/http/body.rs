//! Bodies on their way through. A body streams, apart from a start that had to be read first.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::{BodyExt, combinators::BoxBody};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::head::content_length;
use crate::egress::error::ProxyError;

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct ProxyBody {
    /// Frames that are ready to be sent.
    ahead: VecDeque<Frame<Bytes>>,
    rest: Option<BoxBody<Bytes, io::Error>>,
    /// What must last for as long as the body is moving.
    kept: Vec<Box<dyn Send + Sync>>,
}

/// Sees, and may change, a body that streams.
pub trait Filter: Send + Sync + Unpin + 'static {
    fn data(&mut self, bytes: Bytes) -> Bytes;

    /// Returns any data that the filter has held back.
    fn finish(&mut self, _trailers: Option<&mut HeaderMap>) -> Bytes {
        Bytes::new()
    }

    /// Is called when the body broke off.
    fn fail(&mut self) {}
}

impl From<Incoming> for ProxyBody {
    fn from(body: Incoming) -> Self {
        Self::new(body.map_err(io::Error::other))
    }
}

impl ProxyBody {
    pub fn new(body: impl Body<Data = Bytes, Error = io::Error> + Send + Sync + 'static) -> Self {
        Self { rest: (!body.is_end_stream()).then(|| body.boxed()), ..Self::default() }
    }

    pub fn whole(bytes: Bytes) -> Self {
        let mut body = Self::default();
        body.put_back(bytes);
        body
    }

    pub fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    pub fn with_guard(mut self, guard: impl Send + Sync + 'static) -> Self {
        self.kept.push(Box::new(guard));
        self
    }

    pub fn filtered(mut self, filter: impl Filter) -> Self {
        let kept = std::mem::take(&mut self.kept);
        Self { kept, ..Self::new(Filtered { source: self, filter: Some(filter), trailers: None }) }
    }

    /// Returns all of a request's data, and leaves the data to be sent. Until then the data takes
    /// room from `buffers`.
    pub async fn buffer_all(
        &mut self,
        headers: &HeaderMap,
        limit: usize,
        buffers: &Arc<Semaphore>,
    ) -> Result<Bytes, ProxyError> {
        let too_long = || {
            ProxyError::Refused(format!(
                "this request must be read whole, and is longer than {limit} bytes"
            ))
        };
        let length = content_length(headers).unwrap_or(limit);
        if length > limit {
            return Err(too_long());
        }
        let mut room = room_for(length, buffers).await?;
        let all = self.peek_all(length).await?.ok_or_else(too_long)?;
        // A body with no stated length may then wait for hours, and must not keep room that it does not fill.
        self.kept.push(Box::new(room.split(all.len().div_ceil(1024))));
        Ok(all)
    }

    pub async fn reserve_buffer(
        &mut self,
        bytes: usize,
        buffers: &Arc<Semaphore>,
    ) -> Result<(), ProxyError> {
        self.kept.push(Box::new(room_for(bytes, buffers).await?));
        Ok(())
    }

    /// Puts other data in place of a body that is held whole.
    pub fn replace(&mut self, headers: &mut HeaderMap, bytes: Bytes) {
        headers.remove(http::header::TRANSFER_ENCODING);
        // Without the old body's hash, a request to AWS is signed with the new body's.
        headers.remove("x-amz-content-sha256");
        headers.insert(http::header::CONTENT_LENGTH, bytes.len().into());
        self.ahead.clear();
        self.put_back(bytes);
    }

    /// `None` at the end of the data. Trailers stay.
    pub async fn read(&mut self) -> Result<Option<Bytes>, ProxyError> {
        let failed = |why: String| ProxyError::Failed(format!("a body broke off: {why}"));
        let frame =
            timeout(IDLE_TIMEOUT, self.frame()).await.map_err(|late| failed(late.to_string()))?;
        match frame.transpose().map_err(|error| failed(error.to_string()))?.map(Frame::into_data) {
            Some(Err(trailers)) => self.ahead.push_front(trailers),
            Some(Ok(bytes)) => return Ok(Some(bytes)),
            None => {}
        }
        Ok(None)
    }

    /// Returns all of the data, or `None` if there is more than `limit`. Either way, all is left to
    /// be sent.
    pub async fn peek_all(&mut self, limit: usize) -> Result<Option<Bytes>, ProxyError> {
        let mut start = Vec::new();
        while start.len() <= limit
            && let Some(bytes) = self.read().await?
        {
            start.extend_from_slice(&bytes);
        }
        let start = Bytes::from(start);
        self.put_back(start.clone());
        Ok(Some(start).filter(|all| all.len() <= limit))
    }

    /// Says whether the body ends in trailers, as far as that shows within `wait`.
    pub async fn has_trailers(&mut self, wait: Duration) -> io::Result<bool> {
        let read_ahead = async {
            while let Some(rest) = &mut self.rest {
                let frame = rest.frame().await.transpose()?;
                if frame.as_ref().is_none_or(Frame::is_trailers) || rest.is_end_stream() {
                    self.rest = None;
                }
                self.ahead.extend(frame);
            }
            io::Result::Ok(())
        };
        timeout(wait, read_ahead).await.unwrap_or(Ok(()))?;
        Ok(self.ahead.back().is_some_and(Frame::is_trailers))
    }

    pub fn put_back(&mut self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.ahead.push_front(Frame::data(bytes));
        }
    }

    /// A client that is still sending does not read its response.
    pub async fn discard_all(&mut self) {
        while let Ok(Some(_)) = self.read().await {}
    }

    /// Discards the body for as long as an ordinary request takes.
    pub async fn discard_some(&mut self) {
        let _ = timeout(Duration::from_millis(500), self.discard_all()).await;
    }
}

async fn room_for(
    bytes: usize,
    buffers: &Arc<Semaphore>,
) -> Result<OwnedSemaphorePermit, ProxyError> {
    let room = buffers.clone().acquire_many_owned(bytes.div_ceil(1024) as u32);
    let room = timeout(IDLE_TIMEOUT, room).await.ok().and_then(Result::ok);
    room.ok_or_else(|| ProxyError::Failed("too many large requests are under way".to_owned()))
}

impl Body for ProxyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(frame) = self.ahead.pop_front() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(&mut *rest).poll_frame(context));
        let has_ended = match &frame {
            Some(Ok(frame)) => frame.is_trailers() || rest.is_end_stream(),
            Some(Err(_)) => false,
            None => true,
        };
        if has_ended {
            self.rest = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.rest.is_none()
    }

    /// Where more is to come, the `Content-Length` header says how much.
    fn size_hint(&self) -> SizeHint {
        let lengths =
            self.ahead.iter().map(|frame| frame.data_ref().map(|bytes| bytes.len() as u64));
        lengths
            .sum::<Option<u64>>()
            .filter(|_| self.rest.is_none())
            .map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

struct Filtered<F> {
    source: ProxyBody,
    /// The filter is dropped at the end of the data.
    filter: Option<F>,
    trailers: Option<HeaderMap>,
}

impl<F: Filter> Body for Filtered<F> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { source, filter: slot, trailers } = self.get_mut();
        while let Some(filter) = slot {
            let frame = ready!(Pin::new(&mut *source).poll_frame(context)).transpose();
            let bytes = match frame.inspect_err(|_| filter.fail())?.map(Frame::into_data) {
                Some(Ok(bytes)) => filter.data(bytes),
                end => {
                    *trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    let held_back = filter.finish(trailers.as_mut());
                    *slot = None;
                    held_back
                }
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
        }
        Poll::Ready(
            trailers
                .take()
                .filter(|trailers| !trailers.is_empty())
                .map(|trailers| Ok(Frame::trailers(trailers))),
        )
    }
}
