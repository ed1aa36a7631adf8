//! What is left of a request once its provider's tools are removed can be read, and has none.
#![no_main]

use paddock_agent_host::egress::http::models::inspect::read;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(left) = read(bytes, &|_| false).ok().and_then(|inspection| inspection.rewritten) {
        let again = read(left.as_bytes(), &|_| false);
        assert!(again.is_ok_and(|again| again.removed_tools.is_empty()), "{left}");
    }
});
