//! `recording`.

use std::{
    io::{IsTerminal, Write},
    num::NonZero,
    path::PathBuf,
    time::Duration,
};

use crate::commands::completion;
use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    event::{Detail, Event, Recording},
    guest::LARGEST_SIDE,
};
use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use uuid::Uuid;

const LONGEST_PAUSE_SECONDS: f64 = 2.0;

#[derive(Subcommand)]
pub enum RecordingCommand {
    /// List a session's recordings. One appears a moment after its terminal is left
    Ls {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Play a recording, with long pauses shortened. Without a terminal, print its last screen
    Play {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
        /// The recording, from `paddock recording ls` [default: the newest]
        id: Option<Uuid>,
        /// Play this many times as fast
        #[arg(long, default_value_t = 1.0)]
        speed: f64,
    },
    /// Save a recording as an asciicast file
    Save {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
        /// The recording, from `paddock recording ls`
        id: Uuid,
        /// The file to write
        file: PathBuf,
    },
}

impl RecordingCommand {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        match self {
            Self::Ls { name } => format.list(
                &list(&client, &name).await?,
                ["ID", "STARTED", "SECONDS", "USER"],
                |event| {
                    let Some(recording) = recording_of(event) else { return Default::default() };
                    [
                        recording.id.to_string(),
                        output::local_time(event.time),
                        recording.seconds.to_string(),
                        recording.actor.clone(),
                    ]
                },
            ),
            Self::Save { name, id, file } => {
                client.download(request(&client, &name, id), &file).await
            }
            Self::Play { name, id, speed } => {
                ensure!((0.01..=1000.0).contains(&speed), "--speed goes from 0.01 to 1000");
                let id = match id {
                    Some(id) => id,
                    None => newest(&client, &name).await?,
                };
                play(&client.send(request(&client, &name, id)).await?.text().await?, speed).await
            }
        }
    }
}

async fn list(client: &Client, name: &str) -> Result<Vec<Event>> {
    client.all(&["events"], &[("session", name), ("kind", "recording"), ("own", "true")]).await
}

async fn newest(client: &Client, name: &str) -> Result<Uuid> {
    let events = list(client, name).await?;
    let newest = events.last().and_then(recording_of);
    Ok(newest.with_context(|| format!("{name} has no recordings"))?.id)
}

fn recording_of(event: &Event) -> Option<&Recording> {
    if let Detail::Recording(recording) = &event.detail { Some(recording) } else { None }
}

fn request(client: &Client, name: &str, id: Uuid) -> RequestBuilder {
    client.request(Method::GET, &["sessions", name, "recordings", &id.to_string()])
}

/// The guest's bytes go to a model of a screen, and only what the model shows goes to the real
/// terminal. So the bytes cannot set the terminal's title or clipboard, or make it type an answer.
async fn play(cast: &str, speed: f64) -> Result<()> {
    let side = |count: Option<u64>| {
        NonZero::new(count.unwrap_or(0).min(LARGEST_SIDE.into()) as u16)
            .unwrap_or(NonZero::<u16>::MIN)
    };
    let mut lines = cast.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let header = lines.next().context("the recording is empty")?;
    let mut model =
        vt100::Parser::new(side(header["height"].as_u64()), side(header["width"].as_u64()), 0);
    let mut stdout = std::io::stdout();
    let mut shown = None;
    let mut played = 0.0;
    for line in lines {
        let at = line[0].as_f64().unwrap_or(played);
        let text = line[2].as_str().unwrap_or_default();
        match text.split_once('x').filter(|_| line[1] == "r") {
            Some((columns, rows)) => {
                model.set_size(side(rows.parse().ok()), side(columns.parse().ok()))
            }
            None => model.process(text.as_bytes()),
        }
        if stdout.is_terminal() {
            let pause = (at - std::mem::replace(&mut played, at)).clamp(0.0, LONGEST_PAUSE_SECONDS);
            tokio::time::sleep(Duration::from_secs_f64(pause / speed)).await;
            let screen = model.screen();
            let drawing =
                match shown.replace(screen.clone()).filter(|before| before.size() == screen.size())
                {
                    Some(before) => screen.contents_diff(&before),
                    None => format!("\x1b[H\x1b[J{}", screen.contents_formatted()),
                };
            stdout.write_all(drawing.as_bytes()).and_then(|()| stdout.flush())?;
        }
    }
    match shown {
        Some(_) => writeln!(stdout, "\x1b[m\x1b[?25h")?,
        None => model.screen().contents().lines().for_each(output::line),
    }
    Ok(())
}
