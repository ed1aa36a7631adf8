//! Programs that the agent brings, so that they work in any image. Each runs as a process of the
//! user who is named, and explains a failure on its standard error.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tool {
    /// Applies the image layer on its input to the root filesystem.
    ApplyLayer {
        compression: LayerCompression,
    },
    /// Gives a freshly unpacked image the user `agent` and its workspace, and keeps the image's
    /// configuration. That is on the input, unless it came with the files.
    AdoptImage,
    /// Installs [`BUILDAH_SCRIPT`] on an empty disk, and runs one of that script's functions.
    Buildah {
        arguments: Vec<String>,
    },
    /// Makes `/workspace` the property of a step's user.
    GiveWorkspace {
        user: String,
    },
    /// The last step of a template.
    Configure(TemplateSettings),
    /// Unpacks the tar on its input into a folder. Each file is replaced only when it is whole.
    Unpack {
        path: String,
    },
    /// Prints a tar of what is in a folder.
    Pack {
        path: String,
    },
    Read {
        path: String,
    },
    /// Replaces a file with its input, but only if the input ends with `seal`. An upload that
    /// breaks off looks like any other end of input.
    Write {
        path: String,
        mode: Option<u32>,
        /// An older agent skips this, and the file gets the present time.
        modified_at: Option<DateTime<Utc>>,
        seal: [u8; 16],
    },
    /// Prints a `FileInfo`.
    Stat {
        path: String,
    },
    /// Prints a `Page` of `FileInfo`.
    List {
        path: String,
        after: Option<String>,
        limit: usize,
    },
    MakeFolder {
        path: String,
    },
    Move {
        from: String,
        to: String,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    /// Prints the bytes that are used on the root disk, and those of the page cache.
    Usage,
    /// Answers the requests of `paddock sync` for a folder, until its input ends.
    Sync {
        path: String,
    },
    /// Prints a `FileChange` a line, until its input ends.
    Watch {
        path: String,
        recursive: bool,
    },
}

/// Where [`Tool::Buildah`] puts its script.
pub const BUILDAH_SCRIPT: &str = "/build/buildah.sh";

/// Whatever is `None` stays as the image or the parent template has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TemplateSettings {
    pub systemd: Option<bool>,
    /// For login shells, whose profile would otherwise replace `PATH`.
    pub path: Option<String>,
    pub sensitive_paths: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

/// How a layer's tar is compressed, as its image declares.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerCompression {
    None,
    Gzip,
    Zstd,
}

/// The exit statuses by which a tool says what kind of failure it had.
pub mod tool_status {
    pub const OTHER: u8 = 1;
    pub const NOT_FOUND: u8 = 2;
    pub const DENIED: u8 = 3;
    pub const NO_SPACE: u8 = 4;
}
