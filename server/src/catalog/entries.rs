//! The limits on variables and labels.

use std::collections::BTreeMap;

use paddock_protocol::text::quoted;

use crate::error::{Error, Result};

pub const MAX_ENTRIES: usize = 256;
/// The limit for all of a session's variables or labels together.
const MAX_ENTRY_BYTES: usize = 128 * 1024;

pub fn check(kind: &str, entries: &BTreeMap<String, String>) -> Result<()> {
    let bytes: usize = entries.iter().map(|(name, value)| name.len() + value.len()).sum();
    if entries.len() > MAX_ENTRIES || bytes > MAX_ENTRY_BYTES {
        return Err(Error::invalid(format!(
            "there is room for {MAX_ENTRIES} {kind}s of {MAX_ENTRY_BYTES} bytes in all. Use a file for more"
        )));
    }
    let is_plain = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=')
    };
    match entries.iter().find(|(name, value)| !is_plain(name) || value.contains('\0')) {
        Some((name, _)) => Err(Error::invalid(format!(
            "the {kind} {} is not valid. A name is ASCII without spaces or `=`, and a value holds no NUL",
            quoted(name)
        ))),
        None => Ok(()),
    }
}
