//! `ps`, `attach` and `kill`.

use anyhow::{Result, bail};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{Job, SendSignal},
    guest::SIGNALS,
};

use super::{completion, stream::Stream};

pub async fn list(name: &str, format: Format) -> Result<()> {
    let jobs: Vec<Job> = Client::logged_in()?.all(&["sessions", name, "processes"], &()).await?;
    format.list(&jobs, ["NAME", "KIND", "STATE", "OWNER", "STARTED", "COMMAND"], |job| {
        let state = match &job.ending {
            Some(ending) => format!("exited {}", ending.exit_code),
            None => if job.attached { "attached" } else { "running" }.to_owned(),
        };
        let kind = if job.terminal { "terminal" } else { "process" }.to_owned();
        [
            job.name.to_string(),
            kind,
            state,
            job.owner.clone(),
            output::local_time(job.started_at),
            job.command.clone(),
        ]
    })
}

#[derive(Args)]
#[command(after_help = "Leave it running with Ctrl-C, or in a terminal with Ctrl-].")]
pub struct Attach {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// The process or terminal, from `paddock ps`
    process: Name,
    /// Skip this many bytes of the process's output
    #[arg(long, value_name = "BYTES")]
    offset: Option<u64>,
    /// Pass on standard input, and its end. A terminal always gets it
    #[arg(long, short = 'i')]
    stdin: bool,
}

impl Attach {
    pub async fn run(self) -> Result<u8> {
        let Self { name, process, offset, stdin } = &self;
        let client = Client::logged_in()?;
        let job: Job = client.get(&["sessions", name, "processes", process.as_str()]).await?;
        let socket = client
            .socket(
                &["sessions", name, "processes", process.as_str(), "attach"],
                &[("offset", offset)],
            )
            .await?;
        let mut stream = Stream {
            is_terminal: job.terminal,
            with_input: job.terminal || *stdin,
            is_detachable: true,
            offset: offset.unwrap_or(0),
        };
        match stream.run(socket).await? {
            Some(status) => Ok(status),
            None if job.terminal => {
                bail!("detached. `paddock attach {name} {process}` returns to it")
            }
            None => bail!(
                "detached. `paddock attach {name} {process} --offset {}` goes on from here",
                stream.offset
            ),
        }
    }
}

#[derive(Args)]
pub struct Kill {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// The process or terminal, from `paddock ps`
    process: Name,
    /// Only send this signal, such as TERM or 2, and keep the process's output
    #[arg(long, short, value_parser = parse_signal)]
    signal: Option<u8>,
}

impl Kill {
    pub async fn run(self) -> Result<()> {
        let client = Client::logged_in()?;
        let path = ["sessions", &self.name, "processes", self.process.as_str()];
        match self.signal {
            Some(number) => client
                .post::<Job>(&[&path[..], &["signal"]].concat(), &SendSignal { number })
                .await
                .map(drop),
            None => client.delete(&path).await,
        }
    }
}

fn parse_signal(text: &str) -> Result<u8, &'static str> {
    let name = text.trim().to_ascii_uppercase();
    let named = SIGNALS
        .iter()
        .find(|(_, known)| *known == name.trim_start_matches("SIG"))
        .map(|(number, _)| *number);
    named.or(name.parse().ok()).ok_or("give a name such as TERM, or a number")
}
