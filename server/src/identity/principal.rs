//! Paddock itself, as an owner.

use paddock_protocol::UserId;
use uuid::Uuid;

/// The owner of what Paddock makes for itself. A migration adds its row.
pub const SYSTEM: UserId = UserId(Uuid::from_u128(1));
