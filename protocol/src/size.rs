//! Amounts of CPU, memory and disk.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::text::quoted;

/// A size in MiB. People write `512M` or `4G`; JSON carries the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, utoipa::ToSchema)]
pub struct Mebibytes(pub u32);

#[derive(Debug, thiserror::Error)]
#[error("{0} is not a size. Write a number and a unit, such as 512M, 4G or 1T")]
pub struct SizeError(String);

impl Mebibytes {
    pub const fn gib(count: u32) -> Self {
        Self(count * 1024)
    }

    pub fn from_bytes(bytes: u64) -> Self {
        Self(u32::try_from(bytes >> 20).unwrap_or(u32::MAX))
    }

    pub fn bytes(self) -> u64 {
        u64::from(self.0) << 20
    }
}

impl FromStr for Mebibytes {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let invalid = || SizeError(quoted(text));
        let lower = text.trim().to_ascii_lowercase();
        let unit_at = lower.find(|c: char| !c.is_ascii_digit() && c != '.').ok_or_else(invalid)?;
        let (number, unit) = lower.split_at(unit_at);
        let scale = match unit.trim() {
            "m" | "mb" | "mi" | "mib" => 1.0,
            "g" | "gb" | "gi" | "gib" => 1024.0,
            "t" | "tb" | "ti" | "tib" => 1024.0 * 1024.0,
            _ => return Err(invalid()),
        };
        let mebibytes = number.parse::<f64>().map_err(|_| invalid())? * scale;
        u32::try_from(mebibytes.round() as u64).map(Self).map_err(|_| invalid())
    }
}

impl fmt::Display for Mebibytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            size if size > 0 && size % 1024 == 0 => write!(f, "{}G", size / 1024),
            size => write!(f, "{size}M"),
        }
    }
}

impl<'de> Deserialize<'de> for Mebibytes {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a number of MiB, or a size such as \"4G\"")]
        enum Written {
            Number(u32),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Number(size) => Ok(Self(size)),
            Written::Text(text) => text.parse().map_err(serde::de::Error::custom),
        }
    }
}

/// How fast a VM may use each of its disks. Its host has limits of its own, and the lower limit
/// holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DiskRate {
    pub mib_per_second: Option<Mebibytes>,
    pub operations_per_second: Option<u32>,
}

/// The size of a session, or the room on a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Resources {
    pub cpus: u32,
    #[serde(rename = "memory_mib", alias = "memory")]
    pub memory: Mebibytes,
    #[serde(rename = "disk_mib", alias = "disk")]
    pub disk: Mebibytes,
}

impl Resources {
    pub const SMALLEST: Self = Self { cpus: 1, memory: Mebibytes(256), disk: Mebibytes::gib(1) };
    pub const LARGEST: Self =
        Self { cpus: 32, memory: Mebibytes::gib(1024), disk: Mebibytes::gib(8192) };

    /// Says why no VM can have this size.
    pub fn check(&self) -> Result<(), String> {
        fn within<T: Ord + fmt::Display>(
            what: &str,
            got: T,
            low: T,
            high: T,
        ) -> Result<(), String> {
            if got < low || got > high {
                return Err(format!("{what} cannot be {got}. Choose from {low} to {high}"));
            }
            Ok(())
        }
        let low = Self::SMALLEST;
        let high = Self::LARGEST;
        within("cpus", self.cpus, low.cpus, high.cpus)?;
        within("memory", self.memory, low.memory, high.memory)?;
        within("disk", self.disk, low.disk, high.disk)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} CPU, {} memory, {} disk", self.cpus, self.memory, self.disk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, size) in [("512M", 512), ("4g", 4096), (" 1.5 GiB ", 1536), ("1T", 1 << 20)] {
            assert_eq!(text.parse::<Mebibytes>().unwrap(), Mebibytes(size), "{text}");
        }
    }

    #[test]
    fn a_bare_number_is_ambiguous_and_refused() {
        for text in ["4", "", "G", "-1G", "4X", "1,5G", "99999999T"] {
            assert!(text.parse::<Mebibytes>().is_err(), "{text}");
        }
    }
}
