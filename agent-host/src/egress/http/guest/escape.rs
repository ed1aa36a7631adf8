//! Escapes what a request's target may not hold, such as `>`, before hyper or `h2` reads it.
//!
//! Clients send such targets and servers accept them, but the `http` crate cannot hold such a
//! target. Nothing here is trusted: whatever comes out is parsed again, and bytes that are not
//! understood pass unchanged.

use std::io;

use bytes::{Bytes, BytesMut};
use httlib_huffman::DecoderSpeed;
use tokio::io::AsyncRead;
use tokio_util::{
    codec::{Decoder, FramedRead},
    io::StreamReader,
};

use crate::egress::http::limits::MAX_HEAD_BYTES;

const READ_BYTES: usize = 64 * 1024;
const THE_REST: u64 = u64::MAX;

/// Knows where the requests in a stream start.
pub trait Framing {
    /// `None` if the input is too short to say.
    fn next(&mut self, input: &[u8]) -> Option<Step>;
}

pub enum Step {
    Pass(u64),
    Replace(usize, Vec<u8>),
}

pub fn targets<R: AsyncRead, F: Framing>(
    reader: R,
    framing: F,
) -> StreamReader<FramedRead<R, Escaper<F>>, Bytes> {
    StreamReader::new(FramedRead::new(reader, Escaper::new(framing)))
}

pub struct Escaper<F> {
    framing: F,
    passing: u64,
}

impl<F> Escaper<F> {
    pub fn new(framing: F) -> Self {
        Self { framing, passing: 0 }
    }
}

impl<F: Framing> Decoder for Escaper<F> {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        // All steps that the input allows are taken, so that a head comes out in one piece.
        while let Some(rest @ [_, ..]) =
            usize::try_from(self.passing).ok().and_then(|start| input.get(start..))
        {
            match self.framing.next(rest) {
                Some(Step::Pass(length)) => self.passing = self.passing.saturating_add(length),
                Some(Step::Replace(length, bytes)) => {
                    let mut output = input.split_to(std::mem::take(&mut self.passing) as usize);
                    output.extend_from_slice(&bytes);
                    drop(input.split_to(length));
                    return Ok(Some(output.freeze()));
                }
                None if rest.len() > MAX_HEAD_BYTES => self.passing = THE_REST,
                None => break,
            }
        }
        let length = self.passing.min(input.len() as u64);
        self.passing -= length;
        if length == 0 {
            input.reserve(self.passing.min(READ_BYTES as u64) as usize);
            return Ok(None);
        }
        Ok(Some(input.split_to(length as usize).freeze()))
    }

    fn decode_eof(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if let Some(bytes) = self.decode(input)? {
            return Ok(Some(bytes));
        }
        self.passing = THE_REST;
        self.decode(input)
    }
}

/// `None` if the target is fine as it is.
fn escaped(target: &[u8]) -> Option<Vec<u8>> {
    let query_start = memchr::memchr(b'?', target).unwrap_or(target.len());
    let is_utf8 = str::from_utf8(target).is_ok();
    let needs_escape = |(index, byte): &(usize, u8)| match byte {
        b'<' | b'>' | b' ' | 0x7f => true,
        b'`' => *index < query_start,
        b'"' => *index > query_start,
        _ => !byte.is_ascii() && !is_utf8,
    };
    let bytes = || target.iter().copied().enumerate();
    bytes().find(needs_escape)?;
    let spell = |indexed: (usize, u8)| match needs_escape(&indexed) {
        true => percent_encoding::percent_encode_byte(indexed.1).as_bytes().to_vec(),
        false => vec![indexed.1],
    };
    Some(bytes().flat_map(spell).collect())
}

/// Reads line by line, and keeps track of how the body is framed.
///
/// ```text
/// Request --> Header --blank line--+-- skip `Content-Length` bytes ------------------> Request
///                                  +--> ChunkSize --0--> Trailer --blank line--------> Request
///                                  |     ^     | skip the chunk
///                                  |     +-----+
///                                  +--> after an upgrade, pass all that follows
/// ```
#[derive(Default)]
pub struct Http1 {
    line: Line,
    body_bytes: u64,
    is_chunked: bool,
    is_upgrade: bool,
    /// How much of the input has been searched for the line's end in vain.
    searched: usize,
}

