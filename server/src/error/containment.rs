//! Errors about quarantines and blocks.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ContainmentError {
    #[error("{notice}. `paddock quarantine ls` says who can lift the quarantine")]
    Quarantined { notice: String },
    #[error(
        "{name} is an investigator's copy. Such a copy gets no network, and is not copied further"
    )]
    Evidence { name: String },
    #[error(
        "{subject} has no quarantine of its own. `paddock quarantine ls` lists those that exist"
    )]
    NoQuarantine { subject: String },
    #[error("{name} is not in quarantine. `paddock fork` and `paddock rescue` copy such a session")]
    NotQuarantined { name: String },
    #[error("{notice}. Only {who} may do that")]
    Outranked { notice: String, who: &'static str },
    #[error("a quarantine of your own sessions must be lifted by someone else")]
    OwnQuarantine,
    #[error("{0}")]
    HostsAway(String),
    #[error("{0}")]
    Unconfirmed(String),
    #[error("{rule} is not blocked. `paddock block ls` lists what is")]
    NoBlock { rule: String },
}

impl ContainmentError {
    /// Refuses with a quarantine's notice, if there is one.
    pub fn unless_free(notice: Option<&str>) -> super::Result<()> {
        notice.map_or(Ok(()), |notice| Err(Self::Quarantined { notice: notice.to_owned() }.into()))
    }
}
