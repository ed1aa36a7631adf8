//! A process's output as text, in pieces that suit a log. Runs and builds both copy output this way.

use std::time::Duration;

use paddock_protocol::guest::Exit;
use paddock_text::encoding::decodable_len;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Attachment, Output};
use crate::error::Result;

/// Output is passed on this often, and this much at a time. The pace also slows a flood.
const INTERVAL: Duration = Duration::from_millis(100);
const PIECE_BYTES: usize = 256 * 1024;

pub enum Piece {
    /// `length` counts the bytes that the process wrote, and need not be the length of `text`.
    Text {
        text: String,
        length: usize,
    },
    /// This many bytes of a job's output are no longer kept.
    Cut(u64),
    Exit(Exit),
}

pub struct TextOutput<'a> {
    attachment: &'a Attachment,
    /// Bytes that are not passed on yet. Between calls, at most the start of one character.
    pending: Vec<u8>,
    /// What came after the last piece of text.
    following: Option<Result<Piece>>,
}

impl<'a> TextOutput<'a> {
    pub fn new(attachment: &'a Attachment) -> Self {
        Self { attachment, pending: Vec::new(), following: None }
    }

    pub async fn next(&mut self) -> Result<Piece> {
        if let Some(piece) = self.following.take() {
            return piece;
        }
        let mut output = self.attachment.output().await;
        let flush_at = Instant::now() + INTERVAL;
        self.following = loop {
            match output {
                Ok(Output::Data(_, bytes)) => self.pending.extend_from_slice(&bytes),
                Ok(Output::Cut(bytes)) => break Some(Ok(Piece::Cut(bytes))),
                Ok(Output::Exit(exit)) => break Some(Ok(Piece::Exit(exit))),
                Err(error) => break Some(Err(error)),
            }
            if self.pending.len() >= PIECE_BYTES {
                sleep_until(flush_at).await;
                break None;
            }
            match timeout_at(flush_at, self.attachment.output()).await {
                Ok(next) => output = next,
                Err(_) => break None,
            }
        };
        // A character is never split, unless the rest of the character cannot come.
        let length = match self.following {
            Some(Ok(_)) => self.pending.len(),
            Some(Err(_)) | None => decodable_len(&self.pending),
        };
        if let Some(piece) = self.following.take_if(|_| length == 0) {
            return piece;
        }
        let text = String::from_utf8_lossy(self.pending.drain(..length).as_slice()).into_owned();
        Ok(Piece::Text { text, length })
    }
}
