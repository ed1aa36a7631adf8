//! Git in a check's VM. Until something is checked out, the agent's hooks and attributes have no say.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures_util::stream;
use paddock_protocol::{
    SessionId,
    api::Diffstat,
    guest::Process,
    run::saved::{EMPTY_BASE, WORK_REF},
};
use tempfile::TempPath;

use crate::{
    error::{Error, Result, RunError},
    platform::{app::App, objects},
    workflows::{
        runs::{
            protected::{self, Change, Entry, Restoration, Rules},
            run::{REPO, StoredRun},
            steps::{
                guest::{Guest, MAX_ANSWER_BYTES, input},
                save::{MAX_BUNDLE_BYTES, MAX_DIFF_BYTES, commit_id},
            },
        },
        shell::script,
    },
};

const MAX_ANCESTORS: usize = 200;

/// A larger file is not read for its tests, nor is a file that would make the answer too long.
const MAX_READ_BYTES: usize = 2 << 20;

/// A script that removes the paths on its input, and the folders that the removal leaves empty.
const REMOVE: &str = r#"/run/paddock/toolbox/usr/bin/busybox xargs -0 -r sh -c '
    for path; do rm -rf -- "$path"; rmdir -p -- "${path%/*}" 2>/dev/null || true; done' remove"#;

pub struct Repository<'a> {
    app: &'a App,
    run: &'a StoredRun,
    guest: Guest<'a>,
    /// The commit that the checker's snapshot has.
    pub base: &'a str,
    /// The commit from which the work's changes are counted: `base`, or a later one of the base branch.
    pub merge_base: String,
}

impl<'a> Repository<'a> {
    /// Fetches the run's result, unless the checker has the result already.
    pub async fn with_work(
        app: &'a Arc<App>,
        run: &'a StoredRun,
        checker: SessionId,
    ) -> Result<Self> {
        let guest = Guest::new(app, run, checker);
        let save = run.progress.save.as_ref();
        let saved = save.and_then(|save| save.object.as_ref().zip(save.commit.as_ref()));
        let (object, commit) = saved.ok_or_else(|| Error::internal("the run has no result"))?;
        if !run.attempt.is_helper_clean {
            let fetch = git(
                r#"cat >.git/work.bundle; git fetch --quiet --no-tags --no-recurse-submodules .git/work.bundle "+$1:$1"
                   rm .git/work.bundle; test "$(git rev-parse "$1")" = "$2" "#,
                &[WORK_REF, commit],
            );
            guest.text(fetch, app.objects.read(&objects::of_run(run.id, object)).await?).await?;
        }
        let base = run.progress.base_commit.as_deref().unwrap_or_default();
        let merge_base = run.progress.current_inspection().and_then(|it| it.merge_base.clone());
        Ok(Self { app, run, guest, base, merge_base: merge_base.unwrap_or(base.to_owned()) })
    }

    pub async fn ask(&self, line: &str, arguments: &[&str]) -> Result<Vec<u8>> {
        self.guest.bytes(git(line, arguments), stream::empty()).await
    }

    pub async fn diffstat(&self, commit: &str) -> Result<Diffstat> {
        let mut stat = Diffstat::default();
        for entry in fields(
            &self
                .ask(
                    r#"git diff-tree -r --ignore-submodules=none --numstat -z "$@""#,
                    &[&self.merge_base, commit],
                )
                .await?,
        ) {
            let entry = String::from_utf8_lossy(entry);
            // A binary file has dashes for its counts.
            let mut counts =
                entry.split('\t').map(|digits| u64::from(digits.parse::<u32>().unwrap_or(0)));
            stat.files += 1;
            stat.insertions += counts.next().unwrap_or(0);
            stat.deletions += counts.next().unwrap_or(0);
        }
        Ok(stat)
    }

    /// The newest commits of the result, and the tip of its shared branch if the result descends from that.
    pub async fn ancestors(&self, commit: &str) -> Result<Vec<String>> {
        let list = r#"git rev-list --max-count="$4" "$1" "^$2"
            if [ -n "$3" ] && git rev-list "$1" | grep -qx "$3"; then echo "$3"; fi"#;
        let tip = self.run.progress.publication.shared_tip.as_deref().unwrap_or_default();
        let ids = self.ask(list, &[commit, self.base, tip, &MAX_ANCESTORS.to_string()]).await?;
        String::from_utf8_lossy(&ids).lines().take(MAX_ANCESTORS + 1).map(commit_id).collect()
    }

