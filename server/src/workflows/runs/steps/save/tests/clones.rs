//! Saving from a partial clone, and from a repository that was empty.

use std::{fs, process::Stdio};

use paddock_protocol::run::saved::{EMPTY_BASE, EMPTY_BASE_TEXT};

use super::{COMMIT, Workspace};

impl Workspace {
    /// `script` makes the run's repository, and the laptop's, anew.
    fn cloned_by(script: &str) -> Self {
        let mut workspace = Self::after_setup("true");
        workspace.shell(".", &format!("rm -rf workspace/repo laptop\n{script}"));
        workspace.base = workspace.agent("git rev-parse HEAD");
        let record = workspace.script("record", Stdio::null()).unwrap();
        fs::rename(record, workspace.path("record")).unwrap();
        workspace
    }
}

#[tokio::test]
async fn a_partial_clone_saves_the_merge_of_a_branch_whose_old_files_it_lacks() {
    let workspace = Workspace::cloned_by(
        "cd origin; git config uploadpack.allowFilter true; git checkout -qb feature
         for text in draft final; do echo $text >b; git commit -qam $text; done; git checkout -q main; cd
         git clone -q origin laptop; git clone -q --filter=blob:none file://$HOME/origin workspace/repo
         git -C workspace/repo checkout -qb agent/x",
    );
    let work =
        workspace.agent(&format!("{COMMIT}; git merge -q origin/feature >&2; git rev-parse HEAD"));
    workspace.agent("git rev-list --objects --missing=print HEAD ^main | grep -q '^?'");
    let saved = workspace.save().await;
    assert_eq!((saved.work, saved.notes), (Some(work), Vec::new()));
    assert_eq!(workspace.changes(), "M a M b");
}

#[tokio::test]
async fn work_on_an_empty_repository_can_be_pulled_into_an_empty_checkout() {
    for work in ["git add new; git commit -qm New", "rm -rf .git"] {
        let workspace = Workspace::cloned_by(&format!(
            "git init -q laptop; git init -qb agent/x workspace/repo; cd workspace/repo; git mktree
             git reset -q $(printf %s '{EMPTY_BASE_TEXT}' | git hash-object -w -t commit --stdin)"
        ));
        workspace.agent(&format!("echo x >new; {work}"));
        workspace.save().await;
        let pulled = workspace.laptop("git rev-parse refs/work~; git show refs/work:new");
        assert_eq!(pulled, format!("{EMPTY_BASE}\nx"), "{work}");
    }
}
