//! Decodes AWS's binary event stream, in which Bedrock answers.
//!
//! ```text
//! total length (4) | headers' length (4) | CRC (4) | headers | payload | CRC (4)
//! ```
//!
//! The checksums are left to the client, since the stream comes over TLS.

const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;

pub struct FrameDecoder {
    /// The start of the next frame. `None` once a frame has been too long or too short.
    pending: Option<Vec<u8>>,
    max_frame_bytes: usize,
}

pub struct Frame<'a> {
    pub exception: Option<&'a str>,
    pub payload: &'a [u8],
}

impl FrameDecoder {
    pub fn new(max_frame_bytes: usize) -> Self {
        Self { pending: Some(Vec::new()), max_frame_bytes }
    }

    pub fn feed(&mut self, bytes: &[u8], mut on_frame: impl FnMut(Frame<'_>)) {
        let Some(mut pending) = self.pending.take() else { return };
        pending.extend_from_slice(bytes);
        let mut rest = &pending[..];
        while let Some(length) = length_at(rest, 0) {
            if !(PRELUDE_BYTES + CHECKSUM_BYTES..=self.max_frame_bytes).contains(&length) {
                return;
            }
            let Some((frame, after)) = rest.split_at_checked(length) else { break };
            parse(frame).into_iter().for_each(&mut on_frame);
            rest = after;
        }
        let used = pending.len() - rest.len();
        pending.drain(..used);
        self.pending = Some(pending);
    }
}

fn length_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

fn parse(frame: &[u8]) -> Option<Frame<'_>> {
    let contents = &frame[PRELUDE_BYTES..frame.len() - CHECKSUM_BYTES];
    let (mut headers, payload) = contents.split_at_checked(length_at(frame, 4)?)?;
    let mut exception = None;
    while let Some((name_length, rest)) = headers.split_first() {
        let (name, rest) = rest.split_at_checked((*name_length).into())?;
        let (value, rest) = split_value(rest)?;
        if name == b":exception-type" || name == b":error-code" {
            exception = str::from_utf8(value).ok();
        }
        headers = rest;
    }
    Some(Frame { exception, payload })
}

/// A header's value starts with its type, which gives its length.
fn split_value(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match bytes {
        [0 | 1, rest @ ..] => (0, rest),
        [2, rest @ ..] => (1, rest),
        [3, rest @ ..] => (2, rest),
        [4, rest @ ..] => (4, rest),
        [5 | 8, rest @ ..] => (8, rest),
        [9, rest @ ..] => (16, rest),
        [6 | 7, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]).into(), rest),
        _ => return None,
    };
    rest.split_at_checked(length)
}
