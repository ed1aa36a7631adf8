//! An answer is never an amplifier, and always answers the query that was asked.
#![no_main]

use paddock_agent_host::egress::dns::{Question, Transport};

libfuzzer_sys::fuzz_target!(|query: &[u8]| {
    let Some(question) = Question::parse(query) else { return };
    let _ = question.subject();
    if let Some(response) = question.respond(Ok(Vec::new()), Transport::Udp) {
        assert!(response.len() <= 1232 && response[..2] == query[..2]);
    }
});
