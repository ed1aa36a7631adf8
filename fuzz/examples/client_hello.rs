//! Once a name has been read, nothing that follows changes it.
#![no_main]

use paddock_agent_host::egress::tcp::client_hello::{Parsed, parse};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let early @ Parsed::Complete(_) = parse(&bytes[..bytes.len() / 2]) {
        assert_eq!(parse(bytes), early);
    }
});
