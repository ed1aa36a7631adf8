//! LFS files, against real Git LFS.

use std::fs;

use super::{LFS_BYTES, LFS_FILES, Note, Workspace, manifest, write_archive};

/// The base has `old.bin` and `kept.bin` in LFS, and `raw.bin` from before the repository used LFS.
const USE_LFS: &str = "
    git lfs install --skip-repo; cd $HOME/origin
    echo raw >raw.bin; git add .; git commit -qm Raw
    git lfs track '*.bin'; echo old >old.bin; echo kept >kept.bin; git add .gitattributes old.bin kept.bin; git commit -qm Lfs
    git -C ../laptop pull -q; cd ../workspace/repo; git pull -q origin main";

fn after(setup: &str, work: &str) -> Workspace {
    let workspace = Workspace::after_setup(&format!("{USE_LFS}; {setup}"));
    workspace.agent(work);
    workspace
}

impl Workspace {
    /// The first lines of the archive's files, in order.
    fn lfs_contents(&self) -> String {
        self.shell(".", "tar -xOf lfs.tar | xargs")
    }
}

#[tokio::test]
async fn new_and_changed_lfs_files_are_saved_as_git_lfs_would_commit_them() {
    let workspace = after("echo made >made.bin", "true");
    assert_eq!(workspace.save().await.work, None);

    workspace.agent(
        "echo stashed >old.bin; git stash -q -- old.bin; echo first >old.bin; git commit -qm First old.bin
         echo second >old.bin; chmod +x kept.bin; echo odd >$'-new\\nline\\\\.bin'; : >empty.bin
         git lfs track '*.psd'; echo drawing >a.psd; git show HEAD:kept.bin >pointer.bin",
    );
    let state = || workspace.shell("workspace", "find . -type f -exec sha1sum {} + | sort");
    let before = state();
    let saved = workspace.save().await;
    assert_eq!((state(), &saved.notes[..]), (before, &[][..]));
    assert_eq!(workspace.lfs_contents(), "odd drawing second first stashed");
    assert_eq!(saved.lfs_in_result, 4);

    let own_tree = workspace.agent("rm made.bin; git add -A -- . ':!raw.bin'; git write-tree");
    assert_eq!(workspace.laptop("git rev-parse 'refs/work^{tree}'"), own_tree);
    let check_out =
        "tar -xf ../lfs.tar -C .git/lfs/objects; git checkout -qf refs/work; cat old.bin a.psd";
    assert_eq!(workspace.laptop(check_out), "second\ndrawing");
}

#[tokio::test]
async fn lfs_contents_that_are_too_large_too_many_or_lost_are_named() {
    let large = format!("head -c {} /dev/urandom", LFS_BYTES + 1);
    let workspace = after(
        "true",
        &format!(
            "{large} >committed.bin; echo lost >lost.bin; git add committed.bin lost.bin; git commit -qm Add
             git rm -q lost.bin; rm $(grep -rlx lost .git/lfs/objects); {large} >old.bin; echo small >small.bin
             git show HEAD:lost.bin | tr 0-8 1-9 | sed 's/v2/v1/; s/sha367/sha256/' >sample.txt"
        ),
    );
    let notes = workspace.save().await.notes;
    let unsaved = [
        workspace.path("workspace/repo/old.bin").display().to_string(),
        "the LFS contents of committed.bin".to_owned(),
        "the LFS contents of lost.bin".to_owned(),
    ];
    assert_eq!(notes, unsaved.map(Note::Unsaved));
    assert_eq!(workspace.lfs_contents(), "small");
    assert_eq!(workspace.changes(), "A committed.bin A sample.txt A small.bin");

    let workspace =
        after("true", &format!("for n in $(seq 0 {LFS_FILES}); do echo $n >$n.bin; done"));
    let saved = workspace.save().await;
    assert_eq!((saved.lfs_in_result, saved.notes.len()), (LFS_FILES, 1));
}

#[tokio::test]
async fn contents_that_do_not_match_their_name_and_sizes_over_the_limit_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("output");
    let oid = "0".repeat(64);
    fs::write(&output, format!("lfs result {oid} 4 a b.bin\0\0text")).unwrap();
    let mut read = manifest::read(&output).await.unwrap();
    assert_eq!(write_archive(&output, &mut read, &folder.path().join("tar")).await.unwrap(), 0);
    assert_eq!(read.notes, [Note::Unsaved("the LFS contents of a b.bin".to_owned())]);

    for notes in [
        format!("lfs result {oid} {} a\0", manifest::MAX_LFS_BYTES / 2 + 1).repeat(2),
        format!("lfs result {oid} 1 a\0").repeat(manifest::MAX_LFS_FILES + 1),
        "lfs result ../../a 1 a\0".to_owned(),
    ] {
        fs::write(&output, notes + "\0").unwrap();
        assert!(manifest::read(&output).await.is_err());
    }
}