    pub async fn tree(&self, commit: &str) -> Result<String> {
        let id = self.ask(r#"git rev-parse "$1^{tree}""#, &[commit]).await?;
        commit_id(String::from_utf8_lossy(&id).trim())
    }

    pub async fn diff(&self, commit: &str) -> Result<TempPath> {
        let diff = git(
            r#"git diff-tree -r --ignore-submodules=none --patch --binary -M "$@""#,
            &[&self.merge_base, commit],
        );
        self.app
            .objects
            .draft(self.guest.output(diff, stream::empty(), MAX_DIFF_BYTES).await?)
            .await
    }

    pub async fn bundle(&self) -> Result<TempPath> {
        let without_base = (self.base != EMPTY_BASE).then(|| format!("^{}", self.base));
        let range = Vec::from_iter([WORK_REF].into_iter().chain(without_base.as_deref()));
        let create = git(r#"git bundle create --quiet - "$@""#, &range);
        self.app
            .objects
            .draft(self.guest.output(create, stream::empty(), MAX_BUNDLE_BYTES).await?)
            .await
    }

    pub async fn compare(&self, old: &str, new: &str) -> Result<Vec<Change>> {
        let raw =
            self.ask(r#"git diff-tree -r -z --ignore-submodules=none "$@""#, &[old, new]).await?;
        Ok(Change::parse_all(fields(&raw)))
    }

    /// What `commit` changes, with the text of the files that may define tests, and the run's rules for
    /// protected files.
    pub async fn changes(&self, commit: &str) -> Result<(Vec<Change>, Rules)> {
        let mut changes = self.compare(&self.merge_base, commit).await?;
        let mut rules = Rules::new(&self.run.plan.request)?;
        let name_in_base = |path: &String| format!("{}:{path}", self.merge_base);
        let scripts = rules.scripts_to_read();
        let relevant = changes.iter().filter(|change| protected::is_worth_reading(&change.name()));
        let ids = relevant
            .flat_map(|change| [&change.old, &change.new])
            .flatten()
            .map(|it| it.id.clone());
        let texts = self.read(scripts.iter().map(name_in_base).chain(ids).collect()).await?;
        for path in scripts {
            if let Some(text) = texts.get(&name_in_base(&path)) {
                rules.learn(&path, text);
            }
        }
        for entry in
            changes.iter_mut().flat_map(|change| [&mut change.old, &mut change.new]).flatten()
        {
            entry.text = texts.get(&entry.id).cloned();
        }
        Ok((changes, rules))
    }

    /// The text of each named object that is a file and not too large.
    async fn read(&self, names: Vec<String>) -> Result<HashMap<String, String>> {
        let lines = |names: &[&String]| {
            input(names.iter().map(|name| format!("{name}\n")).collect::<String>())
        };
        let sizes = git("git cat-file --batch-check='%(objecttype) %(objectsize)'", &[]);
        let sizes = self.guest.text(sizes, lines(&Vec::from_iter(&names))).await?;
        let mut room = MAX_ANSWER_BYTES;
        let (names, sizes): (Vec<&String>, Vec<usize>) = names
            .iter()
            .zip(sizes.lines())
            .filter_map(|(name, line)| {
                let size = line
                    .strip_prefix("blob ")?
                    .parse::<usize>()
                    .ok()
                    .filter(|it| *it <= MAX_READ_BYTES)?;
                room = room.checked_sub(size + 3)?;
                Some((name, size))
            })
            .unzip();
        let contents = self.guest.bytes(git("git cat-file --batch=:", &[]), lines(&names)).await?;
        let mut rest = &contents[..];
        let mut texts = HashMap::new();
        for (name, size) in names.into_iter().zip(sizes) {
            // Each object has the line `:` before it, and a line end after it.
            let cut = rest.split_at_checked(size + 3);
            let (object, after) =
                cut.ok_or_else(|| RunError::step_failed("git cut a file short"))?;
            texts.insert(name.clone(), String::from_utf8_lossy(&object[2..2 + size]).into_owned());
            rest = after;
        }
        Ok(texts)
    }

    /// Makes a commit on top of `commit` with these files put back, and returns its id.
    pub async fn restore(&self, commit: &str, restorations: &[Restoration]) -> Result<String> {
        let import =
            git("git fast-import --quiet --force; git rev-parse refs/paddock/restored", &[]);
        let id = self.guest.text(import, input(import_stream(commit, restorations))).await?;
        commit_id(id.trim())
    }

    /// Makes the files those of `target`. What the first set-up changed stays, unless `target` changes
    /// the same file. With `rules`, untracked files that the rules protect are removed.
    pub async fn check_out(
        &self,
        target: &str,
        setup_files: &HashSet<&[u8]>,
        rules: Option<Rules>,
    ) -> Result<()> {
        let changed =
            self.ask(r#"git diff-tree -r -z --name-only "$@""#, &[self.base, target]).await?;
        let changed: HashSet<&[u8]> = fields(&changed).collect();
        let must_match = |path: &&[u8]| changed.contains(path) || !setup_files.contains(path);

        let reset = r#"git update-ref "refs/heads/$2" "$1"; git symbolic-ref HEAD "refs/heads/$2"
            git diff-index --cached -z --name-only --diff-filter=A "$1"
            git diff-tree -r -z --name-only --diff-filter=D "$3" "$1"
            rm -f .git/index; git read-tree "$1""#;
        let dropped = self.ask(reset, &[target, &self.run.branch(), self.base]).await?;
        let untracked = match rules {
            Some(_) => self.ask("git ls-files -z --others --exclude-standard", &[]).await?,
            None => Vec::new(),
        };
        let is_protected = |path: &&[u8]| {
            rules.as_ref().is_some_and(|it| it.protects(&String::from_utf8_lossy(path)))
        };
        let unwanted =
            fields(&dropped).chain(fields(&untracked).filter(is_protected)).filter(must_match);
        self.guest.text(git(REMOVE, &[]), input(joined(unwanted))).await?;

        let stale = self
            .ask(
                "git update-index -q --refresh >/dev/null || true; git diff-files -z --name-only",
                &[],
            )
            .await?;
        // Git reads attributes only once, and they say how to write the other files, such as those in LFS.
        let (attributes, others): (Vec<_>, Vec<_>) =
            fields(&stale).filter(must_match).partition(|path| path.ends_with(b".gitattributes"));
        for paths in [attributes, others].into_iter().filter(|paths| !paths.is_empty()) {
            let write = git("git checkout-index --force --index -z --stdin", &[]);
            self.guest.text(write, input(joined(paths.into_iter()))).await?;
        }
        Ok(())
    }
}

fn git(line: &str, arguments: &[&str]) -> Process {
    let text = format!(
        r#"set -e; cd {REPO}; git() {{ command git -c core.hooksPath=/dev/null -c core.bigFileThreshold=16m "$@"; }}; {line}"#
    );
    script(&text, arguments)
}

fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|field| !field.is_empty())
}

fn joined<'a>(paths: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    paths.flat_map(|path| [path, b"\0"]).flatten().copied().collect()
}

/// The input for `git fast-import`. Removals come first, since a file may take a folder's place.
fn import_stream(parent: &str, restorations: &[Restoration]) -> Vec<u8> {
    let subject = "Put back the base's tests";
    let mut stream = format!(
        "commit refs/paddock/restored\ncommitter Paddock run <run@paddock.invalid> 0 +0000\ndata {}\n{subject}\nfrom {parent}\n",
        subject.len()
    );
    let (removed, written): (Vec<_>, Vec<_>) =
        restorations.iter().partition(|it| it.entry.is_none());
    for Restoration { path, entry } in removed.into_iter().chain(written) {
        let path: String = path.iter().map(|byte| format!("\\{byte:03o}")).collect();
        stream += &match entry {
            None => format!("D \"{path}\"\n"),
            Some(Entry { mode, text: Some(text), .. }) => {
                format!("M {mode} inline \"{path}\"\ndata {}\n{text}\n", text.len())
            }
            Some(Entry { mode, id, text: None }) => format!("M {mode} {id} \"{path}\"\n"),
        };
    }
    stream.into_bytes()
}
