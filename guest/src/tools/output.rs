//! A tool's standard output.

use std::{
    fs::File,
    io::{BufWriter, Write, stdout},
    os::fd::AsFd,
};

use anyhow::Result;
use paddock_protocol::guest::MAX_CHUNK;
use serde::Serialize;

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(stdout(), "{}", serde_json::to_string(value)?)?)
}

/// Standard output without its buffering by lines.
pub fn raw_output() -> Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(MAX_CHUNK, stdout().as_fd().try_clone_to_owned()?.into()))
}
