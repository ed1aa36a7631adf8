//! Commits. The laptop's go into the session's repository. The session's come back only as a bundle
//! outside the folder, which nothing here opens, and which the person may fetch.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use paddock_client::saved;
use serde::{Deserialize, Serialize};

use super::{
    pipes::Remote,
    record::{REPO, Record},
};
use crate::commands::runs::git::{self, git};

const MAX_BUNDLE_BYTES: u64 = 1 << 30;
const MAX_HEADER_BYTES: u64 = 100;
/// More than the last one, since the agent may have thrown commits away.
const BUNDLES_KEPT: usize = 3;

/// Where a checkout's `HEAD` is.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    commit: Option<String>,
    /// The whole name of the ref.
    branch: Option<String>,
}

#[derive(Serialize)]
pub struct Saved {
    pub count: u64,
    pub bundle: PathBuf,
}

impl Head {
    /// `None` unless the folder is the top of a checkout. A subfolder's history would show the rest.
    pub fn of(folder: &Path) -> Option<Self> {
        folder.join(".git").exists().then(|| Self {
            commit: git(folder, ["rev-parse", "--quiet", "--verify", "HEAD"]).ok(),
            branch: git(folder, ["symbolic-ref", "--quiet", "HEAD"]).ok(),
        })
    }
}

/// Sends what the session lacks of the history of `head`. `was_restored` says that it may lack all.
pub fn send(remote: &Remote, record: &Record, head: &Head, was_restored: bool) -> Result<()> {
    let note = record.home.join("sent.toml");
    let sent: Option<Head> = saved::read_toml(&note)?;
    if sent.as_ref() == Some(head) && !was_restored {
        return Ok(());
    }
    let replaces = sent.is_none() && !record.steps_left.is_empty();
    let old = sent.unwrap_or_else(|| Head { commit: None, ..head.clone() });
    let mut done = transfer(remote, record.folder(), head, &old, replaces);
    if done.is_err() && old.commit.is_some() {
        // Either side may have lost the old commit.
        done = transfer(remote, record.folder(), head, &Head { commit: None, ..old }, replaces);
    }
    done.and_then(|()| saved::write_private(&note, &toml::to_string(head)?))
}

fn transfer(remote: &Remote, folder: &Path, head: &Head, old: &Head, replaces: bool) -> Result<()> {
    let format = git(folder, ["rev-parse", "--show-object-format"])?;
    let [commit, branch, old_commit, old_branch] =
        [&head.commit, &head.branch, &old.commit, &old.branch]
            .map(|it| it.as_deref().unwrap_or_default());
    let replaces = if replaces { "yes" } else { "" };
    let arguments = [REPO, &format, commit, branch, old_commit, old_branch, replaces];
    let (output, mut input) = remote.script(include_str!("receive_history.sh"), &arguments)?;
    if commit.is_empty() {
        input.write_all(b"\n")?;
    } else {
        write_history(folder, commit, old.commit.as_deref(), &mut input)?;
    }
    input.end()?;
    Ok(output.finish()?)
}

/// Writes the input of `receive_history.sh`.
fn write_history(
    folder: &Path,
    commit: &str,
    old: Option<&str>,
    sink: &mut impl Write,
) -> Result<()> {
    let shallow = folder.join(git(folder, ["rev-parse", "--git-path", "shallow"])?);
    let shallow = fs::read_to_string(shallow).unwrap_or_default();
    let mut header = String::from_iter(shallow.lines().map(|id| format!("shallow {id}\n")));
    let mut revisions = format!("{commit}\n");
    if git(folder, ["config", "--get-regexp", r"^remote\..*\.promisor$"]).is_ok() {
        // A partial clone would have to download its whole history first.
        header += &format!("shallow {commit}\n");
        revisions += &format!("--shallow {commit}\n");
    } else if let Some(old) = old {
        revisions += &format!("^{old}\n");
    } else {
        let list =
            ["for-each-ref", "--format=%(objectname) %(refname)", "--merged", commit, "refs/tags"];
        for (id, name) in git(folder, list)?.lines().filter_map(|line| line.split_once(' ')) {
            header += &format!("tag {id} {name}\n");
            revisions += &format!("{id}\n");
        }
    }
    sink.write_all(format!("{header}\n").as_bytes())?;

    let mut list = tempfile::tempfile()?;
    list.write_all(revisions.as_bytes())?;
    list.rewind()?;
    let mut pack = git::command(
        folder,
        ["pack-objects", "--quiet", "--revs", "--stdout", "--delta-base-offset"],
    );
    let mut packer = pack.stdin(list).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    io::copy(packer.stdout.as_mut().context("git has no output")?, sink)?;
    let done = packer.wait_with_output()?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(())
}

/// `None` if the session has no commits of its own.
pub fn save(remote: &Remote, record: &Record) -> Result<Option<Saved>> {
    let folder = record.home.join("commits");
    saved::make_private_folder(&folder)?;
    // Each is named `TIME-TIPS.bundle`.
    let mut bundles: Vec<PathBuf> = fs::read_dir(&folder)?.flatten().map(|it| it.path()).collect();
    bundles.retain(|path| path.extension().is_some_and(|extension| extension == "bundle"));
    bundles.sort();
    let last = bundles.last().and_then(|path| path.file_stem()?.to_str()?.split_once('-'));
    let known = last.map_or("", |(_, tips)| tips);

    let (output, mut input) = remote.script(include_str!("send_commits.sh"), &[REPO, known])?;
    input.end()?;
    let mut output = BufReader::new(output);
    let mut header = String::new();
    (&mut output).take(MAX_HEADER_BYTES).read_line(&mut header)?;
    let Some((count, tips)) = header.trim().split_once(' ') else { return Ok(None) };
    let count = count.parse().ok().filter(|_| tips.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let count = count.context("the session's answer is not understood")?;
    if count == 0 {
        return Ok(None);
    } else if tips == known {
        return Ok(bundles.pop().map(|bundle| Saved { count, bundle }));
    }
    let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
    let length = io::copy(&mut output.take(MAX_BUNDLE_BYTES), &mut draft)?;
    ensure!(length < MAX_BUNDLE_BYTES, "they are larger than 1 GiB");
    let bundle = folder.join(format!("{}-{tips}.bundle", chrono::Utc::now().timestamp_millis()));
    draft.persist(&bundle)?;
    bundles.iter().rev().skip(BUNDLES_KEPT - 1).try_for_each(fs::remove_file)?;
    Ok(Some(Saved { count, bundle }))
}