#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Request,
    Header,
    ChunkSize,
    Trailer,
}

impl Framing for Http1 {
    fn next(&mut self, input: &[u8]) -> Option<Step> {
        // A client of some other protocol may be waiting for an answer, and must be refused at
        // once.
        let starts_request = |byte: &u8| byte.is_ascii_alphabetic() || byte.is_ascii_whitespace();
        if matches!(self.line, Line::Request) && !starts_request(input.first()?) {
            return Some(Step::Pass(THE_REST));
        }
        let searched = std::mem::replace(&mut self.searched, input.len());
        let length = searched + memchr::memchr(b'\n', &input[searched..])? + 1;
        self.searched = 0;
        let line = input[..length].trim_ascii();
        let mut following = 0;
        match self.line {
            Line::Request if line.is_empty() => {}
            Line::Request => {
                *self = Self { line: Line::Header, ..Self::default() };
                if let Some(line) = with_escaped_target(line) {
                    return Some(Step::Replace(length, line));
                }
            }
            Line::Header if !line.is_empty() => self.note_header(line),
            Line::Header if self.is_upgrade => following = THE_REST,
            Line::Header if self.is_chunked => self.line = Line::ChunkSize,
            Line::Header => {
                following = self.body_bytes;
                self.line = Line::Request;
            }
            Line::ChunkSize => match chunk_size(line) {
                Some(0) => self.line = Line::Trailer,
                Some(size) => following = size.saturating_add(2),
                None => following = THE_REST,
            },
            Line::Trailer if line.is_empty() => self.line = Line::Request,
            Line::Trailer => {}
        }
        Some(Step::Pass(following.saturating_add(length as u64)))
    }
}

impl Http1 {
    fn note_header(&mut self, line: &[u8]) {
        let Some((name, value)) = str::from_utf8(line).ok().and_then(|line| line.split_once(':'))
        else {
            return;
        };
        if name.eq_ignore_ascii_case("content-length") {
            self.body_bytes = value.trim().parse().unwrap_or(THE_REST);
        }
        self.is_chunked |= name.eq_ignore_ascii_case("transfer-encoding");
        self.is_upgrade |= name.eq_ignore_ascii_case("upgrade") && value.trim() != "h2c";
    }
}

fn with_escaped_target(line: &[u8]) -> Option<Vec<u8>> {
    let [method, target, version] = line.split(|byte| *byte == b' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some([method, b" ", &escaped(target)?, b" ", version, b"\r\n"].concat())
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(line).ok()?.split(';').next()?.trim(), 16).ok()
}

#[derive(Default)]
pub struct Http2 {
    is_past_preface: bool,
}

const PREFACE_BYTES: u64 = 24;
const FRAME_HEADER_BYTES: usize = 9;
/// HTTP/2's default, which the proxy never raises.
const MAX_FRAME_BYTES: usize = 16 * 1024;
const HEADERS_FRAME: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// `:path`, in HPACK's static table.
const PATH_INDICES: [usize; 2] = [4, 5];

impl Framing for Http2 {
    fn next(&mut self, input: &[u8]) -> Option<Step> {
        if !std::mem::replace(&mut self.is_past_preface, true) {
            return Some(Step::Pass(PREFACE_BYTES));
        }
        let (header, rest) = input.split_first_chunk::<FRAME_HEADER_BYTES>()?;
        let [high, middle, low, kind, flags, ..] = *header;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        let whole = FRAME_HEADER_BYTES + length;
        if kind != HEADERS_FRAME || length > MAX_FRAME_BYTES {
            return Some(Step::Pass(whole as u64));
        }
        let start = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
        Some(match with_escaped_path(rest.get(..length)?, start) {
            Some(payload) if payload.len() <= MAX_FRAME_BYTES => {
                let length = (payload.len() as u32).to_be_bytes();
                Step::Replace(whole, [&length[1..], &header[3..], &payload].concat())
            }
            _ => Step::Pass(whole as u64),
        })
    }
}

