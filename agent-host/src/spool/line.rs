//! One line of a spool: an event's JSON, whose first field is a checksum of the rest. Without the
//! checksum, damage that leaves valid JSON would pass for another event.

use anyhow::{Result, ensure};
use paddock_protocol::host_link::HostEvent;
use serde_json::value::RawValue;

const START: &[u8] = br#"{"crc":""#;

/// The length of what comes before the event's own fields.
const PREFIX_BYTES: usize = START.len() + r#"01234567","#.len();

fn prefix(fields: &[u8]) -> [u8; PREFIX_BYTES] {
    let mut crc = flate2::Crc::new();
    crc.update(fields);
    let mut prefix = *br#"{"crc":"01234567","#;
    let _ = hex::encode_to_slice(crc.sum().to_be_bytes(), &mut prefix[START.len()..][..8]);
    prefix
}

pub fn write(lines: &mut Vec<u8>, event: &HostEvent) -> Result<()> {
    let start = lines.len();
    // The prefix then takes the place of this room, and of the event's opening brace.
    lines.resize(start + PREFIX_BYTES - 1, 0);
    serde_json::to_writer(&mut *lines, event)?;
    lines.push(b'\n');
    let (room, fields) = lines[start..].split_at_mut(PREFIX_BYTES);
    room.copy_from_slice(&prefix(fields));
    Ok(())
}

/// `line` ends with its line break. A line of 0.1.0 has no checksum.
pub fn read(line: &[u8]) -> Result<Box<RawValue>> {
    if !line.starts_with(START) {
        return Ok(serde_json::from_slice(line)?);
    }
    let (written, fields) = line.split_at(line.len().min(PREFIX_BYTES));
    ensure!(written == prefix(fields), "its checksum is wrong");
    Ok(serde_json::from_slice(&[b"{", fields].concat())?)
}
