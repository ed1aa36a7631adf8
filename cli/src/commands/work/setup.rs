//! What a new session still needs once it has the folder. Each step is tried until it has succeeded once.

use std::io::{BufRead, BufReader, Read, Write};

use anyhow::{Context, Result, anyhow};
use paddock_client::{error::unless_missing, output};
use paddock_protocol::api::{Job, StartScript};
use paddock_text::devcontainer::LIFECYCLE;
use reqwest::Method;

use super::{
    link::Link,
    pipes::{Output, Remote, is_dropped},
    record::{REPO, Step},
};
use crate::commands::runs::project::{FILE, Project};

const MAX_LINE_BYTES: u64 = 4096;
const WRITE_FILE: &str = r#"cd && mkdir -p -- "$(dirname -- "$1")" && cat >"$1""#;

pub fn finish(link: &mut Link) -> Result<()> {
    while let Some(&step) = link.record.steps_left.first() {
        // The file is read anew, so that a failed step can be mended. These keys need no trust.
        let keys = || anyhow::Ok(Project::find(link.record.folder())?.unwrap_or_default().keys);
        match step {
            Step::Settings => write_settings(link)?,
            Step::Lifecycle => run_script(link, "devcontainer", lifecycle(&link.remote)?)?,
            Step::Install => run_script(link, "install", keys()?.install)?,
            Step::Setup => run_script(link, "setup", keys()?.setup)?,
        }
        link.record.steps_left.remove(0);
        link.record.save()?;
    }
    Ok(())
}

/// Only a template that was built from a dev container has lifecycle commands.
fn lifecycle(remote: &Remote) -> Result<Option<String>> {
    let info = remote.client.request(Method::GET, &["sessions", &remote.session, "files", "info"]);
    let found = remote.wait(remote.client.send(info.query(&[("path", LIFECYCLE)])));
    Ok(unless_missing(found)?.map(|_| format!("{LIFECYCLE} up")))
}

fn write_settings(link: &Link) -> Result<()> {
    for (path, content) in link.record.agent.iter().flat_map(|(_, agent)| &agent.files) {
        let (output, mut input) = link.remote.script(WRITE_FILE, &[path])?;
        input.write_all(content.as_bytes())?;
        input.end()?;
        output.finish().with_context(|| format!("cannot write the agent's {path}"))?;
    }
    Ok(())
}

/// The script is a job of the guest's, so it goes on if the laptop closes.
fn run_script(link: &Link, step: &str, script: Option<String>) -> Result<()> {
    let Some(script) = script.filter(|script| !script.trim().is_empty()) else { return Ok(()) };
    let remote @ Remote { client, session, .. } = &link.remote;
    let jobs: Vec<Job> = remote.wait(client.all(&["sessions", session, "processes"], &()))?;
    let is_sound = |job: &Job| job.ending.as_ref().is_none_or(|ending| ending.exit_code == 0);
    if !jobs.iter().any(|job| job.name.as_str() == step && is_sound(job)) {
        let start = StartScript { name: step.parse()?, script, cwd: Some(REPO.to_owned()) };
        remote.wait(client.post::<Job>(&["sessions", session, "scripts"], &start))?;
    }
    output::note(&format!("Running `{step}`…"));
    let (log, _input) = remote.open(&["processes", step, "attach"], &())?;
    let name = &link.record.reference;
    print(log.with_errors()).map_err(|error| match is_dropped(&error) {
        true => anyhow!("`{step}` was cut off: {error}. The same command carries on"),
        false => anyhow!(
            "`{step}` failed: {error}. `paddock denials {name}` gives the command that allows what it could \
             not reach, since the session keeps the grants that it was made with. `paddock ssh {name}` \
             lets you look. Mend that, or the scripts in {FILE}, and give the same command again"
        ),
    })
}

fn print(log: Output) -> Result<()> {
    let mut log = BufReader::new(log);
    let mut line = Vec::new();
    while (&mut log).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        // A progress bar redraws its line, and only its last state is shown.
        let text = String::from_utf8_lossy(line.trim_ascii_end());
        output::note(&format!(
            "  {}",
            text.rsplit('\r').next().unwrap_or_default().replace('\t', "    ")
        ));
        line.clear();
    }
    Ok(())
}
