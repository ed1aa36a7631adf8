//! The commit of what the agent left uncommitted.

use super::{Note, Workspace};

#[tokio::test]
async fn hooks_that_the_last_commit_passes_by_are_named() {
    let hook = "hook() { mkdir -p ${1%/*}; printf '#!/bin/sh\\nexit 1' >$1; chmod +x $1; }";
    let husky = "git config core.hooksPath .husky/_; for name in pre-commit commit-msg; do hook .husky/_/$name; done";
    for (setup, work, hooks) in [
        (
            "hook .git/hooks/pre-commit; hook .git/hooks/commit-msg",
            "",
            &["pre-commit", "commit-msg"][..],
        ),
        ("hook ci/pre-commit; git config core.hooksPath ci", "", &["pre-commit"]),
        (&format!("{husky}; echo false >.husky/commit-msg"), "", &["commit-msg"]),
        ("hook .git/hooks/pre-commit", "git commit -qnam Fix", &[]),
        ("hook .git/hooks/pre-commit; git config core.hooksPath /dev/null", "", &[]),
        ("hook .git/hooks/post-commit; echo false >.git/hooks/pre-commit", "", &[]),
    ] {
        let workspace = Workspace::after_setup(&format!("{hook}; {setup}"));
        workspace.agent(&format!("echo fixed >a; {work}"));
        let expected = Vec::from_iter(hooks.iter().map(|name| Note::HookSkipped(name.to_string())));
        assert_eq!(workspace.save().await.notes, expected, "{setup}");
        assert_eq!(workspace.changes(), "M a", "{setup}");
    }
}

#[tokio::test]
async fn the_last_commit_has_the_identity_that_the_agent_chose() {
    let workspace = Workspace::after(
        "echo fixed >a; git config user.name 'The <Agent>'; git config user.email own@a.test",
    );
    workspace.save().await;
    let commit = workspace.laptop("git log -1 --format='%an %ae, %cn: %s' refs/work");
    assert_eq!(commit, "The Agent own@a.test, The Agent: The task");
}
