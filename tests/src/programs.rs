//! Where Cargo has put the programs under test.

use std::path::PathBuf;

/// The folder that holds `paddock`. Tests and examples are one folder further down.
pub fn programs() -> PathBuf {
    let this = std::env::current_exe().unwrap_or_default();
    this.ancestors().nth(2).unwrap_or(&this).to_owned()
}
