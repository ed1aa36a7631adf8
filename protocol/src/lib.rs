//! Everything that crosses a wire between Paddock's parts, and the policy language.
//!
//! Nothing here opens a file or a socket, or asks a database. Values are parsed once, on entry,
//! into types that cannot hold a bad value. People's files, and wording for people, are in
//! `paddock_text`.

pub mod api;
pub mod approval;
pub mod copied;
pub mod dockerfile;
pub mod duration;
pub mod event;
pub mod firecracker;
pub mod git_identity;
pub mod guest;
pub mod host_link;
mod ids;
mod image_reference;
mod name;
pub mod policy;
pub mod run;
pub mod secret;
pub mod shortage;
mod size;
pub mod team_ranges;
pub mod template;
pub mod text;

pub use ids::*;
pub use image_reference::{ImageReference, ImageReferenceError};
pub use name::{Name, NameError};
pub use size::{DiskRate, Mebibytes, Resources, SizeError};

/// Carries W3C trace context, in the API and on the host link.
pub const TRACE_HEADER: &str = "traceparent";

/// Implements serde for a type through its `FromStr` and `Display`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// The same cases on every run, so that a red build is never bad luck.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
