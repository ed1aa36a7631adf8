//! Errors about requests that wait for a person.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ApprovalError {
    #[error("there is no approval {reference}. `paddock approvals` lists those that wait")]
    NotFound { reference: String },
    #[error("that request is already {outcome}")]
    Settled { outcome: String },
    #[error("the request cannot be approved any more: {denial}")]
    AboveCeiling { denial: String },
    #[error("the request cannot be approved any more: {denial}")]
    Denied { denial: String },
    #[error(
        "no rule of the session can allow this for good, since the team's ceiling asks or the request has a \
         wildcard in it. Approve it without `--always`"
    )]
    NoStandingRule,
    #[error(
        "{session} holds this token, so the session itself could be asking. Use the dashboard, or another token"
    )]
    SessionsToken { session: String },
}
