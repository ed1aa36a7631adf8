//! Failures of what the server stands on: the database, the disk, the object store and leases.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PlatformError {
    #[error("the server failed. Its log has the cause")]
    Internal,
    /// The connection may have been lost just after a commit.
    #[error(
        "the database is away, and any change that was asked for may or may not have been made. Try again"
    )]
    DatabaseAway,
    #[error("the server's disk is full. Ask an admin to make room")]
    DiskFull,
    #[error("it is not in the object store")]
    ObjectNotFound,
    #[error("the database is away")]
    NotReady,
    #[error("another server has taken over this work")]
    LeaseLost,
    #[error("{key} in the object store is damaged: {error}")]
    ObjectDamaged { key: String, error: String },
    #[error("the object store is away or full. The server's log has the cause")]
    StoreUnavailable,
}
