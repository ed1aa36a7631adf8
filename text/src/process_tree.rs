//! Commands, under those that started them.

use std::collections::HashMap;

use paddock_protocol::event::{Detail, Event, Exec};
use serde::Serialize;

use crate::event::describe_exec;

/// The guest chooses how deep the tree is.
const MAX_INDENT: usize = 24;
/// A command may hold a whole script, which would hide the tree.
const MAX_CHARACTERS: usize = 300;

#[derive(Serialize)]
pub struct Branch {
    depth: usize,
    #[serde(flatten)]
    exec: Exec,
}

impl std::fmt::Display for Branch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let indent = "  ".repeat(MAX_INDENT.min(self.depth));
        let command = describe_exec(&self.exec);
        write!(f, "{indent}{command:.MAX_CHARACTERS$}")?;
        match command.chars().skip(MAX_CHARACTERS).count() {
            0 => Ok(()),
            more => write!(f, "… [pid {}, and {more} more characters in --json]", self.exec.pid),
        }
    }
}

/// A command goes under the one that it replaced in its process, or else under its parent's latest.
pub fn arrange(events: impl IntoIterator<Item = Event>) -> Vec<Branch> {
    let command =
        |event: Event| if let Detail::Exec(exec) = event.detail { Some(exec) } else { None };
    let commands: Vec<Exec> = events.into_iter().filter_map(command).collect();
    let root = commands.len();
    let mut children = vec![Vec::new(); root + 1];
    let mut latest = HashMap::new();
    for (index, exec) in commands.iter().enumerate() {
        // A pid that is used again has another parent.
        let replaced =
            latest.get(&exec.pid).filter(|earlier: &&usize| commands[**earlier].ppid == exec.ppid);
        children[*replaced.or(latest.get(&exec.ppid)).unwrap_or(&root)].push(index);
        latest.insert(exec.pid, index);
    }
    let mut branches = Vec::new();
    let mut pending = vec![(root, 0)];
    while let Some((index, level)) = pending.pop() {
        branches.extend(
            commands.get(index).map(|exec| Branch { depth: level - 1, exec: exec.clone() }),
        );
        pending.extend(children[index].iter().rev().map(|child| (*child, level + 1)));
    }
    branches
}
