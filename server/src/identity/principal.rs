//! Who does something: a person, or Paddock itself.

use paddock_protocol::{UserId, api::User};
use uuid::Uuid;

use super::authorization::{self, Action};
use crate::error::{Error, Result};

/// The owner of what Paddock makes for itself. A migration adds this user's row.
pub const SYSTEM: UserId = UserId(Uuid::from_u128(1));
/// The system's name in the trail. No user can have this name.
pub const SYSTEM_NAME: &str = "(paddock)";

#[derive(Clone)]
pub enum Principal {
    Person(User),
    /// Paddock at work for `owner`, who may have left the team since. What the system makes belongs to `owner`.
    System {
        owner: UserId,
    },
}

impl Principal {
    /// The actor that the trail shows.
    pub fn name(&self) -> &str {
        match self {
            Self::Person(user) => &user.name,
            Self::System { .. } => SYSTEM_NAME,
        }
    }

    pub fn owner(&self) -> UserId {
        match self {
            Self::Person(user) => user.id,
            Self::System { owner } => *owner,
        }
    }

    pub fn require(&self, action: Action, missing: impl FnOnce() -> Error) -> Result<()> {
        match self {
            Self::Person(user) => authorization::require(user, action, missing),
            Self::System { .. } => Ok(()),
        }
    }
}
