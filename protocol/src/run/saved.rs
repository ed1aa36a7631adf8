//! The refs in a run's bundle, and the branches that `paddock pull` makes of them.

/// The run's result.
pub const WORK_REF: &str = "refs/paddock/work";
/// Whatever else the workspace held has a name under this.
pub const OTHER_REFS: &str = "refs/paddock/other/";
/// The name of the checkout's index, when that has a version of a file that is nowhere else.
pub const STAGED: &str = "staged";

/// The commit that stands in for the base of an empty repository. It is the same for every run, so that
/// two runs on one empty repository share a history.
pub const EMPTY_BASE: &str = "dccd6fd5d7fac3d3c79eb4910e55455dedfa7f30";
/// The content of [`EMPTY_BASE`], for `git hash-object`.
pub const EMPTY_BASE_TEXT: &str = "tree 4b825dc642cb6eb9a060e54bf8d69288fbee4904
author Paddock run <run@paddock.invalid> 946684800 +0000
committer Paddock run <run@paddock.invalid> 946684800 +0000

Start the repository
";

/// A run's name has no dot, so this is never another run's branch.
pub fn other_branch(run_branch: &str, name: &str) -> String {
    format!("{run_branch}.saved/{name}")
}

/// A guest chooses these names, and they become part of a branch's.
pub fn is_other_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
