//! `sync`.

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{api::Session, text::shell_word};
use paddock_sync::laptop::{self, Answers, Start};
use tokio::{signal::ctrl_c, task::block_in_place};

use super::{
    link::{self, Link},
    pipes::Remote,
    record::{self, LABEL, REPO, Record},
    report::{self, Told},
    review,
    watch::{self, Event},
};
use crate::commands::{completion, input::can_ask};

#[derive(Args)]
pub struct SyncFolder {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// Keep carrying changes both ways, until Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// Take back the last sync that changed this folder. Give it again for the sync before that
    #[arg(long, conflicts_with_all = ["watch", "review", "accept", "reject", "link"])]
    undo: bool,
    /// Show what each held change would do
    #[arg(long, conflicts_with = "watch")]
    review: bool,
    /// Take the held changes that have these codes
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = parse_code)]
    accept: Vec<String>,
    /// Replace the session's versions of these held changes with yours
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = parse_code)]
    reject: Vec<String>,
    /// Start syncing this folder with a session that has other files. Each side gets the other's
    #[arg(long)]
    link: bool,
}

fn parse_code(text: &str) -> Result<String, &'static str> {
    let code = text.trim().to_ascii_lowercase();
    let is_code = code.len() == 8 && code.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_code.then_some(code).ok_or("give a code that `paddock sync` has shown, such as 5f0c19ab")
}

impl SyncFolder {
    pub async fn run(self, format: Format) -> Result<()> {
        let here = record::present_folder()?;
        if self.undo {
            return undo(&here, &self.name, format);
        }
        let session: Session = Client::logged_in()?.get(&["sessions", &self.name]).await?;
        let record = block_in_place(|| self.find_or_link(&here, &session))?;
        let mut link = Link::open(Client::logged_in()?, record)?;
        let answers = Answers {
            accept: self.accept.iter().cloned().collect(),
            reject: self.reject.iter().cloned().collect(),
        };
        let synced = block_in_place(|| self.sync(&mut link, &answers, format));
        if self.watch && synced.is_ok() {
            return keep_syncing(link, format).await;
        }
        if synced.is_ok() || link.news.files.moved != Default::default() {
            report::tell(&link, format)?;
        }
        synced
    }

    fn sync(&self, link: &mut Link, answers: &Answers, format: Format) -> Result<()> {
        link.sync_all(answers)?;
        if let Some(code) = answers.codes().find(|code| !link.news.files.answered.contains(*code)) {
            bail!(
                "nothing is held as {code} now. The session may have changed that file again: see \
                 `paddock sync {} --review`",
                link.record.reference
            );
        }
        if format.json || self.watch || answers.codes().next().is_some() {
            return Ok(());
        } else if !can_ask() {
            let mut shown = link.news.files.held.iter().filter(|_| self.review);
            return shown.try_for_each(|held| review::show(link, held));
        }
        let accept = review::ask(link)?;
        if accept.is_empty() {
            Ok(())
        } else {
            link.sync_files(&Answers { accept, ..Answers::default() })
        }
    }

    /// A slip of the name or of the folder must not send the wrong files, so a new pair is made unasked
    /// only with a session that has nothing, and is no other folder's.
    fn find_or_link(&self, here: &Path, session: &Session) -> Result<Record> {
        let mut records = Record::all()?;
        records.retain(|record| record.session == session.id);
        if let Some(record) = records.iter().find(|record| here.starts_with(record.folder())) {
            return Ok(record.clone());
        }
        record::check_folder(here)?;
        let name = self.name.trim();
        if !self.link {
            let remedy = format!("`paddock sync {name} --link` gives each side the other's files");
            if let Some(other) = records.first() {
                let folder = shell_word(&other.folder().to_string_lossy());
                bail!(
                    "{name} is synced with another folder: `cd {folder}`. For this folder too, {remedy}"
                );
            }
            let remote = Remote::new(Client::logged_in()?, session.id);
            if session.labels.contains_key(LABEL) || !link::connect(&remote)?.is_empty()? {
                bail!(
                    "{name} has files in {REPO}, and was never synced with this folder. {remedy}"
                );
            }
        }
        let record = Record::new(here, session, name.to_owned(), Start::Merge)?;
        record.save().map(|()| record)
    }
}

/// Needs neither the session nor the server.
fn undo(here: &Path, name: &str, format: Format) -> Result<()> {
    let mut records = Record::all()?;
    records.retain(|record| record.is_called(name) && here.starts_with(record.folder()));
    let record =
        records.first().with_context(|| format!("this folder was never synced with {name}"))?;
    let undone = laptop::undo(record.folder(), &record.home)?;
    let undone =
        undone.context("there is nothing to undo: no sync that is kept has changed this folder")?;
    format.show(&undone, report::tell_undone)
}

async fn keep_syncing(mut link: Link, format: Format) -> Result<()> {
    let mut told = Told::default();
    told.tell_news(&mut link, format);
    output::note(&format!("Watching this folder and {}. Ctrl-C ends that.", link.record.name));
    let on_event = move |event: Event<'_>| match event {
        Event::Synced(link) => told.tell_news(link, format),
        Event::Lost(why) => output::note(&format!("paddock: {why:#}. Waiting for the session")),
        Event::Back => output::note("The session is back."),
    };
    let (mut link, _, synced) = watch::beside(link, ctrl_c(), false, on_event).await?;
    Told::default().tell_news(&mut link, format);
    synced
}