/// Goes through HPACK's fields (RFC 7541, section 6) as far as the path.
fn with_escaped_path(payload: &[u8], start: usize) -> Option<Vec<u8>> {
    let mut rest = payload.get(start..)?;
    loop {
        let (prefix_bits, has_value) = match rest.first()? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = read_integer(&mut rest, prefix_bits)?;
        if !has_value {
            continue;
        }
        if index == 0 {
            read_string(&mut rest)?;
        }
        let before = &payload[..payload.len() - rest.len()];
        let (value, is_huffman) = read_string(&mut rest)?;
        if PATH_INDICES.contains(&index) {
            let mut decoded = Vec::new();
            if is_huffman {
                httlib_huffman::decode(value, &mut decoded, DecoderSpeed::FourBits).ok()?;
            }
            let path = escaped(if is_huffman { &decoded } else { value })?;
            return Some([before, &string_length(path.len()), &path, rest].concat());
        }
    }
}

fn read_integer(rest: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*rest.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Returns the string, and whether the string is Huffman-coded.
fn read_string<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], bool)> {
    let is_huffman = *rest.first()? >= 0x80;
    let length = read_integer(rest, 7)?;
    Some((rest.split_off(..length)?, is_huffman))
}

fn string_length(length: usize) -> Vec<u8> {
    let Some(mut rest) = length.checked_sub(0x7f) else { return vec![length as u8] };
    let mut bytes = vec![0x7f];
    while rest >= 0x80 {
        bytes.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    bytes.push(rest as u8);
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn run(framing: impl Framing, input: &[u8], step: usize) -> Vec<u8> {
        let mut escaper = Escaper::new(framing);
        let mut buffer = BytesMut::new();
        let mut output = Vec::new();
        for piece in input.chunks(step) {
            buffer.extend_from_slice(piece);
            while let Some(bytes) = escaper.decode(&mut buffer).unwrap() {
                output.extend(bytes);
            }
        }
        while let Some(bytes) = escaper.decode_eof(&mut buffer).unwrap() {
            output.extend(bytes);
        }
        output
    }

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, 4, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn a_request_that_is_cut_short_anywhere_passes_unchanged() {
        let request = b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n";
        for end in 0..request.len() {
            assert_eq!(run(Http1::default(), &request[..end], 3), request[..end]);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn in_http1_only_targets_change_however_the_bytes_arrive(step in 1usize..200) {
            let decoy = "GET /> HTTP/1.1\r\n";
            let stream = |target: &str| format!(
                "PUT {target} HTTP/1.1\r\nContent-Length: 17\r\nX: >\r\n\r\n{decoy}\
                 PUT {target} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n11\r\n{decoy}\r\n0\r\nT: >\r\n\r\n\
                 GET {target} HTTP/1.1\r\nUpgrade: tcp\r\n\r\n{decoy}"
            );
            let output = run(Http1::default(), stream("/`\"?a>\"1`").as_bytes(), step);
            prop_assert_eq!(String::from_utf8(output).unwrap(), stream("/%60\"?a%3E%221`"));
        }

        #[test]
        fn in_http2_only_the_path_changes(step in 1usize..200, padding in 0usize..300) {
            let path = format!("/{}?a>1", "x".repeat(padding));
            let stream = |value: &[u8]| {
                let fields = [&[0x82, 0x41, 1, b'>', 0x04][..], value, &[0x87]].concat();
                [vec![0; 24], frame(1, &fields), frame(0, &[0x04, 1, b'>'])].concat()
            };
            let mut coded = Vec::new();
            httlib_huffman::encode(path.as_bytes(), &mut coded).unwrap();
            let mut length = string_length(coded.len());
            length[0] |= 0x80;
            let path = path.replace('>', "%3E").into_bytes();
            let output = run(Http2::default(), &stream(&[length, coded].concat()), step);
            prop_assert_eq!(output, stream(&[string_length(path.len()), path].concat()));
        }
    }
}
