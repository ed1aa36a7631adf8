//! `work`.

use std::path::Path;

use anyhow::{Result, bail};
use clap::Args;
use paddock_client::{
    api::Client,
    error::problem_code,
    output::{self, Format, Progress},
};
use paddock_flags::Create;
use paddock_protocol::{
    Name,
    api::{CreateSession, ProblemCode, Resize, Session, SessionState},
};
use paddock_sync::laptop::Answers;
use sha2::{Digest, Sha256};
use tokio::task::block_in_place;

use super::{
    create::{self, Wanted},
    link::Link,
    record::{self, REPO, Record},
    report, setup, terminal, watch,
};
use crate::commands::{input::can_ask, policies, runs::git};

#[derive(Args)]
#[command(
    after_help = "While you work, changes flow both ways. Ctrl-] leaves the terminal running, and the \
        same command returns to it. A paddock.toml at the top of your checkout applies as it does to a run.",
    mut_arg("name", |name| name.long("name").help("The session's name [default: the folder's]")),
    mut_arg("template", |template| {
        template.help("What is on the session's disk [default: base, or dev for an agent]")
    })
)]
pub struct Work {
    /// The agent to start: claude, codex, gemini, opencode, or one of your team's profiles
    /// [default: a shell]
    agent: Option<Name>,
    /// The agent's model [default: that of the agent's profile]
    #[arg(long, requires = "agent")]
    model: Option<String>,
    /// Return once the session has the folder and its set-up, without a terminal
    #[arg(long, short)]
    detach: bool,
    #[command(flatten, next_help_heading = "The session")]
    session: Create,
}

impl Work {
    /// Returns the exit status of the agent or the shell.
    pub async fn run(self, format: Format) -> Result<u8> {
        let folder = record::present_folder()?;
        let client = Client::logged_in()?;
        let wanted = Wanted {
            session: self.session.request(policies::choose)?,
            agent: self.agent.clone(),
            model: self.model,
        };
        let options = hash_options(&wanted)?;
        let record = match find(&client, &folder, &wanted).await? {
            Some((record, session)) => {
                if options.as_ref().is_some_and(|options| *options != record.options) {
                    output::note(&format!(
                        "{} keeps the options that it was made with. Another --name makes a new session.",
                        record.name
                    ));
                }
                boot_if_stopped(&client, &session).await?;
                record
            }
            None => create::create(&folder, wanted, options.unwrap_or_default()).await?,
        };
        let mut link = Link::open(Client::logged_in()?, record)?;
        block_in_place(|| prepare(&mut link))?;

        let Record { name, session, agent, .. } = link.record.clone();
        let session = session.to_string();
        if self.detach || !can_ask() {
            if !self.detach {
                output::note("There is no terminal here, so none is opened in the session.");
            }
            output::note(&format!(
                "{name} has this folder at {REPO}. `paddock sync {name}` carries changes."
            ));
            let session: Session = client.get(&["sessions", &session]).await?;
            return format.show(&session, |_| output::line(&name)).map(|()| 0);
        }

        output::note(&format!(
            "In {name}, with changes flowing both ways. Ctrl-] leaves it running."
        ));
        let terminal =
            terminal::enter(&client, &session, agent.as_ref().filter(|_| self.agent.is_some()));
        let (link, status, synced) = watch::beside(link, terminal, true, |_| {}).await?;
        report::tell(&link, format)?;
        let command =
            self.agent.map_or("paddock work".to_owned(), |agent| format!("paddock work {agent}"));
        output::note(&format!(
            "{name} is kept. `{command} --name {name}` returns to it, and `paddock rm {name}` deletes it."
        ));
        let status = status.transpose()?.flatten();
        synced.map(|()| status.unwrap_or(0))
    }
}

/// `None` if no option but the name was given.
fn hash_options(wanted: &Wanted) -> Result<Option<String>> {
    let session = CreateSession { name: None, ..wanted.session.clone() };
    let has_options = session != CreateSession::default() || wanted.model.is_some();
    let json = serde_json::to_vec(&(session, &wanted.model))?;
    Ok(has_options.then(|| hex::encode(Sha256::digest(json))))
}

/// The newest session that was made for this folder, or for the top of its checkout, and that has the agent.
async fn find(
    client: &Client,
    folder: &Path,
    wanted: &Wanted,
) -> Result<Option<(Record, Session)>> {
    let top = git::top_folder(folder).and_then(|top| Ok(top.canonicalize()?)).ok();
    let name = wanted.session.name.as_ref();
    let mut records = Record::all()?;
    records.retain(|record| record.folder() == folder || Some(record.folder()) == top.as_deref());
    records.retain(|record| name.is_none_or(|name| record.is_called(name.as_str())));
    records.sort_by_key(|record| record.folder() != folder);
    for record in records {
        let session: Session = match client.get(&["sessions", &record.session.to_string()]).await {
            Err(error) if problem_code(&error) == Some(ProblemCode::NotFound) => continue,
            session => session?,
        };
        if matches!(session.state, SessionState::Deleting | SessionState::Deleted) {
            continue;
        }
        match wanted
            .agent
            .as_ref()
            .filter(|agent| record.agent.as_ref().is_none_or(|(its, _)| its != *agent))
        {
            None => return Ok(Some((record, session))),
            Some(agent) if name.is_some() => {
                bail!(
                    "{} was made without {agent}. Give another --name for a session with it",
                    record.name
                )
            }
            Some(_) => {}
        }
    }
    Ok(None)
}

async fn boot_if_stopped(client: &Client, session: &Session) -> Result<()> {
    if matches!(
        session.state,
        SessionState::Stopping | SessionState::Stopped | SessionState::Failed
    ) {
        let path = ["sessions", &session.id.to_string(), "start"];
        let title = format!("Starting {}", session.name);
        client.post_and_wait::<Session>(title, &path, &Resize::default()).await?;
    }
    Ok(())
}

fn prepare(link: &mut Link) -> Result<()> {
    let progress = Progress::start(format!("Syncing with {}", link.record.name));
    let synced = link.sync_files(&Answers::default()).and_then(|()| link.send_history());
    link.exchange.save_cache();
    match synced {
        Ok(()) => progress.done(),
        Err(_) => drop(progress),
    }
    if !link.record.steps_left.is_empty() {
        // That the whole folder was sent is no news.
        link.news.files.moved.sent.clear();
    }
    report::note_so_far(link);
    synced.and_then(|()| setup::finish(link))
}
