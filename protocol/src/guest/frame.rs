//! Frames on a guest connection: a 32-bit length, one byte of type, and the rest.
//!
//! Type 0 is JSON. Types 1 to 4 are data for a [`Pipe`], after a 64-bit offset. Numbers are
//! big-endian.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Decoder, Encoder, Framed};

use super::{Control, Exit, Feature, Features, Hello, Reply, Request, VERSION};
use crate::{shortage::Shortage, text::printable};

/// The most data in one frame.
pub const MAX_CHUNK: usize = 64 * 1024;
/// Requests carry command lines and certificates, which can be long.
const MAX_FRAME: usize = 4 << 20;
/// Nothing that an honest guest sends is longer than a data frame.
const MAX_FRAME_FROM_GUEST: usize = MAX_CHUNK + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pipe {
    Stdout = 1,
    Stderr = 2,
    Stdin = 3,
    /// A 64-bit count of a job's output that is no longer kept, in place of that output.
    Cut = 4,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frame {
    Hello(Hello),
    Request(Box<Request>),
    Reply(Reply),
    #[serde(skip)]
    Data {
        pipe: Pipe,
        offset: u64,
        bytes: Bytes,
    },
    /// No more data in this direction. Closing the socket cannot say so, because Firecracker
    /// closes both directions at once.
    End {
        offset: u64,
        exit: Option<Exit>,
    },
    /// Everything before this offset has been consumed, which gives the sender credit for more.
    Ack {
        offset: u64,
    },
    Control(Control),
    /// Comes among the frames of the audit log.
    Shortage(Shortage),
    /// The channel is finished, and will not be attached again.
    Close,
}

impl Frame {
    /// The features without which an agent would misread this frame.
    pub(super) fn needs(&self) -> Vec<Feature> {
        match self {
            Self::Request(request) => request.needs(),
            Self::Control(control) => Vec::from_iter(control.needs()),
            _ => Vec::new(),
        }
    }
}

pub struct FrameCodec {
    max_incoming: usize,
}

impl FrameCodec {
    /// For reading what a guest sends.
    pub const FROM_GUEST: Self = Self { max_incoming: MAX_FRAME_FROM_GUEST };
}

pub(super) fn malformed(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

impl Decoder for FrameCodec {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(length) = buffer.first_chunk().map(|bytes| u32::from_be_bytes(*bytes) as usize)
        else {
            return Ok(None);
        };
        if length == 0 || length > self.max_incoming {
            return Err(malformed(format!("a frame of {length} bytes")));
        }
        if buffer.len() < 4 + length {
            buffer.reserve(4 + length - buffer.len());
            return Ok(None);
        }
        buffer.advance(4);
        let mut body = buffer.split_to(length).freeze();
        let pipe = match body.get_u8() {
            0 => {
                let frame = serde_json::from_slice(&body);
                return frame.map(Some).map_err(|_| malformed("a frame that is not understood"));
            }
            1 => Pipe::Stdout,
            2 => Pipe::Stderr,
            3 => Pipe::Stdin,
            4 => Pipe::Cut,
            other => return Err(malformed(format!("a frame of type {other}"))),
        };
        let offset = body.try_get_u64().map_err(|_| malformed("a data frame with no offset"))?;
        Ok(Some(Frame::Data { pipe, offset, bytes: body }))
    }
}

impl Encoder<Frame> for FrameCodec {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, buffer: &mut BytesMut) -> io::Result<()> {
        if let Frame::Data { pipe, offset, bytes } = frame {
            buffer.put_u32(9 + bytes.len() as u32);
            buffer.put_u8(pipe as u8);
            buffer.put_u64(offset);
            buffer.put(bytes);
            return Ok(());
        }
        let json = serde_json::to_vec(&frame)?;
        if json.len() >= MAX_FRAME {
            return Err(malformed(format!("a request of {} bytes", json.len())));
        }
        buffer.put_u32(1 + json.len() as u32);
        buffer.put_u8(0);
        buffer.put_slice(&json);
        Ok(())
    }
}

