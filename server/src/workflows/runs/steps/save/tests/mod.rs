//! The save script against real git. Each test plays the agent in a folder, saves, and fetches the bundle
//! into a clone that has only the base, as `paddock pull` does.

mod clones;
mod commits;
mod lfs;

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use super::{SCRIPT, lfs::write_archive, manifest};
use crate::{error::Result, workflows::runs::progress::Note};

const START: &str = "
    git init -qb main origin; cd origin
    echo first >a; git add .; git commit -qm First
    mkdir src; echo base-a >a; echo base-b >b; echo base-c >src/c; echo '*.o' >.gitignore; echo base-kept >kept.o
    git add .; git add -f kept.o; git commit -qm Base; cd ..
    git clone -q origin laptop; git clone -q origin workspace/repo; git -C workspace/repo checkout -qb agent/x";

/// The limits on a save's LFS contents.
const LFS_BYTES: usize = 1000;
const LFS_FILES: usize = 10;

struct Workspace {
    folder: TempDir,
    base: String,
}

struct Saved {
    notes: Vec<Note>,
    work: Option<String>,
    others: Vec<String>,
    lfs_in_result: usize,
}

impl Workspace {
    fn after_setup(setup: &str) -> Self {
        let mut workspace = Self { folder: tempfile::tempdir().unwrap(), base: String::new() };
        let config = "[user]\nname = Agent\nemail = agent@a.test\n[protocol \"file\"]\nallow = always\n[gc]\nauto = 0";
        fs::write(workspace.path(".gitconfig"), config).unwrap();
        workspace.shell(".", START);
        workspace.base = workspace.agent("git rev-parse HEAD");
        workspace.agent(setup);
        fs::rename(workspace.script("record", Stdio::null()).unwrap(), workspace.path("record"))
            .unwrap();
        workspace.base =
            manifest::recorded_base(&fs::read(workspace.path("record")).unwrap()).unwrap();
        workspace
    }

