//! The end of a job's output, and for a terminal also what is on its screen.

use std::{collections::VecDeque, num::NonZero};

use bytes::Bytes;
use paddock_protocol::guest::{Exit, LARGEST_SIDE, MAX_CHUNK, Pipe, TerminalSize};

const KEPT_BYTES: usize = 8 << 20;
const KEPT_OF_TERMINAL: usize = 1 << 20;
/// What a chunk costs beyond its bytes, so that many tiny ones also run into the limit.
const CHUNK_COST: usize = 64;

pub struct Output {
    /// Each with its offset.
    chunks: VecDeque<(u64, Pipe, Vec<u8>)>,
    pub cost: usize,
    pub end: u64,
    pub exit: Option<Exit>,
    screen: Option<vt100::Parser>,
}

fn sides(size: TerminalSize) -> [NonZero<u16>; 2] {
    // A client without a real terminal says 0.
    [(size.rows, 24), (size.columns, 80)].map(|(side, usual)| {
        NonZero::new(if side == 0 { usual } else { side.min(LARGEST_SIDE) })
            .unwrap_or(NonZero::<u16>::MIN)
    })
}

impl Output {
    pub fn new(terminal: Option<TerminalSize>) -> Self {
        let screen =
            terminal.map(sides).map(|[rows, columns]| vt100::Parser::new(rows, columns, 0));
        Self { chunks: VecDeque::new(), cost: 0, end: 0, exit: None, screen }
    }

    pub fn limit(&self) -> usize {
        if self.screen.is_some() { KEPT_OF_TERMINAL } else { KEPT_BYTES }
    }

    pub fn start(&self) -> u64 {
        self.chunks.front().map_or(self.end, |(offset, ..)| *offset)
    }

    pub fn push(&mut self, pipe: Pipe, bytes: &[u8]) {
        self.screen.iter_mut().for_each(|screen| screen.process(bytes));
        match self.chunks.back_mut() {
            Some((_, last, chunk)) if *last == pipe && chunk.len() + bytes.len() <= MAX_CHUNK => {
                chunk.extend(bytes)
            }
            _ => {
                self.chunks.push_back((self.end, pipe, bytes.to_vec()));
                self.cost += CHUNK_COST;
            }
        }
        self.end += bytes.len() as u64;
        self.cost += bytes.len();
        while self.cost > self.limit()
            && let Some((_, _, oldest)) = self.chunks.pop_front()
        {
            self.cost -= oldest.len() + CHUNK_COST;
        }
    }

    /// Some of what follows `offset`, if that is still kept.
    pub fn read(&self, offset: u64) -> Option<(Pipe, Bytes)> {
        let index = self.chunks.partition_point(|(start, ..)| *start <= offset).checked_sub(1)?;
        let (start, pipe, chunk) = &self.chunks[index];
        let rest = chunk.get((offset - start) as usize..).filter(|rest| !rest.is_empty())?;
        Some((*pipe, Bytes::copy_from_slice(rest)))
    }

    pub fn resize(&mut self, size: TerminalSize) {
        let [rows, columns] = sides(size);
        self.screen.iter_mut().for_each(|screen| screen.set_size(rows, columns));
    }

    /// What makes any terminal look as this one does now.
    pub fn drawing(&self) -> Option<Bytes> {
        let screen = self.screen.as_ref()?.screen();
        let switch = if screen.alternate_screen() { "\x1b[?1049h" } else { "" };
        Some(format!("{switch}\x1b[m\x1b[H\x1b[J{}", screen.state_formatted()).into())
    }
}
