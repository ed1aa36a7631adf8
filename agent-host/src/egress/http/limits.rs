//! What bounds the memory and the time that one session's requests can take.

use std::time::Duration;

/// The limit on a request's or a response's head, and on its trailers.
pub const MAX_HEAD_BYTES: usize = 128 * 1024;
pub const MAX_HEADERS: usize = 1000;
/// How long a request's head may take. The timeout also ends idle connections.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
pub const MAX_REQUESTS: usize = 512;
/// The room for all bodies that must be held whole.
pub const BUFFER_KIB: usize = 64 * 1024;
/// Each call may hold some megabytes of its response.
pub const MAX_METERED_CALLS: usize = 32;
pub const STREAM_WINDOW: u32 = 256 * 1024;
pub const STREAMS_PER_CONNECTION: u32 = 128;
/// A response up to this long may be held whole.
pub const SMALL_RESPONSE_BYTES: usize = 256 * 1024;
