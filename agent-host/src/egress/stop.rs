//! Why a connection or a request went no further.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop {
    #[error("the policy does not allow it")]
    Denied,
    /// The policy allows the destination, but not what the guest did or where the name leads.
    #[error("{0}")]
    Refused(String),
    /// It was allowed, and did not work.
    #[error("{0}")]
    Failed(String),
    /// The same, after the destination may have got the request.
    #[error("the exchange broke off: {0}")]
    Broken(String),
}
