//! A folder, its session, and the connection between them. Every call here blocks.

use anyhow::Result;
use paddock_client::api::Client;
use paddock_sync::laptop::{Answers, Exchange, Peer, Report};
use serde::Serialize;

use super::{
    commits::{self, Head, Saved},
    pipes::{Remote, is_dropped},
    record::{REPO, Record},
};

pub struct Link {
    pub record: Record,
    pub remote: Remote,
    pub exchange: Exchange,
    pub news: News,
    peer: Option<Peer>,
    /// The last `HEAD` that was sent, or that could not be.
    tried_head: Option<Head>,
}

/// What the person has yet to be told.
#[derive(Default, Serialize)]
pub struct News {
    #[serde(flatten)]
    pub files: Report,
    pub commits: Option<Saved>,
    /// Failures that leave the files in step.
    pub warnings: Vec<String>,
}

pub fn connect(remote: &Remote) -> Result<Peer> {
    let (output, input) = remote.open(&["sync"], &[("path", REPO)])?;
    Ok(Peer::new(output, input))
}

impl Link {
    pub fn open(client: Client, record: Record) -> Result<Self> {
        Ok(Self {
            exchange: Exchange::open(record.folder(), &record.home)?,
            remote: Remote::new(client, record.session),
            news: News::default(),
            peer: None,
            tried_head: None,
            record,
        })
    }

    /// Carries the files both ways, and the commits as far as they go.
    pub fn sync_all(&mut self, answers: &Answers) -> Result<()> {
        self.sync_files(answers)?;
        self.exchange.save_cache();
        self.send_history()?;
        self.save_commits();
        Ok(())
    }

    /// Connects if need be, which wakes a paused session.
    pub fn sync_files(&mut self, answers: &Answers) -> Result<()> {
        let mut peer = self.peer.take().map_or_else(|| connect(&self.remote), Ok)?;
        let knew_of_restore = self.news.files.moved.was_restored;
        self.exchange.run(&mut peer, answers, &mut self.news.files)?;
        self.peer = Some(peer);
        if self.news.files.moved.was_restored && !knew_of_restore {
            self.tried_head = None;
            self.send_history()?;
        }
        Ok(())
    }

    pub fn send_history(&mut self) -> Result<()> {
        let head =
            Head::of(self.record.folder()).filter(|head| self.tried_head.as_ref() != Some(head));
        let Some(head) = head else { return Ok(()) };
        match commits::send(&self.remote, &self.record, &head, self.news.files.moved.was_restored) {
            Err(error) if is_dropped(&error) => return Err(error),
            Err(error) => self.news.warnings.push(format!("the history was not sent: {error:#}")),
            Ok(()) => {}
        }
        self.tried_head = Some(head);
        Ok(())
    }

    pub fn disconnect(&mut self) {
        self.peer = None;
    }

    fn save_commits(&mut self) {
        match commits::save(&self.remote, &self.record) {
            Ok(saved) => self.news.commits = saved,
            Err(error) => {
                self.news
                    .warnings
                    .push(format!("the session's commits were not copied: {error:#}"));
            }
        }
    }
}
