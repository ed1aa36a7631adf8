//! Turns auditd's log into events. Every byte of the log is the guest's choice.
//!
//! One system call is several lines that share a stamp, and lines of different calls interleave:
//!
//! ```text
//! type=SYSCALL msg=audit(1700000000.123:42): ppid=1 pid=7 uid=1000 exe="/usr/bin/ls" key="exec"
//! type=EXECVE msg=audit(1700000000.123:42): argc=2 a0="ls" a1=6D7920646972
//! type=CWD msg=audit(1700000000.123:42): cwd="/workspace"
//! type=PROCTITLE msg=audit(1700000000.123:42): proctitle=6C73006D7920646972
//! ```
//!
//! This module gathers the lines, [`syscall`] reads their fields, and [`interpreter`] says what
//! happened.

mod interpreter;
mod syscall;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use chrono::{DateTime, Utc};
use paddock_protocol::event::{Detail, Gap};

use self::{
    interpreter::Interpreter,
    syscall::{Syscall, number},
};

/// The kernel's lines stop short of 9 KB.
const MAX_LINE: usize = 16 * 1024;
const MAX_UNFINISHED: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Parsed {
    pub detail: Detail,
    /// The time by the guest's clock.
    pub time: DateTime<Utc>,
    /// The offset just past the event's last line, unless that line never came.
    pub end: Option<u64>,
}

#[derive(Default)]
pub struct Parser {
    offset: u64,
    line_start: u64,
    line: Vec<u8>,
    unfinished: VecDeque<Unfinished>,
    last_serial: Option<u32>,
    interpreter: Interpreter,
    parsed: Vec<Parsed>,
}

struct Unfinished {
    stamp: Vec<u8>,
    start: u64,
    call: Syscall,
}

impl Parser {
    pub fn at(offset: u64) -> Self {
        Self { offset, line_start: offset, ..Self::default() }
    }

    /// The offset of the next byte to feed.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Where a new parser must start to miss nothing that this parser has not returned.
    pub fn resume_offset(&self) -> u64 {
        self.unfinished.front().map_or(self.line_start, |event| event.start)
    }

    pub fn is_waiting(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn feed(&mut self, mut bytes: &[u8]) -> Vec<Parsed> {
        while !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let piece;
            (piece, bytes) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
            self.offset += piece.len() as u64;
            self.line.extend_from_slice(&piece[..piece.len().min(MAX_LINE - self.line.len())]);
            if end.is_some() {
                let mut line = std::mem::take(&mut self.line);
                self.take_line(&line);
                line.clear();
                self.line = line;
                self.line_start = self.offset;
            }
        }
        std::mem::take(&mut self.parsed)
    }

    /// Gives up waiting for the rest of any event.
    pub fn flush(&mut self) -> Vec<Parsed> {
        while self.finish(0, None).is_some() {}
        std::mem::take(&mut self.parsed)
    }

    fn take_line(&mut self, line: &[u8]) -> Option<()> {
        // auditd's own interpretations follow 0x1D, and repeat the fields under other names.
        let raw = &line[..memchr::memchr2(0x1d, b'\n', line).unwrap_or(line.len())];
        let mut fields = raw.split(|byte| *byte == b' ').filter_map(|field| {
            let equals = field.iter().position(|byte| *byte == b'=')?;
            Some((&field[..equals], &field[equals + 1..]))
        });
        let (b"type", kind) = fields.find(|(name, _)| *name != b"node")? else { return None };
        let (b"msg", stamp) = fields.next()? else { return None };
        let stamp = stamp.strip_prefix(b"audit(")?.strip_suffix(b"):")?;
        // auditd numbers its own records at random.
        if !kind.starts_with(b"DAEMON_") {
            self.count_serial(stamp);
        }

        match kind {
            b"SYSCALL" => {
                let stamp = stamp.to_vec();
                let start = self.line_start;
                self.unfinished.push_back(Unfinished { stamp, start, call: Syscall::new(fields) });
                if self.unfinished.len() > MAX_UNFINISHED {
                    self.finish(0, None);
                }
            }
            b"CONFIG_CHANGE" => {
                let gap = Gap { reason: interpreter::tampering(fields)?.to_owned(), lost: None };
                self.emit(Detail::Gap(gap), stamp, Some(self.offset));
            }
            // The kernel writes the title last. auditd leaves the true end marker out of its log.
            b"PROCTITLE" | b"EOE" => self.finish(self.index_of(stamp)?, Some(self.offset))?,
            _ => {
                let index = self.index_of(stamp)?;
                self.unfinished[index].call.take(kind, fields);
            }
        }
        Some(())
    }

    fn index_of(&self, stamp: &[u8]) -> Option<usize> {
        self.unfinished.iter().rposition(|event| event.stamp == stamp)
    }

    /// The kernel numbers every event. Events that are under way at once may come out of order.
    fn count_serial(&mut self, stamp: &[u8]) -> Option<()> {
        let serial: u32 = number(stamp.rsplit(|byte| *byte == b':').next()?)?;
        let last = *self.last_serial.get_or_insert(serial);
        if serial.saturating_sub(last) as usize > MAX_UNFINISHED {
            let gap = Gap {
                reason: "records are missing from the guest's audit log".to_owned(),
                lost: Some((serial - last - 1).into()),
            };
            // Just inside this line, so that the gap is told apart from the events on either side.
            self.emit(Detail::Gap(gap), stamp, Some(self.line_start + 1));
        }
        self.last_serial = Some(last.max(serial));
        Some(())
    }

    fn finish(&mut self, index: usize, end: Option<u64>) -> Option<()> {
        let Unfinished { stamp, call, .. } = self.unfinished.remove(index)?;
        if let Some(detail) = self.interpreter.interpret(call) {
            self.emit(detail, &stamp, end);
        }
        Some(())
    }

    fn emit(&mut self, detail: Detail, stamp: &[u8], end: Option<u64>) {
        self.parsed.push(Parsed { detail, time: time_of(stamp).unwrap_or_default(), end });
    }
}

fn time_of(stamp: &[u8]) -> Option<DateTime<Utc>> {
    let mut parts = stamp.split(|byte| *byte == b'.' || *byte == b':');
    let seconds = number(parts.next()?)?;
    let millis = number::<u32>(parts.next()?)?;
    DateTime::from_timestamp(seconds, millis.min(999) * 1_000_000)
}
