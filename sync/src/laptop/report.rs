//! What a sync tells the person, and what the person answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::Serialize;

use crate::{path::RelPath, tree::Change};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub moved: Moved,
    /// As the last round left them, like `skipped`.
    pub held: Vec<Held>,
    /// What is not in step, with the cause.
    pub skipped: BTreeMap<RelPath, String>,
    /// The codes that were found and acted on.
    #[serde(skip)]
    pub answered: BTreeSet<String>,
}

/// What has happened, over any number of rounds.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Moved {
    /// Changed or deleted in the session.
    pub sent: BTreeSet<RelPath>,
    pub received: BTreeSet<RelPath>,
    /// Deleted on the laptop.
    pub deleted: BTreeSet<RelPath>,
    /// Each path that both sides changed, with the copy that holds the session's version.
    pub conflicts: BTreeMap<RelPath, RelPath>,
    /// The session had gone back to an earlier state.
    pub was_restored: bool,
}

/// Changes from the session that wait for the person.
#[derive(Clone, Debug, Serialize)]
pub struct Held {
    /// Stands for these very changes. The guest cannot work a code out, or keep one for other content.
    pub code: String,
    pub reason: Reason,
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    RunsByItself,
    Unignores,
    LinksToIgnored,
    DeletesMost,
    TooMuch,
}

/// Codes of [`Held`] changes.
#[derive(Default)]
pub struct Answers {
    pub accept: BTreeSet<String>,
    /// The laptop's version replaces the session's.
    pub reject: BTreeSet<String>,
}

impl Answers {
    pub fn codes(&self) -> impl Iterator<Item = &String> {
        self.accept.union(&self.reject)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RunsByItself => "a tool on this machine would run or obey it unasked",
            Self::Unignores => "it could stop files from being ignored",
            Self::LinksToIgnored => "it is a link to something ignored, or in the place of that",
            Self::DeletesMost => "the session has lost most of the folder",
            Self::TooMuch => {
                "the session has sent over 2 GiB or 100,000 files since you were asked"
            }
        })
    }
}
