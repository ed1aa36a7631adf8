//! Tells the person what a sync or an undo did, and what it needs from them.

use std::collections::BTreeMap;

use anyhow::Result;
use paddock_client::output::{self, Format};
use paddock_protocol::text::shell_word;
use paddock_sync::{
    laptop::{Held, Moved, Undone},
    path::RelPath,
};
use paddock_text::abridged;

use super::link::{Link, News};

const LISTED: usize = 30;

/// What still stands from earlier rounds, and was said then.
#[derive(Default)]
pub struct Told {
    codes: Vec<String>,
    skipped: BTreeMap<RelPath, String>,
}

/// Prints a line, as a result or as progress.
type Say = fn(&str);

impl Told {
    /// For one round of a watch. In JSON, each round with news is one line.
    pub fn tell_news(&mut self, link: &mut Link, format: Format) {
        let News { files, warnings, commits } = &link.news;
        let codes = Vec::from_iter(files.held.iter().map(|held| held.code.clone()));
        let is_old = files.moved == Moved::default() && warnings.is_empty() && commits.is_none();
        if is_old && codes == self.codes && files.skipped == self.skipped {
            return;
        } else if format.json {
            output::json_line(&serde_json::to_string(&link.news).unwrap_or_default());
        } else {
            self.print(link, output::line);
        }
        *self = Self { codes, skipped: files.skipped.clone() };
        forget_told(&mut link.news);
    }

    fn print(&self, link: &Link, say: Say) {
        let name = &link.record.reference;
        let News { files, commits, warnings } = &link.news;
        let Moved { sent, received, deleted, conflicts, was_restored } = &files.moved;
        if *was_restored {
            output::note(&format!(
                "{name} has gone back to an earlier state, as after a restore. This folder keeps its \
                 newer files, and the session gets them again."
            ));
        }
        summarize(say, "Changed in the session", sent.iter());
        summarize(say, "Received", received.iter());
        summarize(say, "Deleted here", deleted.iter());
        list(
            say,
            conflicts.iter().map(|(path, copy)| {
                format!(
                    "Conflict: both sides changed {path}. Yours stays, and the session's is {copy}"
                )
            }),
        );
        let skipped =
            files.skipped.iter().filter(|(path, why)| self.skipped.get(*path) != Some(*why));
        list(say, skipped.map(|(path, why)| format!("Not synced: {path}: {why}")));
        if files.held.iter().any(|held| !self.codes.contains(&held.code)) {
            print_held(say, name, &files.held);
        }
        if let Some(saved) = commits {
            let bundle = shell_word(&saved.bundle.to_string_lossy());
            output::note(&format!(
                "{name} has {} of its own, kept outside this folder. To have its branches here:\n  \
                 git -c fetch.fsckObjects=true fetch --no-tags {bundle} '+refs/heads/*:refs/remotes/paddock/{}/*'",
                count(saved.count, "commit"),
                link.record.name,
            ));
        }
        warnings.iter().for_each(|warning| output::note(&format!("paddock: {warning}")));
    }
}

/// For a whole command.
pub fn tell(link: &Link, format: Format) -> Result<()> {
    format.show(&link.news, |news| {
        Told::default().print(link, output::line);
        let Moved { received, deleted, .. } = &news.files.moved;
        if !(received.is_empty() && deleted.is_empty()) {
            let name = &link.record.reference;
            output::note(&format!(
                "The files that were here are kept, for `paddock sync {name} --undo`."
            ));
        } else if news.files.moved == Moved::default() && news.files.held.is_empty() {
            output::note("There was nothing to carry.");
        }
    })
}

/// For a command that goes on, and whose result is something else.
pub fn note_so_far(link: &mut Link) {
    Told::default().print(link, output::note);
    forget_told(&mut link.news);
}

fn forget_told(news: &mut News) {
    news.files.moved = Moved::default();
    news.commits = None;
    news.warnings.clear();
}

pub fn tell_undone(undone: &Undone) {
    summarize(output::line, "Brought back", undone.restored.iter());
    summarize(output::line, "Removed", undone.removed.iter());
    list(
        output::line,
        undone.edited.iter().map(|(path, copy)| match copy {
            Some(copy) => {
                format!("You have changed {path} since, so it stays. Its old version is {copy}")
            }
            None => format!("You have changed {path} since, so it stays"),
        }),
    );
    if let Some(folder) = &undone.saved_in {
        output::note(&format!("The session's versions are in {}.", folder.display()));
    }
    output::note("The next sync sends this to the session.");
}

/// One line, with the paths and why they are held.
pub fn describe(held: &Held) -> String {
    format!("{}: {}", abridged(held.changes.iter().map(|change| &change.path)), held.reason)
}

/// The commands answer only for what has been listed.
fn print_held(say: Say, name: &str, held: &[Held]) {
    list(say, held.iter().map(|held| format!("Held ({}): {}", held.code, describe(held))));
    let codes = Vec::from_iter(held.iter().take(LISTED).map(|held| held.code.as_str())).join(",");
    output::note(&format!(
        "To take what is held: `paddock sync {name} --accept {codes}`\n\
         To read it first: `paddock sync {name} --review`\n\
         To put your versions back in the session: `paddock sync {name} --reject {codes}`"
    ));
}

fn summarize<'a>(say: Say, what: &str, paths: impl ExactSizeIterator<Item = &'a RelPath>) {
    if paths.len() > 0 {
        say(&format!("{what}: {}", abridged(paths)));
    }
}

fn list(say: Say, mut lines: impl Iterator<Item = String>) {
    lines.by_ref().take(LISTED).for_each(|line| say(&line));
    if let more @ 1.. = lines.count() {
        say(&format!("And {more} more, which --json lists"));
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
