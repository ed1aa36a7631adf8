//! How messages and chunks are framed. A message that cannot be read does not end its stream.

use std::{io, marker::PhantomData};

use bytes::{Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Decoder, Encoder, Framed, LengthDelimitedCodec};

use crate::text::printable;

pub const MAX_CHUNK_BYTES: usize = 256 * 1024;
const MAX_MESSAGE_BYTES: usize = 8 << 20;
const MAX_CAUSE_CHARS: usize = 300;

/// A stream of length-prefixed JSON messages.
pub type Messages<S, In, Out> = Framed<S, JsonCodec<In, Out>>;

pub fn messages<S: AsyncRead + AsyncWrite, In, Out>(stream: S) -> Messages<S, In, Out> {
    let frames = LengthDelimitedCodec::builder().max_frame_length(MAX_MESSAGE_BYTES).new_codec();
    Framed::new(stream, JsonCodec { frames, types: PhantomData })
}

/// Length-prefixed bytes. An empty chunk marks the end, which tells that from a broken link.
pub fn chunks<S: AsyncRead + AsyncWrite>(stream: S) -> Framed<S, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(MAX_CHUNK_BYTES).new_framed(stream)
}

/// A message that is damaged, or that a newer release wrote. Its parts may still say whose it is.
#[derive(thiserror::Error)]
#[error("{cause}")]
pub struct Unreadable {
    json: Value,
    cause: String,
}

impl Unreadable {
    pub(super) fn new(json: Value, error: &serde_json::Error) -> Self {
        let cause: String = error.to_string().chars().take(MAX_CAUSE_CHARS).collect();
        Self { json, cause: printable(&cause) }
    }

    /// The value at a JSON pointer, if that much can be read.
    pub fn part<T: DeserializeOwned>(&self, pointer: &str) -> Option<T> {
        T::deserialize(self.json.pointer(pointer)?).ok()
    }
}

/// The message itself may hold secrets.
impl std::fmt::Debug for Unreadable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Unreadable> {
    serde_json::from_slice(json)
        .map_err(|error| Unreadable::new(serde_json::from_slice(json).unwrap_or_default(), &error))
}

pub struct JsonCodec<In, Out> {
    frames: LengthDelimitedCodec,
    types: PhantomData<fn(Out) -> In>,
}

impl<In: DeserializeOwned, Out> Decoder for JsonCodec<In, Out> {
    type Item = Result<In, Unreadable>;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Self::Item>> {
        Ok(self.frames.decode(buffer)?.map(|frame| decode(&frame)))
    }
}

impl<In, Out: Serialize> Encoder<Out> for JsonCodec<In, Out> {
    type Error = io::Error;

    fn encode(&mut self, message: Out, buffer: &mut BytesMut) -> io::Result<()> {
        self.frames.encode(Bytes::from(serde_json::to_vec(&message)?), buffer)
    }
}
