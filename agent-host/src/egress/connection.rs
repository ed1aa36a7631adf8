//! One TCP connection from a guest, as its events and its requests know it.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use paddock_protocol::{
    event::Connect,
    policy::{Destination, Verdict},
    text::quoted,
};

use super::{
    bandwidth::{Meter, Totals},
    error::Stop,
    rules::Rules,
    session::Session,
    upstream::Dialled,
};

pub struct Connection {
    pub session: Arc<Session>,
    pub destination: Destination,
    pub port: u16,
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// The first address that was dialled for it.
    pub dialled: OnceLock<IpAddr>,
    pub totals: Arc<Totals>,
}

impl Connection {
    pub fn is_web(&self) -> bool {
        self.port == 80 || self.port == 443
    }

    /// Many sites share an address, so dialling the allowed name is not enough: the name that the
    /// guest then asks for, in TLS or HTTP, must be that same one.
    pub fn check_name(&self, protocol: &str, asked: &str) -> Result<(), Stop> {
        match asked.parse::<Destination>() {
            Ok(named) if named == self.destination => Ok(()),
            _ => Err(Stop::Refused(format!("{protocol} asked for {} instead", quoted(asked)))),
        }
    }

    /// The refusal of a protocol whose requests the proxy cannot read.
    pub fn only_http(&self) -> Stop {
        let port = self.port;
        Stop::Refused(match self.session.rules().reader(&self.destination, port) {
            Some(reader) if !self.is_web() => {
                format!("{reader} applies to port {port}, so that port carries only HTTP and HTTPS")
            }
            _ => format!("port {port} carries only TLS and HTTP"),
        })
    }

    pub async fn dial(&self, is_plain_http: bool) -> Result<Dialled, Stop> {
        let Self { session, destination, port, .. } = self;
        let dialled =
            session.upstream.dial(&session.rules(), destination, *port, is_plain_http).await?;
        if let Ok(peer) = dialled.stream.peer_addr() {
            let _ = self.dialled.set(peer.ip());
        }
        Ok(dialled)
    }

    /// `unused` was dialled before it was known what the guest speaks.
    pub async fn reuse_or_dial(
        &self,
        unused: Option<Dialled>,
        is_plain_http: bool,
    ) -> Result<Dialled, Stop> {
        match unused {
            Some(dialled) => Ok(dialled),
            None => self.dial(is_plain_http).await,
        }
    }

    /// Returns when the session's rules are, or become, such that `is_over`.
    pub async fn withdrawn(&self, is_over: impl Fn(&Rules) -> bool) -> Stop {
        drop(self.session.rules.subscribe().wait_for(|rules| is_over(rules)).await);
        Stop::cut_by_policy()
    }

    pub fn meter(&self) -> Meter {
        Meter { totals: self.totals.clone(), bandwidth: self.session.bandwidth.clone() }
    }

    pub fn event(&self) -> Connect {
        Connect {
            destination: self.destination.to_string(),
            port: self.port,
            protocol: "tcp".to_owned(),
            verdict: self.verdict,
            rule: self.rule.clone(),
            reason: None,
            remedy: None,
            address: self.dialled.get().map(ToString::to_string),
            bytes_sent: self.totals.sent.load(Relaxed),
            bytes_received: self.totals.received.load(Relaxed),
            open: false,
        }
    }

    pub fn stopped(&self, stop: &Stop) -> Connect {
        let (verdict, rule, reason) = stop.for_event(self.verdict, self.rule.clone());
        Connect {
            verdict,
            rule,
            reason,
            remedy: self.session.rules().remedy(stop, &self.destination, self.port),
            address: None,
            bytes_sent: 0,
            bytes_received: 0,
            ..self.event()
        }
    }
}
