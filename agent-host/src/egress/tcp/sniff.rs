//! What a guest's first bytes say of its protocol.

use std::{io::Cursor, time::Duration};

use tokio::{io::AsyncReadExt, net::TcpStream, time::sleep};

use super::client_hello::{self, ClientHello, Parsed, Protocols};
use crate::egress::{
    bandwidth::Metered, connection::Connection, http::MAX_HEAD_BYTES, sockets::Duplex,
};

/// The limit for a guest's first bytes on the web's ports, where the client always speaks first,
/// and for its handshake. Git reads every trusted CA in the middle of its handshake, which is slow
/// in a starved guest.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(120);

pub enum Protocol {
    /// `None` if the handshake is malformed.
    Tls(Option<ClientHello>),
    Http,
    Other,
    Nothing,
}

impl Protocol {
    /// Whether the connection may be of a protocol whose requests the proxy cannot read.
    pub fn is_unreadable(&self) -> bool {
        match self {
            Self::Tls(Some(hello)) => hello.protocols != Protocols::Http,
            Self::Other => true,
            Self::Tls(None) | Self::Http | Self::Nothing => false,
        }
    }
}

/// The guest's side of a connection.
pub struct Guest {
    pub stream: TcpStream,
    /// What has been read from the stream so far.
    pub first: Vec<u8>,
}

impl Guest {
    /// Reads until it is clear what the guest speaks. Nothing is lost if the call is cancelled.
    pub async fn sniff(&mut self) -> Protocol {
        // Each read looks at everything again, so a guest that drips bytes is slowed.
        for reads in 0u64.. {
            if reads > 32 {
                sleep(Duration::from_millis(reads.min(1000))).await;
            }
            self.first.reserve(4096);
            if !matches!(self.stream.read_buf(&mut self.first).await, Ok(1..)) {
                return if self.first.is_empty() { Protocol::Nothing } else { Protocol::Other };
            }
            if client_hello::starts_tls(&self.first) {
                match client_hello::parse(&self.first) {
                    Parsed::Incomplete => continue,
                    Parsed::Malformed => return Protocol::Tls(None),
                    Parsed::Complete(hello) => return Protocol::Tls(Some(hello)),
                }
            }
            match starts_request(&self.first) {
                Some(true) => return Protocol::Http,
                Some(false) => return Protocol::Other,
                None => {}
            }
        }
        Protocol::Other
    }

    /// The stream, with what was already read put back.
    pub fn metered(self, connection: &Connection) -> impl Duplex + use<> {
        // Unlike the stream's own halves, these halves send no FIN when dropped, so a reset stays
        // possible.
        let (reader, writer) = tokio::io::split(self.stream);
        let stream = tokio::io::join(Cursor::new(self.first).chain(reader), writer);
        Metered::new(stream, connection.meter())
    }
}

/// Whether these bytes start an HTTP/1 request, or `None` if it is too early to say.
fn starts_request(bytes: &[u8]) -> Option<bool> {
    if bytes.len() > MAX_HEAD_BYTES {
        return Some(true);
    }
    let bytes = bytes.trim_ascii_start();
    let line_end = bytes.iter().position(|byte| *byte == b'\n');
    let line = &bytes[..line_end.unwrap_or(bytes.len())];
    match line_end {
        Some(_) => Some(line.windows(8).any(|word| word == b" HTTP/1.")),
        // Binary protocols send no line feed, and wait for an answer.
        None if line.iter().any(|byte| byte.is_ascii_control() && *byte != b'\r') => Some(false),
        None if line.first().is_some_and(|byte| !byte.is_ascii_uppercase()) => Some(false),
        None => None,
    }
}
