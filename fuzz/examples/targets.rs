//! Escaping requests' targets a second time changes nothing, so the first time kept the framing whole.
#![no_main]

use bytes::BytesMut;
use paddock_agent_host::egress::http::guest::escape::{Escaper, Framing, Http1, Http2};
use tokio_util::codec::Decoder;

fn escape(framing: impl Framing, bytes: &[u8]) -> Vec<u8> {
    let mut escaper = Escaper::new(framing);
    let mut input = BytesMut::from(bytes);
    std::iter::from_fn(|| escaper.decode_eof(&mut input).ok()?).flatten().collect()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let once = escape(Http1::default(), bytes);
    assert_eq!(escape(Http1::default(), &once), once);
    let once = escape(Http2::default(), bytes);
    assert_eq!(escape(Http2::default(), &once), once);
});
