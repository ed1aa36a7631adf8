//! At a secret's destination: asks for a response that can be searched, and takes the values out of
//! the response.

use std::{
    io::{self, Write},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use hyper::body::{Body, Frame};

use super::{range::ByteRange, scrub::Scrubber};
use crate::egress::{
    error::ProxyError,
    http::{
        body::ProxyBody,
        head::{content_length, header_text},
        limits::SMALL_RESPONSE_BYTES,
    },
};

/// With these headers a response could come compressed, in another charset, or a byte at a time.
const OBSCURING_HEADERS: &[&str] =
    &["accept-charset", "grpc-accept-encoding", "request-range", "sec-websocket-extensions"];
/// How many compressed bytes are inflated at once. Inflating can grow them a thousandfold.
const INFLATE_STEP: usize = 512;

pub struct ResponseScrubber {
    pub scrubber: Scrubber,
    range: Option<ByteRange>,
    is_head: bool,
    /// The request is already signed, and a compressed response is an object as it was stored.
    is_aws: bool,
}

impl ResponseScrubber {
    pub fn prepare(scrubber: Scrubber, is_aws: bool, head: &mut Parts) -> Self {
        let mut range = None;
        if !is_aws {
            OBSCURING_HEADERS.iter().for_each(|name| drop(head.headers.remove(*name)));
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            range = ByteRange::widen(&mut head.headers, scrubber.longest() as u64);
        }
        Self { scrubber, range, is_head: head.method == Method::HEAD, is_aws }
    }

    /// Undoes the compression of a server that compresses unasked.
    pub fn inflate(
        &self,
        mut response: Response<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        if self.is_aws || self.is_head || response.body().is_end_stream() {
            return Ok(response);
        }
        let text = |name| header_text(response.headers(), name);
        let is_whole = response.status() != StatusCode::PARTIAL_CONTENT;
        match [&*text("content-encoding"), &*text("transfer-encoding"), &*text("grpc-encoding")] {
            ["" | "identity", "" | "chunked", "" | "identity"] => Ok(response),
            ["gzip", "" | "chunked", "" | "identity"] if is_whole => {
                response.headers_mut().remove(header::CONTENT_ENCODING);
                response.headers_mut().remove(header::CONTENT_LENGTH);
                Ok(response.map(|source| ProxyBody::new(Inflating::new(source))))
            }
            _ => Err(ProxyError::Failed(
                "it compressed its answer unasked, which could hide a secret".into(),
            )),
        }
    }

    pub async fn scrub(
        self,
        mut response: Response<ProxyBody>,
    ) -> Result<Response<ProxyBody>, ProxyError> {
        let Self { scrubber, range, is_head, .. } = self;
        let margin = scrubber.longest() as u64;
        response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        scrubber.clean_headers(response.headers_mut());
        let is_part = response.status() == StatusCode::PARTIAL_CONTENT;
        if !is_head && !response.body().is_end_stream() {
            response = scrub_body(response, scrubber, is_part).await?;
        }
        match range.filter(|_| is_part) {
            Some(wanted) => wanted.trim(response, margin),
            None => Ok(response),
        }
    }
}

async fn scrub_body(
    response: Response<ProxyBody>,
    scrubber: Scrubber,
    is_part: bool,
) -> Result<Response<ProxyBody>, ProxyError> {
    let (mut head, body) = response.into_parts();
    let content_type = header_text(&head.headers, header::CONTENT_TYPE);
    let is_grpc = ["application/grpc", "application/connect"]
        .iter()
        .any(|prefix| content_type.starts_with(prefix));
    let body = match content_length(&head.headers) {
        _ if is_part => body.filtered(scrubber.keeping_length()),
        _ if is_grpc => body.filtered(scrubber.for_grpc()),
        // A small body is held whole, so that its length can be put right.
        Some(..=SMALL_RESPONSE_BYTES) => {
            let mut body = body.filtered(scrubber);
            let all = body.peek_all(usize::MAX).await?.unwrap_or_default();
            head.headers.insert(header::CONTENT_LENGTH, all.len().into());
            body
        }
        Some(_) => body.filtered(scrubber.keeping_length()),
        None => body.filtered(scrubber),
    };
    Ok(Response::from_parts(head, body))
}

struct Inflating {
    source: ProxyBody,
    decoder: MultiGzDecoder<Vec<u8>>,
    waiting: Bytes,
}

impl Inflating {
    fn new(source: ProxyBody) -> Self {
        Self { source, decoder: MultiGzDecoder::new(Vec::new()), waiting: Bytes::new() }
    }
}

impl Body for Inflating {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { source, decoder, waiting } = self.get_mut();
        while waiting.is_empty() {
            match ready!(Pin::new(&mut *source).poll_frame(context))
                .transpose()?
                .map(Frame::into_data)
            {
                Some(Ok(bytes)) => *waiting = bytes,
                end => {
                    // Finishing fails for a stream that was cut short.
                    decoder.try_finish()?;
                    return Poll::Ready(end.and_then(Result::err).map(Ok));
                }
            }
        }
        decoder.write_all(&waiting.split_to(waiting.len().min(INFLATE_STEP)))?;
        decoder.flush()?;
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(decoder.get_mut()).into()))))
    }
}
