//! One line of a spool: an event's JSON, whose first field is a checksum of the rest. Without the
//! checksum, damage that leaves valid JSON would pass for another event.

use std::io::Write;

use anyhow::{Result, ensure};
use paddock_protocol::host_link::HostEvent;
use serde_json::value::RawValue;

const START: &[u8] = br#"{"crc":""#;

/// What comes before the event's own fields.
fn prefix(fields: &[u8]) -> Vec<u8> {
    let mut crc = flate2::Crc::new();
    crc.update(fields);
    [START, format!("{:08x}\",", crc.sum()).as_bytes()].concat()
}

pub fn write(lines: &mut Vec<u8>, event: &HostEvent) -> Result<()> {
    let mut json = serde_json::to_vec(event)?;
    json.push(b'\n');
    let fields = &json[1..];
    lines.write_all(&prefix(fields))?;
    Ok(lines.write_all(fields)?)
}

/// `line` ends with its line break. A line of 0.1.0 has no checksum.
pub fn read(line: &[u8]) -> Result<Box<RawValue>> {
    if !line.starts_with(START) {
        return Ok(serde_json::from_slice(line)?);
    }
    let (written, fields) = line.split_at(line.len().min(START.len() + r#"01234567","#.len()));
    ensure!(written == prefix(fields), "its checksum is wrong");
    Ok(serde_json::from_slice(&[b"{", fields].concat())?)
}
