//! Firecracker's releases: which one Paddock pins, and what differs between them.

use std::{fmt, str::FromStr};

/// An official release, whose archive is checked by its hash.
#[derive(Clone, Copy)]
pub struct Release {
    pub version: Version,
    pub archive_sha256: &'static str,
}

pub const PINNED: Release = Release {
    version: Version::new(1, 18, 0),
    archive_sha256: "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd",
};

/// Every release that Paddock has ever pinned. Saved memory opens only in the release that saved it, so
/// no entry may go.
pub const EVER_PINNED: [Release; 2] = [
    PINNED,
    Release {
        version: Version::new(1, 16, 2),
        archive_sha256: "32e3cdcd4081f91fe2b024a266f57dcb3b4e5fec5033e0cb22467ad7f7820bda",
    },
];

impl Release {
    pub fn archive_name(self) -> String {
        format!("firecracker-v{}-x86_64.tgz", self.version)
    }

    pub fn archive_url(self) -> String {
        let releases = "https://github.com/firecracker-microvm/firecracker/releases";
        format!("{releases}/download/v{}/{}", self.version, self.archive_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    numbers: [u32; 3],
    /// A build of upstream's main branch, such as 1.17.0-dev, comes before the release that it is named for.
    is_release: bool,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { numbers: [major, minor, patch], is_release: true }
    }

    /// Whether a real host runs this version. Before 1.15, diffs of guests above 3 GiB are corrupt.
    pub fn is_accepted(self) -> bool {
        self.numbers >= [1, 15, 0]
    }

    /// Whether a resume with no snapshot before it leaves the guest unreachable.
    pub fn loses_vsock_on_resume(self) -> bool {
        matches!(self.numbers, [1, 16, 0 | 1])
    }

    pub fn has_free_page_reporting(self) -> bool {
        self >= Self::new(1, 14, 0)
    }

    pub fn has_discard(self) -> bool {
        self >= Self::new(1, 17, 0)
    }

    /// Whether a snapshot is loaded with `track_dirty_pages`, and not `enable_diff_snapshots`.
    pub fn loads_with_track_dirty_pages(self) -> bool {
        self >= Self::new(1, 13, 0)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("that is not a version of Firecracker")]
pub struct VersionError;

impl FromStr for Version {
    type Err = VersionError;

    fn from_str(text: &str) -> Result<Self, VersionError> {
        let numbers = text.split(['-', '+']).next().unwrap_or_default().split('.');
        let numbers: Option<Vec<u32>> = numbers.map(|number| number.parse().ok()).collect();
        let numbers = numbers.and_then(|all| all.try_into().ok()).ok_or(VersionError)?;
        Ok(Self { numbers, is_release: !text.contains("-dev") })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(f, "{major}.{minor}.{patch}{}", if self.is_release { "" } else { "-dev" })
    }
}

crate::serde_as_text!(Version);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_has_its_own_features_and_faults() {
        for (text, is_accepted, loses_vsock, has_discard) in [
            ("1.9.0", false, false, false),
            ("1.12.1", false, false, false),
            ("1.15.0", true, false, false),
            ("1.16.0", true, true, false),
            ("1.16.1", true, true, false),
            ("1.16.2", true, false, false),
            ("1.17.0-dev", true, false, false),
            ("1.17.0", true, false, true),
            ("2.0.0", true, false, true),
        ] {
            let version: Version = text.parse().unwrap();
            assert_eq!(version.to_string(), text);
            let found =
                (version.is_accepted(), version.loses_vsock_on_resume(), version.has_discard());
            assert_eq!(found, (is_accepted, loses_vsock, has_discard), "{text}");
        }
        assert!("1.16".parse::<Version>().is_err());
    }
}
