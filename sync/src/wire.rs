//! What the laptop and the guest say to each other. The laptop always asks.
//!
//! ```text
//! laptop                          guest
//!   |-- Exclude ------------------->|   no answer
//!   |-- List ---------------------->|
//!   |<------- Entries, …, Listed ---|   what has changed since the last List
//!   |-- Fetch --------------------->|
//!   |<----- a body for each file ---|
//!   |-- Apply and its body, … ----->|   no answer
//!   |-- Commit -------------------->|
//!   |<----------------- Committed --|
//! ```
//!
//! A frame is a 32-bit length and that many bytes. A message is one frame of JSON. A body is any
//! number of frames, and then an empty one. A paused session keeps its agent through upgrades, so a
//! message may gain only fields with defaults.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{
    folder::Failure,
    ignore::Excludes,
    path::RelPath,
    tree::{Change, Entry},
};

/// How many entries, files or changes go in one message, or before one `Commit`.
pub const BATCH: usize = 1000;
const MAX_MESSAGE_BYTES: u32 = 32 << 20;
const CHUNK_BYTES: usize = 64 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Spares the guest from listing what the laptop would not take.
    Exclude(Excludes),
    List {
        pair: Uuid,
    },
    /// Each file, with the most bytes to send of it.
    Fetch(Vec<(RelPath, u64)>),
    Apply(Change),
    /// Makes the changes durable, and then stores the pair's new stamp.
    Commit {
        pair: Uuid,
        stamp: u64,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Entries(Vec<(RelPath, Option<Entry>)>),
    /// `stamp` is that of the last `Commit` that the guest's disk has seen, or 0.
    Listed {
        stamp: u64,
    },
    /// The changes that were not made.
    Committed(Vec<(RelPath, Failure)>),
}

pub struct Wire {
    input: BufReader<Box<dyn Read + Send>>,
    output: BufWriter<Box<dyn Write + Send>>,
}

impl Wire {
    pub fn new(input: impl Read + Send + 'static, output: impl Write + Send + 'static) -> Self {
        Self {
            input: BufReader::with_capacity(CHUNK_BYTES, Box::new(input)),
            output: BufWriter::with_capacity(CHUNK_BYTES, Box::new(output)),
        }
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_frame(&serde_json::to_vec(message)?)
    }

    /// A source that fails gives a short body, which the other side's hash shows up.
    pub fn send_body(&mut self, source: Option<impl Read>, limit: u64) -> io::Result<()> {
        if let Some(source) = source {
            let mut source = BufReader::with_capacity(CHUNK_BYTES, source.take(limit));
            while let Ok(chunk @ [_, ..]) = source.fill_buf() {
                let length = chunk.len();
                self.send_frame(chunk)?;
                source.consume(length);
            }
        }
        self.send_frame(&[])
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    /// Waits for the next message, or for the other side to leave.
    #[cfg(target_os = "linux")]
    pub fn has_ended(&mut self) -> io::Result<bool> {
        Ok(self.input.fill_buf()?.is_empty())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let length = self.receive_length()?;
        if length > MAX_MESSAGE_BYTES {
            return Err(misbehaved("a message that is too long"));
        }
        let mut json = vec![0; length as usize];
        self.input.read_exact(&mut json)?;
        serde_json::from_slice(&json).map_err(|_| misbehaved("a message that is not valid"))
    }

    /// Lets `consume` read as much of a body as it likes, and skips the rest.
    pub fn receive_body<T>(
        &mut self,
        limit: u64,
        consume: impl FnOnce(&mut dyn Read) -> T,
    ) -> io::Result<T> {
        let mut body = Body { wire: self, room: limit, in_frame: 0, has_ended: false, error: None };
        let consumed = consume(&mut body);
        io::copy(&mut body, &mut io::sink())?;
        body.error.map_or(Ok(consumed), Err)
    }

    fn send_frame(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        self.output.write_all(&length.to_be_bytes())?;
        self.output.write_all(bytes)
    }

    fn receive_length(&mut self) -> io::Result<u32> {
        let mut length = [0; 4];
        self.input.read_exact(&mut length)?;
        Ok(u32::from_be_bytes(length))
    }
}

pub fn misbehaved(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the other side sent {what}"))
}

/// A failure of the connection ends the body early, and is kept in `error`. So whoever reads the body
/// cannot take that failure for one of the file's.
struct Body<'a> {
    wire: &'a mut Wire,
    room: u64,
    in_frame: usize,
    has_ended: bool,
    error: Option<io::Error>,
}

impl Body<'_> {
    fn try_read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.in_frame == 0 {
            let length = self.wire.receive_length()?;
            let room = self.room.checked_sub(length.into());
            self.room = room.ok_or_else(|| misbehaved("more of a file than it had announced"))?;
            self.in_frame = length as usize;
            self.has_ended = length == 0;
        }
        let length = buffer.len().min(self.in_frame);
        self.wire.input.read_exact(&mut buffer[..length])?;
        self.in_frame -= length;
        Ok(length)
    }
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.has_ended {
            return Ok(0);
        }
        Ok(self.try_read(buffer).unwrap_or_else(|error| {
            self.has_ended = true;
            self.error = Some(error);
            0
        }))
    }
}
