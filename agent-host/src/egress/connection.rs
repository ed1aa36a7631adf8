//! One TCP connection from a guest, as shared by the connection's events and requests.

use std::{
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock, Weak, atomic::Ordering::Relaxed},
};

use chrono::{DateTime, Utc};
use paddock_protocol::{
    event::Connect,
    policy::{Destination, Permit, Subject, Verdict},
    text::quoted,
};
use rustix::event::PollFlags;
use tokio::sync::SetOnce;

use super::{
    bandwidth::{Meter, Totals},
    error::ProxyError,
    rules::Rules,
    session::Session,
    sockets::state_of,
    upstream::Dialled,
};

pub struct Connection {
    pub session: Arc<Session>,
    pub destination: Destination,
    pub port: u16,
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// The first address that was dialled for the connection.
    pub dialled: OnceLock<IpAddr>,
    pub totals: Arc<Totals>,
    /// The guest's side, for as long as the connection is served.
    pub socket: Weak<OwnedFd>,
    /// Set once a person has approved the connection as a whole.
    pub approval: OnceLock<Permit>,
    /// When a person first let the connection, or one of its requests, through.
    pub approved_at: SetOnce<DateTime<Utc>>,
}

impl Connection {
    pub fn is_web(&self) -> bool {
        self.port == 80 || self.port == 443
    }

    /// Whether the connection may carry anything.
    pub fn is_open(&self, rules: &Rules) -> bool {
        match self.approval.get() {
            Some(_) => rules.is_open_once_approved(&self.destination, self.port),
            None => rules.is_open(&self.destination, self.port),
        }
    }

    /// Holds the connection, or a request on it, until the subject has been decided on. A client that has only
    /// finished sending looks like one that has left, and counts as such unless it `may_half_close`.
    pub async fn ask(&self, subject: Subject, may_half_close: bool) -> Result<Permit, ProxyError> {
        let signs = if may_half_close { PollFlags::ERR } else { PollFlags::ERR | PollFlags::RDHUP };
        let has_left =
            || self.socket.upgrade().is_none_or(|socket| state_of(&socket).intersects(signs));
        let permit =
            self.session.questions.ask(self.session.rules.subscribe(), subject, has_left).await?;
        let _ = self.approved_at.set(Utc::now());
        Ok(permit)
    }

    /// Many sites share an address, so dialling the allowed name is not enough: the name that the
    /// guest then asks for, in TLS or HTTP, must be the same name.
    pub fn check_name(&self, protocol: &str, name: &str) -> Result<(), ProxyError> {
        match name.parse::<Destination>() {
            Ok(named) if named == self.destination => Ok(()),
            _ => Err(ProxyError::Refused(format!("{protocol} asked for {} instead", quoted(name)))),
        }
    }

    /// The refusal of a protocol whose requests the proxy cannot read.
    pub fn only_http(&self) -> ProxyError {
        let port = self.port;
        ProxyError::Refused(match self.session.rules().inspection_reason(&self.destination, port) {
            Some(reason) if !self.is_web() => {
                format!("{reason} applies to port {port}, so that port carries only HTTP and HTTPS")
            }
            _ => format!("port {port} carries only TLS and HTTP"),
        })
    }

    pub async fn dial(&self, is_plain_http: bool) -> Result<Dialled, ProxyError> {
        let Self { session, destination, port, .. } = self;
        let dialled =
            session.upstream.dial(&session.rules(), destination, *port, is_plain_http).await?;
        if let Ok(peer) = dialled.stream.peer_addr() {
            let _ = self.dialled.set(peer.ip());
        }
        Ok(dialled)
    }

    /// `unused` was dialled before the guest's protocol was known.
    pub async fn reuse_or_dial(
        &self,
        unused: Option<Dialled>,
        is_plain_http: bool,
    ) -> Result<Dialled, ProxyError> {
        match unused {
            Some(dialled) => Ok(dialled),
            None => self.dial(is_plain_http).await,
        }
    }

    /// Returns when the session's rules are, or become, such that `is_over`.
    pub async fn withdrawn(&self, is_over: impl Fn(&Rules) -> bool) -> ProxyError {
        drop(self.session.rules.subscribe().wait_for(|rules| is_over(rules)).await);
        ProxyError::cut_by_policy()
    }

    pub fn meter(&self) -> Meter {
        Meter { totals: self.totals.clone(), bandwidth: self.session.bandwidth.clone() }
    }

    pub fn event(&self) -> Connect {
        // An approved request may go out on another connection's way to the destination, and so dial nothing.
        let has_sent = self.verdict == Verdict::Asked
            && (self.dialled.get().is_some() || self.approved_at.initialized());
        Connect {
            destination: self.destination.to_string(),
            port: self.port,
            protocol: "tcp".to_owned(),
            verdict: if has_sent { Verdict::Allowed } else { self.verdict },
            rule: self.approval.get().map_or(&self.rule, |permit| &permit.rule).clone(),
            reason: None,
            remedy: None,
            address: self.dialled.get().map(ToString::to_string),
            bytes_sent: self.totals.sent.load(Relaxed),
            bytes_received: self.totals.received.load(Relaxed),
            open: false,
        }
    }

    pub fn failure_event(&self, error: &ProxyError) -> Connect {
        let (verdict, rule, reason) = error.for_event(self.verdict, self.rule.clone());
        Connect {
            verdict,
            rule,
            reason,
            remedy: self.session.rules().remedy(error, &self.destination, self.port),
            address: None,
            bytes_sent: 0,
            bytes_received: 0,
            ..self.event()
        }
    }
}
