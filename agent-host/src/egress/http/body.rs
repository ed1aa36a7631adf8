//! Bodies on their way through. They stream, apart from a start that had to be read first.

use std::{
    collections::VecDeque,
    io::{self, Write},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{exchange::Flight, models::Call, scrub::Scrubber};
use crate::egress::{sockets::Duplex, stop::Stop};

const SILENCE_LIMIT: Duration = Duration::from_secs(120);
/// Compressed bytes that are inflated at once. They can grow a thousandfold.
const INFLATE_STEP: usize = 512;

#[derive(Default)]
pub struct Flow {
    /// Ready to be sent.
    ahead: VecDeque<Frame<Bytes>>,
    rest: Option<Incoming>,
    inflating: Option<(MultiGzDecoder<Vec<u8>>, Bytes)>,
    scrubber: Option<Scrubber>,
    _flight: Option<Arc<Flight>>,
    room: Option<OwnedSemaphorePermit>,
    call: Option<Call>,
}

impl From<Incoming> for Flow {
    fn from(body: Incoming) -> Self {
        Self { rest: (!body.is_end_stream()).then_some(body), ..Self::default() }
    }
}

impl Flow {
    pub fn whole(bytes: Bytes) -> Self {
        let mut flow = Self::default();
        flow.put_back(bytes);
        flow
    }

    pub fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    pub fn during(self, flight: &Arc<Flight>) -> Self {
        Self { _flight: Some(flight.clone()), ..self }
    }

    pub fn metered(self, call: Option<Call>) -> Self {
        Self { call, ..self }
    }

    /// Returns all of a request's data, and leaves it to be sent. Until then it takes room from `buffers`.
    pub async fn hold(
        &mut self,
        headers: &http::HeaderMap,
        limit: usize,
        buffers: &Arc<Semaphore>,
    ) -> Result<Bytes, Stop> {
        let too_long = || {
            Stop::Refused(format!(
                "this request must be read whole, and is longer than {limit} bytes"
            ))
        };
        let declared = headers
            .get(http::header::CONTENT_LENGTH)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let length = Some(declared.unwrap_or(limit))
            .filter(|length| *length <= limit)
            .ok_or_else(too_long)?;
        let room = timeout(
            SILENCE_LIMIT,
            buffers.clone().acquire_many_owned(length.div_ceil(1024) as u32),
        )
        .await;
        self.room = Some(
            room.ok()
                .and_then(Result::ok)
                .ok_or_else(|| Stop::Failed("too many large requests are under way".to_owned()))?,
        );
        self.peek_all(length).await?.ok_or_else(too_long)
    }

    pub fn scrubbed(self, scrubber: Scrubber, is_gzip: bool) -> Self {
        let inflating = is_gzip.then(|| (MultiGzDecoder::new(Vec::new()), Bytes::new()));
        Self { scrubber: Some(scrubber), inflating, ..self }
    }

    /// `None` at the end of the data. Trailers stay.
    pub async fn read(&mut self) -> Result<Option<Bytes>, Stop> {
        let failed = |why: String| Stop::Failed(format!("a body broke off: {why}"));
        let frame =
            timeout(SILENCE_LIMIT, self.frame()).await.map_err(|late| failed(late.to_string()))?;
        match frame.transpose().map_err(|error| failed(error.to_string()))?.map(Frame::into_data) {
            Some(Err(trailers)) => self.ahead.push_front(trailers),
            Some(Ok(bytes)) => return Ok(Some(bytes)),
            None => {}
        }
        Ok(None)
    }

    /// Returns all of the data, and leaves it to be sent. `None` if there is more than `limit`.
    pub async fn peek_all(&mut self, limit: usize) -> Result<Option<Bytes>, Stop> {
        let mut all = Vec::new();
        while let Some(bytes) = self.read().await? {
            if all.len() + bytes.len() > limit {
                return Ok(None);
            }
            all.extend(bytes);
        }
        let all = Bytes::from(all);
        self.put_back(all.clone());
        Ok(Some(all))
    }

    pub fn put_back(&mut self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.ahead.push_front(Frame::data(bytes));
        }
    }

    /// A client that is still sending does not read its answer.
    pub async fn discard_all(&mut self) {
        while let Ok(Some(_)) = self.read().await {}
    }

    /// The same, for as long as an ordinary request takes.
    pub async fn discard_some(&mut self) {
        let _ = timeout(Duration::from_millis(500), self.discard_all()).await;
    }

    fn pass(&mut self, bytes: Bytes) {
        self.call.iter_mut().for_each(|call| call.see(&bytes));
        let bytes = match &mut self.scrubber {
            Some(scrubber) => scrubber.push(bytes),
            None => bytes,
        };
        self.ahead.extend((!bytes.is_empty()).then(|| Frame::data(bytes)));
    }

    fn finish(&mut self, trailers: Option<http::HeaderMap>) -> io::Result<()> {
        self.rest = None;
        if let Some((decoder, _)) = self.inflating.take() {
            self.pass(decoder.finish()?.into());
        }
        let mut trailers = trailers;
        self.call = None;
        if let Some(mut scrubber) = self.scrubber.take() {
            self.pass(scrubber.finish());
            trailers.iter_mut().for_each(|trailers| scrubber.clean_headers(trailers));
        }
        self.ahead.extend(trailers.map(Frame::trailers));
        Ok(())
    }
}

impl Body for Flow {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while this.ahead.is_empty() {
            if let Some((decoder, waiting)) =
                this.inflating.as_mut().filter(|(_, waiting)| !waiting.is_empty())
            {
                decoder
                    .write_all(&waiting.split_to(waiting.len().min(INFLATE_STEP)))
                    .and_then(|()| decoder.flush())?;
                let inflated = std::mem::take(decoder.get_mut());
                this.pass(inflated.into());
                continue;
            }
            let Some(rest) = &mut this.rest else { break };
            match ready!(Pin::new(rest).poll_frame(context))
                .transpose()
                .map_err(io::Error::other)?
                .map(Frame::into_data)
            {
                Some(Ok(bytes)) => match &mut this.inflating {
                    Some((_, waiting)) => *waiting = bytes,
                    None => this.pass(bytes),
                },
                other => this.finish(other.and_then(|frame| frame.err()?.into_trailers().ok()))?,
            }
        }
        Poll::Ready(this.ahead.pop_front().map(Ok))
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

pub async fn carry_websocket(
    mut guest: impl Duplex,
    mut origin: impl Duplex,
    scrubber: Option<Scrubber>,
) {
    let Some(mut scrubber) = scrubber else {
        return drop(tokio::io::copy_bidirectional(&mut guest, &mut origin).await);
    };
    let ((mut from_guest, mut to_guest), (mut from_origin, mut to_origin)) =
        (tokio::io::split(guest), tokio::io::split(origin));
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_origin).await?;
        to_origin.shutdown().await
    };
    let down = async {
        let mut buffer = vec![0; 16 * 1024];
        while let length @ 1.. = from_origin.read(&mut buffer).await? {
            to_guest.write_all(&scrubber.push(Bytes::copy_from_slice(&buffer[..length]))).await?;
            to_guest.flush().await?;
        }
        to_guest.write_all(&scrubber.finish()).await?;
        to_guest.shutdown().await
    };
    let _: io::Result<_> = tokio::try_join!(up, down);
}
