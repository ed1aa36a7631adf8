//! The names in a tar, which whoever made the tar has chosen.

use std::path::{Component, Path, PathBuf};

/// `name` as a path below the folder that is being filled. `None` if the name has a `..`.
pub fn relative(name: &Path) -> Option<PathBuf> {
    let has_parent = name.components().any(|part| part == Component::ParentDir);
    let normal = name.components().filter(|part| matches!(part, Component::Normal(_)));
    (!has_parent).then(|| normal.collect())
}
