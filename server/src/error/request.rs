//! What is wrong with a request itself.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Malformed(String),
    #[error("the body came too slowly")]
    TooSlow,
    #[error("there is no such route. See /v1/openapi.json")]
    NoRoute,
    #[error("{subject} has been removed since you read it, so nothing was done")]
    Removed { subject: String },
    #[error("{subject} has changed since you read it, so nothing was done. Look at it again")]
    Changed { subject: String },
    #[error(
        "{subject} already exists, and was left as it is. Add a different one, or change that one"
    )]
    AlreadyExists { subject: String },
    #[error("unknown parameter {unknown}. This route takes {taken}")]
    UnknownParameter { unknown: String, taken: String },
    #[error("plain HTTP works on loopback only. Use https://")]
    TlsRequired,
    #[error("see /v1/openapi.json for this route's methods")]
    WrongMethod,
    #[error("{what} holds at most {limit} bytes")]
    TooLarge { what: String, limit: String },
    #[error("this Idempotency-Key was used for another request. Use a new one")]
    IdempotencyKeyReused,
}
