//! Whatever is read from a guest can be written again, and then reads the same.
#![no_main]

use bytes::BytesMut;
use paddock_protocol::guest::FrameCodec;
use tokio_util::codec::{Decoder, Encoder};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut codec = FrameCodec::FROM_GUEST;
    let mut wire = BytesMut::from(bytes);
    while let Ok(Some(frame)) = codec.decode(&mut wire) {
        let mut again = BytesMut::new();
        assert!(codec.encode(frame.clone(), &mut again).is_ok());
        assert_eq!(codec.decode(&mut again).ok().flatten(), Some(frame));
    }
});
