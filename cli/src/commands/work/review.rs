//! Shows held changes, and asks the person about them.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};
use paddock_client::output;
use paddock_sync::{
    laptop::{Held, Reason},
    tree::{Change, Entry},
};

use super::{link::Link, report};
use crate::commands::{input::confirm, runs::git};

/// A change is shown whole or not at all, so that nothing hides below a cut.
const MAX_SHOWN_BYTES: u64 = 64 * 1024;

/// Returns the codes that the person accepts.
pub fn ask(link: &Link) -> Result<BTreeSet<String>> {
    let mut accepted = BTreeSet::new();
    for held in &link.news.files.held {
        show(link, held)?;
        if confirm("Take this from the session?")? {
            accepted.insert(held.code.clone());
        }
    }
    Ok(accepted)
}

pub fn show(link: &Link, held: &Held) -> Result<()> {
    output::line(&format!("Held ({}): {}", held.code, report::describe(held)));
    match held.reason {
        Reason::TooMuch => Ok(()),
        _ => held.changes.iter().try_for_each(|change| show_change(link, change)),
    }
}

fn show_change(link: &Link, Change { path, before, after }: &Change) -> Result<()> {
    let summary = match after {
        Some(Entry::File { content, is_executable }) => {
            let new = link.exchange.held_file(*content);
            let mode = if *is_executable { ", as a program" } else { "" };
            if content.size <= MAX_SHOWN_BYTES {
                output::line(&format!("  writes {path}{mode}"));
                let old = link.record.folder().join(path.as_path());
                let has_old = before.as_ref().is_some_and(|entry| entry.content().is_some());
                return show_difference(if has_old { &old } else { Path::new("/dev/null") }, &new);
            }
            format!("writes {path}{mode}, which is too long to show. Read {}", new.display())
        }
        Some(Entry::Link(target)) => {
            format!("makes {path} a link to {}", String::from_utf8_lossy(&target.0))
        }
        Some(Entry::Skipped(_)) | None => format!("deletes {path}"),
    };
    output::line(&format!("  {summary}"));
    Ok(())
}

/// Git runs outside any checkout, so that no attributes choose a program for it.
fn show_difference(old: &Path, new: &Path) -> Result<()> {
    let options =
        ["diff", "--no-index", "--no-ext-diff", "--no-textconv", "--no-color", "--text", "--"];
    let done = git::command(Path::new("/"), options)
        .args([old, new])
        .output()
        .context("cannot run git")?;
    let text = String::from_utf8_lossy(&done.stdout);
    let hunks = text.split_terminator('\n').skip_while(|line| !line.starts_with("@@"));
    hunks.for_each(|line| output::code_line(&format!("    {line}")));
    Ok(())
}
