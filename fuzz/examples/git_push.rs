//! A push is decided on its list of refs, and nothing that follows changes that.
#![no_main]

use paddock_agent_host::egress::http::git::pkt_line::parse;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match parse(&bytes[..bytes.len() / 2]) {
        Ok(None) => drop(parse(bytes)),
        early => assert_eq!(parse(bytes), early),
    }
});
