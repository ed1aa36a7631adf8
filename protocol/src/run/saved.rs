//! The refs in a run's bundle, and the branches that `paddock pull` makes of them.

/// The run's result.
pub const WORK_REF: &str = "refs/paddock/work";
/// Whatever else the workspace held has a name under this.
pub const OTHER_REFS: &str = "refs/paddock/other/";
/// The name of the checkout's index, when that has a version of a file that is nowhere else.
pub const STAGED: &str = "staged";

/// A run's name has no dot, so this is never another run's branch.
pub fn other_branch(run_branch: &str, name: &str) -> String {
    format!("{run_branch}.saved/{name}")
}

/// A guest chooses these names, and they become part of a branch's.
pub fn is_other_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
