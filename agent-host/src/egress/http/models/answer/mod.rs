//! Reads a model's answer as it passes: as JSON, as server-sent events, or as AWS's event stream.

mod events;
mod frames;
mod message;
mod usage;
mod usage_chunk;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};

use self::{events::EventDecoder, frames::FrameDecoder};
pub use self::{message::Answer, usage_chunk::UsageChunkFilter};
use crate::egress::http::head::header_text;

/// The limit for one event, or for a response that is not streamed. Anything longer counts as
/// having no usage.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct AnswerReader {
    format: Format,
    answer: Answer,
    /// What to call a failure that the body does not name.
    failed_status: Option<StatusCode>,
    has_several_answers: bool,
}

#[derive(Default)]
enum Format {
    Events(Box<EventDecoder>),
    Frames(FrameDecoder),
    Json(Vec<u8>),
    /// No usage is found, so the call costs its worst case.
    #[default]
    Unknown,
}

impl AnswerReader {
    /// Chooses the format by the response's `Content-Type`. `answers` is how many were asked for.
    pub fn new(status: StatusCode, headers: &HeaderMap, answers: u64) -> Self {
        let content_type = header_text(headers, header::CONTENT_TYPE);
        let format = match content_type.split([';', ',']).next().unwrap_or_default().trim() {
            // Gemini sends an error as JSON under the type of the stream that was asked for.
            _ if !status.is_success() => Format::Json(Vec::new()),
            "text/event-stream" => Format::Events(Box::new(EventDecoder::new(MAX_BYTES))),
            "application/vnd.amazon.eventstream" => Format::Frames(FrameDecoder::new(MAX_BYTES)),
            "application/json" => Format::Json(Vec::new()),
            _ => Format::Unknown,
        };
        let mut answer = Answer::default();
        answer.is_unfinished = matches!(format, Format::Events(_) | Format::Frames(_));
        answer.read_bedrocks_headers(headers);
        let failed_status = Some(status).filter(|status| !status.is_success());
        Self { format, answer, failed_status, has_several_answers: answers > 1 }
    }

    pub fn reads_events(&self) -> bool {
        matches!(self.format, Format::Events(_))
    }

    pub fn feed(&mut self, bytes: &Bytes) {
        let answer = &mut self.answer;
        answer.bytes += bytes.len() as u64;
        match &mut self.format {
            Format::Events(decoder) => {
                decoder.feed(bytes, |name, data| answer.read_event(name, data))
            }
            Format::Frames(decoder) => decoder.feed(bytes, |frame| match frame.exception {
                Some(exception) => answer.fail(exception),
                None => answer.read_frame(frame.payload),
            }),
            Format::Json(body) if body.len() + bytes.len() <= MAX_BYTES => {
                body.extend_from_slice(bytes)
            }
            Format::Json(_) | Format::Unknown => self.format = Format::Unknown,
        }
    }

    /// `is_whole` says that the provider ended the body in good order.
    pub fn finish(self, is_whole: bool) -> Answer {
        let Self { format, mut answer, failed_status, has_several_answers } = self;
        match format {
            Format::Events(decoder) => {
                decoder.finish(|name, data| answer.read_event(name, data));
                // One answer's end says nothing of the others.
                answer.is_counted &= is_whole || !has_several_answers;
                answer.is_counted |=
                    is_whole && !answer.is_unfinished && answer.usage.tokens().output > 0;
            }
            Format::Json(body) => answer.read_document(&body),
            Format::Frames(_) | Format::Unknown => {}
        }
        if let Some(status) = failed_status.filter(|_| answer.error.is_none()) {
            answer.fail(&format!("http_{}", status.as_u16()));
        }
        answer
    }
}
