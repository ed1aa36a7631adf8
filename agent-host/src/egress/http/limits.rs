//! What bounds the memory and the time that one session's requests can take.

use std::time::Duration;

/// Of a request's or an answer's head, and of its trailers.
pub const MAX_HEAD_BYTES: usize = 128 * 1024;
pub const MAX_HEADERS: usize = 1000;
/// For the head of a request, which also ends idle connections.
pub const HEAD_LIMIT: Duration = Duration::from_secs(120);
pub const MAX_REQUESTS: usize = 512;
/// For all bodies that must be held whole.
pub const BUFFER_KIB: usize = 64 * 1024;
/// Each may hold some megabytes of its answer.
pub const MAX_METERED_CALLS: usize = 32;
pub const STREAM_WINDOW: u32 = 256 * 1024;
pub const STREAMS_PER_CONNECTION: u32 = 128;
/// An answer up to this long may be held whole.
pub const SMALL_ANSWER_BYTES: usize = 256 * 1024;