    fn after(work: &str) -> Self {
        let workspace = Self::after_setup("true");
        workspace.agent(work);
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    #[track_caller]
    fn shell(&self, folder: &str, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-ec", script]).current_dir(self.path(folder)).env("HOME", self.path(""));
        let done = bash.env("GIT_EDITOR", "true").stdin(Stdio::null()).output().unwrap();
        assert!(done.status.success(), "{script}\n{}", String::from_utf8_lossy(&done.stderr));
        String::from_utf8_lossy(&done.stdout).trim_end().to_owned()
    }

    #[track_caller]
    fn agent(&self, script: &str) -> String {
        self.shell("workspace/repo", script)
    }

    #[track_caller]
    fn laptop(&self, script: &str) -> String {
        self.shell("laptop", script)
    }

    fn script(&self, mode: &str, input: Stdio) -> Result<PathBuf, String> {
        let scratch = tempfile::tempdir().unwrap();
        let mut bash = Command::new("bash");
        bash.args(["-c", SCRIPT, "save", mode])
            .arg(self.path("workspace/repo"))
            .arg(scratch.path());
        bash.args([&self.base, "agent/x", "1700000000", "The task"]);
        bash.args([LFS_BYTES.to_string(), LFS_FILES.to_string()]).stdin(input);
        let done = bash.stdout(fs::File::create(self.path("output")).unwrap()).output().unwrap();
        done.status
            .success()
            .then(|| self.path("output"))
            .ok_or(String::from_utf8_lossy(&done.stderr).into_owned())
    }

    async fn try_save(&self) -> Result<Saved, String> {
        let output = self.script("save", fs::File::open(self.path("record")).unwrap().into())?;
        let mut manifest = manifest::read(&output).await.unwrap();
        let archive = self.path("lfs.tar");
        let lfs_in_result = write_archive(&output, &mut manifest, &archive).await.unwrap();
        let start = manifest.length + manifest.lfs_bytes();
        let notes = manifest.notes;
        let bundle = fs::read(output).unwrap().split_off(start as usize);
        if bundle.is_empty() {
            return Ok(Saved { notes, work: None, others: Vec::new(), lfs_in_result });
        }
        fs::write(self.path("bundle"), bundle).unwrap();
        let header = manifest::read_header(&self.path("bundle")).await.unwrap();
        self.laptop("git -c fetch.fsckObjects=true fetch -q ../bundle '+refs/paddock/*:refs/*'; git fsck --connectivity-only");
        Ok(Saved {
            notes,
            lfs_in_result,
            work: header.work,
            others: header.others.into_iter().map(|(name, _)| name).collect(),
        })
    }

    async fn save(&self) -> Saved {
        self.try_save().await.unwrap()
    }

    /// What the result changes, as `git diff --name-status` prints it, on one line.
    fn changes(&self) -> String {
        self.laptop("git diff --no-renames --name-status main refs/work | xargs")
    }

    /// The first line of every version of every file that the laptop can reach.
    fn pulled_versions(&self) -> BTreeSet<String> {
        let blobs = "git rev-list --all --objects --filter=object:type=blob --no-object-names | git cat-file --batch";
        self.laptop(blobs).lines().map(String::from).collect()
    }
}

const COMMIT: &str = "echo fixed >a; git commit -qam Fix";

#[tokio::test]
async fn the_evident_result_is_the_work() {
    for (work, changes) in [
        ("echo new >a; rm b; echo x >'new file'; echo x >built.o; chmod +x src/c".to_owned(), "M a D b A new file M src/c"),
        (format!("{COMMIT}; git checkout -q HEAD~1; echo out >test.log"), "M a"),
        (format!("git checkout -qb feature; {COMMIT}; git checkout -q -"), "M a"),
        (format!("git checkout -q --detach; {COMMIT}; git checkout -q agent/x"), "M a"),
        (format!("git checkout -q --detach; {COMMIT}; echo x >new"), "M a A new"),
        (format!("git worktree add -q ../other; cd ../other; {COMMIT}; echo x >new"), "M a A new"),
        (format!("{COMMIT}; git worktree add -q --detach inside main; echo out >inside/log; git add -A"), "M a"),
        (format!("{COMMIT}; git branch backup; git commit -q --amend -m Better; echo more >b"), "M a M b"),
        ("git update-index --assume-unchanged a; git update-index --skip-worktree b; echo x | tee a b".to_owned(), "M a M b"),
        ("echo x >forced.o; git add -f forced.o; echo x >kept.o".to_owned(), "A forced.o M kept.o"),
        ("git sparse-checkout set nothing; echo x >a".to_owned(), "M a"),
        ("rm -r src b; ln -s . src; mkdir b; echo x >b/c".to_owned(), "D b A b/c A src D src/c"),
        ("echo x >a; echo garbage >.git/index; touch .git/index.lock".to_owned(), "M a"),
        ("git init -q lib; cd lib; echo x >f; echo x >f.o; git add f; git commit -qm New".to_owned(), "A lib/f"),
        ("git init -q lib; echo x >lib/f; git -C lib add f; git -C lib commit -qm New; git add -A; git commit -qm Add".to_owned(), "A lib/f"),
        ("rm -rf .git; echo x >a".to_owned(), "M a"),
        ("rm -rf .git; git init -q; echo x >a; git add -A; git commit -qm Again".to_owned(), "M a"),
        ("git reset -q --hard HEAD~1".to_owned(), "D .gitignore M a D b D kept.o D src/c"),
    ] {
        let workspace = Workspace::after(&work);
        let saved = workspace.save().await;
        assert!(saved.notes.iter().all(|note| *note == Note::HistoryLost), "{work}: {:?}", saved.notes);
        assert_eq!(workspace.changes(), changes, "{work}");
    }
}

#[tokio::test]
async fn a_result_in_doubt_is_said_to_be_and_all_of_it_is_saved() {
    let diverge = format!(
        "git checkout -qb other; echo theirs >a; git commit -qam Other; git checkout -q -; {COMMIT}"
    );
    let add_submodule = "git submodule add -q ../../origin sub 2>&1 || git submodule add -q $HOME/origin sub; git commit -qm Add";
    for (work, doubt, versions) in [
        (diverge.clone(), "Candidate(\"branch-other\")", ["fixed", "theirs"]),
        (format!("{diverge}; ! git rebase other"), "Unfinished(\"rebase\")", ["fixed", "theirs"]),
        (format!("{diverge}; ! git merge other"), "Unfinished(\"merge\")", ["fixed", "theirs"]),
        (
            format!("{diverge}; echo dirty >b; ! git rebase --autostash other"),
            "Unfinished",
            ["dirty", "fixed"],
        ),
        (
            "echo one >a; git stash -q; echo two >new; git stash -qu".to_owned(),
            "Stashed",
            ["one", "two"],
        ),
        (
            format!("{add_submodule}; cd sub; {COMMIT}; echo dirty >b"),
            "Elsewhere",
            ["fixed", "dirty"],
        ),
        (
            format!("git clone -q . ../copy; cd ../copy; {COMMIT}; echo dirty >b"),
            "Elsewhere",
            ["fixed", "dirty"],
        ),
        (
            "echo fixed >a; echo new >b; git commit -qa --amend".to_owned(),
            "Unrelated",
            ["fixed", "new"],
        ),
    ] {
        let workspace = Workspace::after(&work);
        let saved = workspace.save().await;
        assert!(format!("{:?}", saved.notes).contains(doubt), "{work}: {:?}", saved.notes);
        let pulled = workspace.pulled_versions();
        assert!(versions.iter().all(|it| pulled.contains(*it)), "{work}: {:?}", saved.others);
        if saved.work.is_some() {
            workspace.laptop("! git grep -q '<<<<<<<' refs/work");
        }
    }
}

#[tokio::test]
async fn what_the_set_up_made_is_left_out_even_if_the_agent_has_committed_it() {
    let setup = "echo TOKEN >.npmrc; echo TOKEN >b; rm src/c; git clone -q $HOME/origin tool; echo x >../cache";
    for work in [
        "echo fixed >a",
        "echo fixed >a; git add -A; git commit -qm Fix",
        "git add -A; git commit -qm Nothing; echo fixed >a",
        "echo fixed >a; rm -rf .git",
    ] {
        let workspace = Workspace::after_setup(setup);
        let untouched = workspace.save().await;
        assert!(
            untouched.work.is_none() && untouched.others.is_empty() && untouched.notes.is_empty(),
            "{:?}",
            untouched.notes
        );
        workspace.agent(work);
        workspace.save().await;
        assert_eq!(workspace.changes(), "M a", "{work}");
        assert!(!workspace.pulled_versions().contains("TOKEN"), "{work}");
        workspace.laptop("! git cat-file --batch-all-objects --batch | grep -aq TOKEN");
    }

    let workspace =
        Workspace::after_setup("echo TOKEN >b; git commit -qam 'Set up'; echo made >new");
    workspace.agent(&format!("{COMMIT}; echo more >>new"));
    assert_eq!(workspace.save().await.notes, [Note::Mixed("new".to_owned())]);
    assert_eq!(workspace.changes(), "M a A new");
    assert_eq!(workspace.laptop("git log --format=%s main..refs/work"), "The task\nFix");

    let workspace = Workspace::after_setup("echo TOKEN >.token; echo other >made");
    workspace.agent("echo .token >>.gitignore; echo rotated >>.token; mv made moved");
    assert_eq!(workspace.save().await.notes, [Note::Mixed("made".to_owned())]);
    assert_eq!(workspace.changes(), "M .gitignore A moved");
}

#[tokio::test]
async fn a_save_changes_nothing_and_gives_the_same_work_the_same_commit() {
    let workspace = Workspace::after(&format!(
        "{COMMIT}; echo one >b; git stash -q; echo two >b; echo x >../notes"
    ));
    let state = || workspace.shell("workspace", "find . -type f -exec sha1sum {} + | sort");
    let before = state();
    let first = workspace.save().await;
    assert_eq!((state(), &first.work), (before, &workspace.save().await.work));
    assert_eq!(
        first.notes,
        [Note::Outside(workspace.path("workspace/notes").display().to_string())]
    );
}

#[tokio::test]
async fn what_cannot_be_saved_is_named_and_costs_nothing_else() {
    let workspace = Workspace::after("echo fixed >a; mkdir .GIT; echo x >.GIT/f; rm b; mkfifo b");
    let notes = format!("{:?}", workspace.save().await.notes);
    assert!(notes.contains("repo/.GIT/f") && notes.contains("repo/b"), "{notes}");
    assert_eq!(workspace.changes(), "M a");

    workspace.agent("echo '[broken' >.git/config");
    assert!(format!("{:?}", workspace.save().await.notes).contains("git cannot open"));
    workspace.shell("workspace", "rm -rf repo; mkdir repo");
    assert!(workspace.try_save().await.err().unwrap().contains("is empty"));
}

/// `$V` is a new text each time, and `$N` a new name. Any of these may fail.
const MOVES: &[&str] = &[
    "echo $V >a",
    "echo $V >b",
    "echo $V >src/c",
    "echo $V >$N",
    "mkdir -p d; echo $V >d/$N",
    "rm -f b",
    "git mv a $N",
    "git add -A",
    "git add -A; echo $V >a",
    "git commit -qm $N",
    "git add -A; git commit -qm $N",
    "echo $V >a; git commit -qam $N",
    "git commit -qa --amend -m $N",
    "git checkout -qb $N",
    "git checkout -q -",
    "git checkout -q agent/x",
    "git checkout -q HEAD~1",
    "git checkout -q --orphan $N",
    "git reset -q --soft HEAD~1",
    "git reset -q --hard",
    "git stash -q",
    "echo $V >$N; git stash -qu",
    "git stash pop -q",
    "git merge -q --autostash @{-1}",
    "git rebase -q --autostash @{-1}",
    "git rebase --abort",
    "git cherry-pick @{-1}",
    "git tag $N",
    "git update-index --assume-unchanged a; echo $V >a",
    "git worktree add -q ../$N",
    "git worktree add -q --detach $N",
    "cd \"$(git worktree list | tail -n 1 | cut -d ' ' -f 1)\"",
    "cd $HOME/workspace/repo",
    "git init -q $N; cd $N; mkdir src; echo $V >a; git add a; git commit -qm $N",
    "git gc -q",
];

/// Every version of a file that a checkout, its index, a branch or a stash holds. Each is one line.
const HELD_VERSIONS: &str = r#"
    find . -name .git -prune -o -type f -exec cat {} +
    find . -name .git -prune | while read -r link; do (
        cd "${link%/.git}"; store=$(git rev-parse --absolute-git-dir)
        git ls-files --stage | awk '$1 != 160000 && $3 == 0 { print $2 }' | git cat-file --batch
        stashes=$(git stash list --format='%H %P'; cat "$store"/rebase-*/autostash "$store/MERGE_AUTOSTASH" 2>/dev/null || true)
        for commit in $(git rev-parse --branches) $(git rev-parse -q --verify HEAD) $stashes; do git grep -h '' "$commit" || true; done
    ) done"#;

#[tokio::test]
async fn whatever_the_agent_does_with_git_every_version_that_it_leaves_is_pulled() {
    let seeds = std::env::var("SAVE_SEEDS").map_or(15, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut random = StdRng::seed_from_u64(seed);
        let moves = (0..random.random_range(5..30)).map(|step| {
            format!("V=version-{step} N=n{step}; {}\n", MOVES[random.random_range(0..MOVES.len())])
        });
        let work = format!("set +e\n{}true", moves.collect::<String>());
        let workspace = Workspace::after(&work);
        let saved = workspace
            .try_save()
            .await
            .unwrap_or_else(|error| panic!("seed {seed}: {error}\n{work}"));
        let pulled = workspace.pulled_versions();
        let held = workspace.shell("workspace", HELD_VERSIONS);
        let lost = BTreeSet::from_iter(
            held.lines().filter(|it| it.starts_with("version-") && !pulled.contains(*it)),
        );
        assert!(lost.is_empty(), "seed {seed} lost {lost:?}, with {:?}:\n{work}", saved.notes);
    }
}
