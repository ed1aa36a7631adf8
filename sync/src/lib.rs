//! Keeps a folder on a laptop in step with its copy in a session.
//!
//! Each side describes its files as a [`tree`]. The laptop merges the two trees against the last
//! one that they agreed on, and decides everything. The guest only lists, reads and writes as it is
//! asked, and its answers are a stranger's.
//!
//! | Layer | Modules |
//! |---|---|
//! | The two sides | [`laptop`], `guest` |
//! | What both sides do | `scan`, `folder`, `wire` |
//! | Pure functions | `merge`, `ignore` |
//! | Values | [`tree`], [`path`] |
//!
//! Git does none of the carrying. Its filters would change contents, it keeps its objects in `.git`,
//! and a folder need not be a checkout.

mod folder;
#[cfg(target_os = "linux")]
pub mod guest;
mod ignore;
pub mod laptop;
mod merge;
pub mod path;
mod scan;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
pub mod tree;
mod wire;
