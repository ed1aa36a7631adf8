//! Disks that outlive sessions.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Mebibytes, Name, VolumeId};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    pub team: String,
    pub size_mib: Mebibytes,
    pub host: String,
    /// The one session that has the volume, until that session is deleted.
    pub session: Option<String>,
    pub created_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    pub name: Name,
    pub size_mib: Mebibytes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AttachVolume {
    pub name: Name,
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VolumeMount {
    pub path: String,
    /// Null for a private copy, which goes with the session.
    pub volume: Option<VolumeId>,
    pub name: String,
    pub size_mib: Mebibytes,
}
