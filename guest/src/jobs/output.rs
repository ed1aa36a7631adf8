//! The end of a job's output, and for a terminal also what is on its screen.

use std::{collections::VecDeque, num::NonZero};

use bytes::Bytes;
use paddock_protocol::guest::{Exit, LARGEST_SIDE, MAX_CHUNK, Pipe, TerminalSize};

const CAPACITY: usize = 8 << 20;
const TERMINAL_CAPACITY: usize = 1 << 20;
/// What a chunk costs beyond its bytes, so that many tiny chunks also fill the buffer.
const CHUNK_OVERHEAD: usize = 64;

/// A ring buffer, addressed by offsets from the job's first byte.
pub struct Output {
    chunks: VecDeque<Chunk>,
    pub memory_bytes: usize,
    pub end: u64,
    pub exit: Option<Exit>,
    /// Where [`Output::take_unread_lines`] left off.
    unread_from: u64,
    screen: Option<vt100::Parser>,
}

struct Chunk {
    offset: u64,
    pipe: Pipe,
    bytes: Vec<u8>,
}

/// What to send a viewer.
pub enum Next {
    /// The viewer is at the offset `end` afterwards.
    Data {
        pipe: Pipe,
        bytes: Bytes,
        end: u64,
    },
    End(Option<Exit>),
}

fn rows_and_columns(size: TerminalSize) -> [NonZero<u16>; 2] {
    // A client without a real terminal says 0.
    [(size.rows, 24), (size.columns, 80)].map(|(side, default)| {
        NonZero::new(if side == 0 { default } else { side.min(LARGEST_SIDE) })
            .unwrap_or(NonZero::<u16>::MIN)
    })
}

impl Output {
    pub fn new(terminal: Option<TerminalSize>) -> Self {
        let screen = terminal
            .map(rows_and_columns)
            .map(|[rows, columns]| vt100::Parser::new(rows, columns, 0));
        Self {
            chunks: VecDeque::new(),
            memory_bytes: 0,
            end: 0,
            exit: None,
            unread_from: 0,
            screen,
        }
    }

    pub fn capacity(&self) -> usize {
        if self.screen.is_some() { TERMINAL_CAPACITY } else { CAPACITY }
    }

    fn start(&self) -> u64 {
        self.chunks.front().map_or(self.end, |chunk| chunk.offset)
    }

    pub fn push(&mut self, pipe: Pipe, bytes: &[u8]) {
        if let Some(screen) = &mut self.screen {
            screen.process(bytes);
        }
        match self.chunks.back_mut() {
            Some(last) if last.pipe == pipe && last.bytes.len() + bytes.len() <= MAX_CHUNK => {
                last.bytes.extend(bytes)
            }
            _ => {
                self.chunks.push_back(Chunk { offset: self.end, pipe, bytes: bytes.to_vec() });
                self.memory_bytes += CHUNK_OVERHEAD;
            }
        }
        self.end += bytes.len() as u64;
        self.memory_bytes += bytes.len();
        while self.memory_bytes > self.capacity()
            && let Some(oldest) = self.chunks.pop_front()
        {
            self.memory_bytes -= oldest.bytes.len() + CHUNK_OVERHEAD;
        }
    }

    /// The rest of the chunk that holds `offset`, if that chunk is still kept.
    fn read(&self, offset: u64) -> Option<(Pipe, &[u8])> {
        let index = self.chunks.partition_point(|chunk| chunk.offset <= offset).checked_sub(1)?;
        let chunk = &self.chunks[index];
        let rest = chunk.bytes.get((offset - chunk.offset) as usize..)?;
        (!rest.is_empty()).then_some((chunk.pipe, rest))
    }

    /// What follows `offset`. For output that is no longer kept, the viewer is sent its length.
    pub fn next(&self, offset: u64) -> Next {
        match self.read(offset) {
            Some((pipe, bytes)) => {
                let end = offset + bytes.len() as u64;
                Next::Data { pipe, bytes: Bytes::copy_from_slice(bytes), end }
            }
            None if offset < self.start() => {
                let missed = (self.start() - offset).to_be_bytes();
                Next::Data {
                    pipe: Pipe::Cut,
                    bytes: Bytes::copy_from_slice(&missed),
                    end: self.start(),
                }
            }
            None => Next::End(self.exit),
        }
    }

    /// Returns `None`, once, if some unread output has been dropped.
    pub fn take_unread_lines(&mut self) -> Option<Vec<u8>> {
        if self.unread_from < self.start() {
            self.unread_from = self.start();
            return None;
        }
        let mut unread = Vec::new();
        while let Some((_, bytes)) = self.read(self.unread_from + unread.len() as u64) {
            unread.extend(bytes);
        }
        unread.truncate(unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
        self.unread_from += unread.len() as u64;
        Some(unread)
    }

    pub fn resize(&mut self, size: TerminalSize) {
        let [rows, columns] = rows_and_columns(size);
        if let Some(screen) = &mut self.screen {
            screen.set_size(rows, columns);
        }
    }

    /// The escape sequences that make a viewer's terminal look as the job's screen does now.
    pub fn redraw(&self) -> Next {
        let sequences = self.screen.as_ref().map(vt100::Parser::screen).map(|screen| {
            let switch = if screen.alternate_screen() { "\x1b[?1049h" } else { "" };
            format!("{switch}\x1b[m\x1b[H\x1b[J{}", screen.state_formatted())
        });
        Next::Data {
            pipe: Pipe::Stdout,
            bytes: sequences.unwrap_or_default().into(),
            end: self.end,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unread_output_comes_in_whole_lines_and_a_loss_is_reported_once() {
        let mut output = Output::new(None);
        output.push(Pipe::Stdout, b"one\ntw");
        assert_eq!(output.take_unread_lines().unwrap(), b"one\n");
        output.push(Pipe::Stderr, b"o\n");
        assert_eq!(output.take_unread_lines().unwrap(), b"two\n");

        for _ in 0..=CAPACITY / MAX_CHUNK {
            output.push(Pipe::Stdout, &[b'\n'; MAX_CHUNK]);
        }
        assert!(matches!(output.next(0), Next::Data { pipe: Pipe::Cut, .. }));
        assert!(output.take_unread_lines().is_none());
        assert_eq!(output.take_unread_lines().unwrap().len() as u64, output.end - output.start());
    }
}
