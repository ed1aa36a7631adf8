//! Why a connection or a request went no further.

use paddock_protocol::policy::{Denial, Rule, Verdict};

#[derive(Clone, Debug, thiserror::Error)]
pub enum ProxyError {
    #[error("{0}")]
    Denied(Denial),
    /// The policy allows the destination, but not what the guest did or where the name leads.
    #[error("{0}")]
    Refused(String),
    /// The client would not take the proxy's certificate.
    #[error("the client {0}, so it may not trust Paddock's CA, or may pin a certificate")]
    Distrusted(String),
    /// The connection or request was allowed, and did not work.
    #[error("{0}")]
    Failed(String),
    /// A failure where the client's own TLS might work, with its own CA or its own certificate.
    #[error("its TLS failed: {0}")]
    Tls(String),
    /// A failure after the destination may have got the request.
    #[error("the exchange broke off: {0}")]
    Broken(String),
}

impl From<Denial> for ProxyError {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl ProxyError {
    pub fn no_room_to_record() -> Self {
        Self::Refused("the host has no room to record it".to_owned())
    }

    pub fn out_of_memory() -> Self {
        Self::Failed(
            "it was cut, since the proxy was short of memory and this session held the most"
                .to_owned(),
        )
    }

    pub fn cut_by_policy() -> Self {
        Self::Refused("it was cut by a change of policy".to_owned())
    }

    /// Whether Paddock was the cause, and not the network or the destination.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Denied(_) | Self::Refused(_) | Self::Distrusted(_) => true,
            Self::Failed(_) | Self::Tls(_) | Self::Broken(_) => false,
        }
    }

    /// The event's verdict, rule and reason, given the verdict and the rule from before the error.
    pub fn for_event(
        &self,
        verdict: Verdict,
        rule: Option<String>,
    ) -> (Verdict, Option<String>, Option<String>) {
        match self {
            Self::Denied(denial) => {
                (Verdict::Denied, denial.rule().map(Rule::to_string), denial.reason())
            }
            _ if self.is_refusal() => (Verdict::Denied, None, Some(self.to_string())),
            _ => (verdict, rule, Some(self.to_string())),
        }
    }
}