/// One connection between a guest agent and its caller.
pub struct Link<S> {
    pub(super) frames: Framed<S, FrameCodec>,
    /// What the agent can do. Sending a frame that needs more fails with [`io::ErrorKind::Unsupported`].
    pub(super) features: Features,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    /// The agent's side: greets the caller and reads its request.
    pub async fn accept(stream: S) -> io::Result<(Self, Request)> {
        let frames = Framed::new(stream, FrameCodec { max_incoming: MAX_FRAME });
        let mut link = Self { frames, features: Features::current() };
        let hello = Hello { version: VERSION, installs_trust: true, features: Features::current() };
        link.send(Frame::Hello(hello)).await?;
        match link.receive().await? {
            Frame::Request(request) => Ok((link, *request)),
            _ => Err(malformed("something other than a request")),
        }
    }

    /// The caller's side: waits for the agent's greeting.
    pub async fn connect(stream: S) -> io::Result<Self> {
        Self::handshake(stream).await.map(|(link, _)| link)
    }

    /// Like [`Self::connect`], for a caller that needs to know what the agent can do.
    pub async fn handshake(stream: S) -> io::Result<(Self, Hello)> {
        let frames = Framed::new(stream, FrameCodec::FROM_GUEST);
        let mut link = Self { frames, features: Features::default() };
        match link.receive().await? {
            Frame::Hello(hello @ Hello { version: 1..=VERSION, .. }) => {
                link.features = hello.features.clone();
                Ok((link, hello))
            }
            Frame::Hello(Hello { version, .. }) => {
                Err(malformed(format!("protocol version {version}")))
            }
            _ => Err(malformed("something other than a greeting")),
        }
    }

    pub async fn call(&mut self, request: Request) -> io::Result<Reply> {
        self.send(Frame::Request(Box::new(request))).await?;
        match self.receive().await? {
            Frame::Reply(reply) => Ok(reply),
            _ => Err(malformed("something other than a reply")),
        }
    }

    pub async fn send(&mut self, frame: Frame) -> io::Result<()> {
        self.features.require(frame.needs())?;
        self.frames.send(frame).await
    }

    pub async fn receive(&mut self) -> io::Result<Frame> {
        // The guest chose these words, and they are on their way to terminals and Postgres.
        let sanitise = |reason: String| printable(&reason.chars().take(500).collect::<String>());
        match self.frames.next().await.ok_or(io::ErrorKind::UnexpectedEof)?? {
            Frame::Reply(Reply::Refused(reason)) => {
                Ok(Frame::Reply(Reply::Refused(sanitise(reason))))
            }
            Frame::Reply(Reply::Missing(reason)) => {
                Ok(Frame::Reply(Reply::Missing(sanitise(reason))))
            }
            frame => Ok(frame),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn codec() -> FrameCodec {
        FrameCodec::FROM_GUEST
    }

    fn any_frame() -> impl Strategy<Value = Frame> {
        prop_oneof![
            (any::<u64>(), any::<Vec<u8>>()).prop_map(|(offset, bytes)| Frame::Data {
                pipe: Pipe::Stderr,
                offset,
                bytes: bytes.into()
            }),
            any::<u64>().prop_map(|offset| Frame::Ack { offset }),
            (any::<u64>(), any::<u8>())
                .prop_map(|(offset, code)| Frame::End { offset, exit: Some(Exit::Code(code)) }),
            any::<String>().prop_map(|reason| Frame::Reply(Reply::Refused(reason))),
        ]
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_length_alone() {
        assert!(codec().decode(&mut BytesMut::from(&[0, 2, 0, 0][..])).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_survive_any_split(
            frames in prop::collection::vec(any_frame(), 0..8),
            step in 1usize..40,
        ) {
            let mut wire = BytesMut::new();
            for frame in &frames {
                codec().encode(frame.clone(), &mut wire).unwrap();
            }
            let mut buffer = BytesMut::new();
            let mut read = Vec::new();
            for piece in wire.chunks(step) {
                buffer.extend_from_slice(piece);
                while let Some(frame) = codec().decode(&mut buffer).unwrap() {
                    read.push(frame);
                }
            }
            prop_assert_eq!(read, frames);
        }

        #[test]
        fn a_complete_frame_of_noise_is_read_or_refused(kind in 0u8..6, body: Vec<u8>) {
            let mut wire = BytesMut::new();
            wire.put_u32(1 + body.len() as u32);
            wire.put_u8(kind);
            wire.put_slice(&body);
            prop_assert!(!matches!(codec().decode(&mut wire), Ok(None)));
        }
    }
}
