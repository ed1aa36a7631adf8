//! Makes the programs in a guest trust the CAs that its host names, whatever the image holds.
//!
//! | Programs that read | Get the CAs from | When |
//! |---|---|---|
//! | The system's bundle, or a variable | [`system`] | The guest is given its identity |
//! | A JDK's keystore, or NSS's database | [`exec_hook`] | Java or Chromium is about to start |
//! | A container's own files | [`containers`] | The container or build step starts |
//!
//! [`stores`] has the formats of those files.

mod authorities;
pub mod containers;
pub mod exec_hook;
pub mod retrofit;
mod stores;
mod system;

use anyhow::Result;

pub use self::system::variables;

/// Writes the settings that do not depend on which CAs there are. Services need them at boot.
pub fn configure() -> Result<()> {
    system::configure().and(containers::wrap_runtimes())
}

/// Trusts the certificates in `pem`, in place of those that were installed before. Safe to repeat.
pub fn install(pem: &str) -> Result<()> {
    system::install(pem).and(configure())
}
