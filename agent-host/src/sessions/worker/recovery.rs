//! Records that are damaged or missing. What cannot be read holds the session, and never counts as
//! nothing.

use anyhow::{Context, Result};
use paddock_protocol::{
    SessionId,
    host_link::{Desired, Goal},
};

use super::Worker;
use crate::{
    egress::ledger::Balance,
    sessions::{facts::Facts, host::Host},
    storage::Folder,
};

const FACTS_LOST: &str = "its host has lost the record of what has happened to it";
pub const LEDGER_LOST: &str = "its host has lost the ledger of its budget";

pub fn load_facts(host: &Host, session: SessionId, folder: &Folder) -> Facts {
    let saved = host.records.load_facts(session).inspect_err(|error| tracing::error!("{error:#}"));
    // The record is always written before the disk is.
    saved.ok().flatten().unwrap_or_else(|| match folder.disk().exists() {
        true => Facts::lost(),
        false => Facts::default(),
    })
}

impl Worker {
    pub(super) fn check_records(&mut self, desired: &Desired) -> Result<()> {
        if desired.fault.is_some() || desired.goal.is_removal() {
            return Ok(());
        }
        if std::mem::take(&mut self.facts.is_lost) {
            // A restore may have been done long ago, and repeating the restore would discard all
            // work since.
            if let Some(restore) = self.due_restore(desired) {
                let reason = format!("{FACTS_LOST}, so the restore may have been done");
                self.facts.finish(restore.operation, Some(reason));
            }
            self.hold(desired, FACTS_LOST.to_owned(), false)?;
        }
        self.check_ledger(desired)
    }

    /// A lost ledger starts again from the server's count. The server's count is fresh only in a
    /// new request to run, so a session with a budget is held until such a request comes.
    fn check_ledger(&mut self, desired: &Desired) -> Result<()> {
        if desired.spec.prices().is_none() {
            return Ok(());
        }
        let ledger = self.host.records.ledger(desired);
        let wake = Some(desired.orders.wake);
        if Balance::load(&ledger).is_err() {
            if desired.spec.spending_limit().is_some() && self.facts.ledger_wake == wake {
                return match self.situation(desired).goal {
                    Goal::Running => self.hold(desired, LEDGER_LOST.to_owned(), false),
                    _ => Ok(()),
                };
            }
            Balance::reset(&ledger, desired.orders.spent).context("cannot write its ledger")?;
        }
        if std::mem::replace(&mut self.facts.ledger_wake, wake) != wake {
            self.save_facts()?;
        }
        Ok(())
    }
}
