//! An answer is never an amplifier, and always answers the query that was asked.
#![no_main]

use paddock_agent_host::egress::dns::respond;

libfuzzer_sys::fuzz_target!(|query: &[u8]| {
    if let Some(response) = respond(query, |_, _| Some([198, 18, 0, 1].into())) {
        assert!(response.len() <= 1232 && response[..2] == query[..2]);
    }
});
