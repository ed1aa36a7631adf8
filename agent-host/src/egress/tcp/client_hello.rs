//! Reads which server a TLS client asks for, from the first bytes that it sends.
//!
//! The parser must never see one name where the real server sees another, so anything that two
//! parsers could read differently is refused.

const HANDSHAKE_RECORD: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: u16 = 0;
const ALPN: u16 = 16;
/// Encrypted ClientHello, and the encrypted SNI that preceded it.
const ENCRYPTED_NAME: [u16; 2] = [0xfe0d, 0xffce];
/// The limit includes the record headers. Post-quantum key shares bring a real hello to about 2 KB.
const MAX_BYTES: usize = 32 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    Incomplete,
    Malformed,
    Complete(ClientHello),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClientHello {
    pub name: Option<String>,
    /// Another name may be hidden in the hello. Browsers also send the extension as a decoy, which
    /// looks the same.
    pub is_encrypted: bool,
    pub protocols: Protocols,
}

/// What the client says that it will speak, by ALPN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocols {
    #[default]
    Unstated,
    Http,
    Other,
}

/// Some servers skip an alert or another record that comes before the handshake.
pub fn starts_tls(bytes: &[u8]) -> bool {
    matches!(bytes, [HANDSHAKE_RECORD, ..] | [20..=23, 3, ..] | [20..=23])
}

pub fn parse(bytes: &[u8]) -> Parsed {
    // The message may be spread over any number of records.
    let mut records = Reader(bytes);
    let mut message = Vec::new();
    while let Some(header) = records.take(3) {
        if header[0] != HANDSHAKE_RECORD || header[1] != 3 {
            return Parsed::Malformed;
        }
        let Some(fragment) = records.block(2) else { break };
        message.extend_from_slice(fragment.0);
        match message.split_first() {
            Some((&CLIENT_HELLO, rest)) => {
                if let Some(body) = Reader(rest).block(3) {
                    return parse_body(body).unwrap_or(Parsed::Malformed);
                }
            }
            _ => return Parsed::Malformed,
        }
    }
    if bytes.len() < MAX_BYTES { Parsed::Incomplete } else { Parsed::Malformed }
}

fn parse_body(mut body: Reader<'_>) -> Option<Parsed> {
    // Version and random, then session id, cipher suites and compression methods.
    body.take(2 + 32)?;
    for width in [1, 2, 1] {
        body.block(width)?;
    }
    let mut hello = ClientHello::default();
    if body.0.is_empty() {
        return Some(Parsed::Complete(hello));
    }
    let mut extensions = body.block(2).filter(|_| body.0.is_empty())?;
    while !extensions.0.is_empty() {
        let kind = extensions.number(2)? as u16;
        let mut data = extensions.block(2)?;
        hello.is_encrypted |= ENCRYPTED_NAME.contains(&kind);
        if kind == ALPN {
            hello.protocols = read_protocols(data.block(2)?)?;
        }
        if kind == SERVER_NAME {
            let mut list = data.block(2)?;
            let name_type = list.number(1)?;
            let text = list.block(2)?.0;
            let is_only_name = hello.name.is_none() && data.0.is_empty() && list.0.is_empty();
            if name_type != 0 || !is_only_name || !text.iter().all(u8::is_ascii_graphic) {
                return None;
            }
            hello.name = Some(String::from_utf8_lossy(text).into_owned());
        }
    }
    Some(Parsed::Complete(hello))
}

fn read_protocols(mut list: Reader<'_>) -> Option<Protocols> {
    while !list.0.is_empty() {
        if matches!(list.block(1)?.0, b"h2" | b"http/1.1" | b"http/1.0") {
            return Some(Protocols::Http);
        }
    }
    Some(Protocols::Other)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    /// Bytes that follow their own length.
    fn block(&mut self, width: usize) -> Option<Reader<'a>> {
        let length = self.number(width)?;
        self.take(length).map(Reader)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use paddock_trust::tls::Fingerprint;
    use proptest::prelude::*;

    use super::*;

    fn block(width: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
    }

    fn record(fragment: &[u8]) -> Vec<u8> {
        [&[HANDSHAKE_RECORD, 3, 1][..], &block(2, fragment)].concat()
    }

    fn hello_with(extensions: &[(u16, Vec<u8>)]) -> Vec<u8> {
        let extensions: Vec<u8> = extensions
            .iter()
            .flat_map(|(kind, data)| [&kind.to_be_bytes()[..], &block(2, data)].concat())
            .collect();
        let body = [&[3; 34][..], &[0, 0, 0, 0], &block(2, &extensions)].concat();
        record(&[&[CLIENT_HELLO][..], &block(3, &body)].concat())
    }

    fn names(names: &[&str]) -> (u16, Vec<u8>) {
        let list: Vec<u8> =
            names.iter().flat_map(|name| [vec![0], block(2, name.as_bytes())].concat()).collect();
        (SERVER_NAME, block(2, &list))
    }

    fn naming(name: &str) -> ClientHello {
        ClientHello { name: Some(name.to_owned()), ..ClientHello::default() }
    }

    fn real_hello() -> Vec<u8> {
        let mut config = Fingerprint::of(b"").client_config().unwrap();
        config.enable_sni = true;
        config.alpn_protocols.clear();
        let mut client =
            rustls::ClientConnection::new(Arc::new(config), "a.test".try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_second_name_is_refused_and_a_hidden_one_is_noticed() {
        let a = names(&["a.test"]);
        let b = names(&["b.test"]);
        assert_eq!(
            parse(&hello_with(std::slice::from_ref(&a))),
            Parsed::Complete(naming("a.test"))
        );
        assert_eq!(parse(&hello_with(&[])), Parsed::Complete(ClientHello::default()));
        assert_eq!(parse(&hello_with(&[a.clone(), b])), Parsed::Malformed);
        assert_eq!(parse(&hello_with(&[names(&["a.test", "b.test"])])), Parsed::Malformed);
        assert_eq!(parse(&hello_with(&[names(&["b.test\0.a.test"])])), Parsed::Malformed);
        let encrypted = ClientHello { is_encrypted: true, ..naming("a.test") };
        assert_eq!(parse(&hello_with(&[(0xfe0d, vec![0]), a])), Parsed::Complete(encrypted));
    }

    #[test]
    fn a_hello_that_never_ends_is_refused() {
        let endless = [record(&[CLIENT_HELLO, 0xff, 0xff, 0xff]), record(&[0; 1000]).repeat(33)];
        assert_eq!(parse(&endless.concat()), Parsed::Malformed);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_real_hello_is_read_however_it_is_fragmented(size in 1usize..600, cut: prop::sample::Index) {
            let bytes: Vec<u8> = real_hello()[5..].chunks(size).flat_map(record).collect();
            prop_assert_eq!(parse(&bytes), Parsed::Complete(naming("a.test")));
            prop_assert_eq!(parse(&bytes[..cut.index(bytes.len())]), Parsed::Incomplete);
        }

        #[test]
        fn damage_never_yields_a_name_that_is_not_in_the_bytes(place: prop::sample::Index, byte: u8) {
            let mut bytes = hello_with(&[(10, vec![1, 2]), names(&["a.test"])]);
            *place.get_mut(&mut bytes) = byte;
            if let Parsed::Complete(ClientHello { name: Some(name), .. }) = parse(&bytes) {
                prop_assert!(bytes.ends_with(name.as_bytes()));
            }
        }
    }
}
