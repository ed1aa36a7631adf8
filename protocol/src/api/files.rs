//! Files in a session. All of this is the guest's own word.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    /// Absolute. Bytes that are not UTF-8 become U+FFFD.
    pub path: String,
    /// For a link that leads somewhere, the kind of its target.
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The owner's name, or else the `uid`. Likewise for `group`.
    pub owner: String,
    pub group: String,
    pub modified_at: DateTime<Utc>,
    /// Set for a symbolic link.
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Folder,
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveFile {
    pub to: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileChange {
    pub change: Change,
    /// Relative to the folder that is watched.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = FileChangeKind)]
pub enum Change {
    /// The first line. Every change after it is reported.
    Watching,
    /// The file was created, or moved here.
    Created,
    Modified,
    /// The file was removed, or moved away.
    Removed,
    /// Changes came too fast, and some were missed.
    Overflow,
}
