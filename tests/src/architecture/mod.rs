//! Rules for the structure of the workspace's source, which the compiler does not keep.
//!
//! [`source`] parses the files and arranges them in modules, and [`references`] works out which
//! module uses which. Each other module is one rule, with the test that applies it.

mod bindings;
mod cycles;
mod references;
mod server;
mod source;

use std::path::Path;

/// Whether the rules apply yet to the crate that holds `path`.
fn is_covered(path: &Path) -> bool {
    let list = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/architecture/not_yet_covered");
    path.iter().next().is_some_and(|folder| !list.join(folder).exists())
}

/// Fails with every violation of `rule`, so that one run shows all that must be mended.
#[track_caller]
fn assert_none(rule: &str, violations: impl IntoIterator<Item = impl ToString>) {
    let violations: Vec<String> = violations.into_iter().map(|it| it.to_string()).collect();
    assert!(violations.is_empty(), "{rule}:\n{}\n", violations.join("\n"));
}
