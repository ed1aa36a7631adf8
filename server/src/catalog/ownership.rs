//! Who may replace or delete a policy, a secret or a template.

use crate::{
    error::{Error, Result},
    identity::{authorization::Action, principal::Principal},
    platform::precondition::{ETag, Precondition},
};

/// The policy, secret or template that exists now under a name.
pub struct Existing {
    pub etag: ETag,
    /// The action that a principal must be allowed, to replace or delete the thing.
    pub control: Action,
}

/// Checks the precondition, and that the principal may replace what exists. `subject` is such as "the
/// policy web". The caller holds the lock under which it will write.
pub fn require_replaceable(
    principal: &Principal,
    subject: &str,
    existing: Option<Existing>,
    precondition: &Precondition,
    missing: impl FnOnce() -> Error,
) -> Result<()> {
    precondition.check(subject, existing.as_ref().map(|existing| existing.etag.clone()))?;
    existing.map_or(Ok(()), |existing| principal.require(existing.control, missing))
}
