//! Copying the files that `--artifact` names out of a session. The guest lists its files, the server chooses among
//! them, and the guest then sends their contents one after another, so the server reads no archive of a guest's.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use glob::Pattern;
use paddock_protocol::{SessionId, api::SessionState};

use super::guest::{Guest, input};
use crate::{
    error::{Error, Result, RunError},
    platform::{app::App, clock},
    sessions,
    workflows::{
        runs::{
            machine::Event,
            progress::Artifacts,
            protected::{matches_any, pattern},
            run::{REPO, StoredRun},
            setback::unless_worth_waiting,
        },
        shell::busybox_script,
    },
};

const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 1000;
const MAX_PATH_BYTES: usize = 512;
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// The second argument is the name of a folder to leave out. An unreadable folder is no reason to keep nothing.
const LIST: &str = r#"cd "$1" || exit
    "$0" find . -xdev \( -name .git -o -name "$2" \) -prune -o -type f -exec "$0" stat -c '%s %n' {} + 2>/dev/null || true"#;
/// A file that has changed since it was listed still takes the room that it was given.
const COPY: &str = r#"cd "$1" || exit
    while IFS= read -r line; do
        "$0" cat "./${line#* }" /dev/zero 2>/dev/null | "$0" head -c "${line%% *}"
    done"#;

pub fn patterns(globs: &[String]) -> Result<Vec<Pattern>> {
    globs.iter().map(|glob| pattern(glob)).collect()
}

pub async fn keep_agents(app: &Arc<App>, run: &StoredRun) -> Result<()> {
    let artifacts = collect(app, run, run.session()?).await?;
    run.store(app, Event::ArtifactsKept { artifacts, is_from_check: false }).await
}

pub async fn keep_checks(app: &Arc<App>, run: &StoredRun, checker: SessionId) -> Result<()> {
    let artifacts = collect(app, run, checker).await?;
    run.store(app, Event::ArtifactsKept { artifacts, is_from_check: true }).await
}

/// Files that cannot be kept do not fail the run, whose report says what is missing.
async fn collect(app: &Arc<App>, run: &StoredRun, session: SessionId) -> Result<Artifacts> {
    let copied = match sessions::load(&app.db, session).await?.session.state {
        SessionState::Running => clock::timeout(TIME_LIMIT, copy(app, run, session)).await,
        _ => Some(Err(RunError::step_failed("the session was not running"))),
    };
    let copied =
        copied.unwrap_or_else(|| Err(RunError::step_failed("it took more than ten minutes")));
    Ok(unless_worth_waiting(run, copied)?.unwrap_or_else(|why| Artifacts {
        omission: Some(format!("they could not be copied: {why}")),
        ..Artifacts::default()
    }))
}

async fn copy(app: &Arc<App>, run: &StoredRun, session: SessionId) -> Result<Artifacts> {
    let globs = &run.plan.request.artifacts;
    let guest = Guest::new(app, run, session);
    let skipped = Some("node_modules").filter(|name| !globs.iter().any(|glob| glob.contains(name)));
    let list = busybox_script(LIST, &[REPO, skipped.unwrap_or(".git")]);
    let listing = guest.text(list, stream::empty()).await?;
    let patterns = patterns(globs)?;
    let choice = tokio::task::spawn_blocking(move || choose(&listing, &patterns));
    let mut artifacts = choice.await.map_err(Error::internal)?;
    if artifacts.files.is_empty() {
        return Ok(artifacts);
    }
    let lines =
        String::from_iter(artifacts.files.iter().map(|(path, size)| format!("{size} {path}\n")));
    let total: u64 = artifacts.files.iter().map(|(_, size)| size).sum();
    let contents =
        guest.output(busybox_script(COPY, &[REPO]), input(lines), MAX_BYTES as usize).await?;
    let contents = app.objects.draft(contents).await?;
    if contents.metadata()?.len() != total {
        return Err(RunError::step_failed("their contents are not as long as they were listed"));
    }
    artifacts.object = Some(run.put_object(app, "artifacts", &contents).await?);
    Ok(artifacts)
}

/// Takes the smallest files first, so that one large file does not crowd out the others.
fn choose(listing: &str, patterns: &[Pattern]) -> Artifacts {
    let listed = listing.lines().filter_map(|line| {
        let (size, path) = line.split_once(" ./")?;
        Some((size.parse::<u64>().ok()?, path))
    });
    let mut matching = Vec::from_iter(listed.filter(|(_, path)| matches_any(patterns, path)));
    matching.sort_unstable();
    let mut room = MAX_BYTES;
    let fitting = matching.iter().filter(|(_, path)| is_plain(path)).map_while(|(size, path)| {
        room = room.checked_sub(*size)?;
        Some((path.to_string(), *size))
    });
    let mut files = Vec::from_iter(fitting.take(MAX_FILES));
    files.sort();
    let left_out = matching.len() - files.len();
    let omission = (left_out > 0).then(|| {
        format!(
            "{left_out} of {} files are past the limits of {} MiB and {MAX_FILES} files, or have unsafe names",
            matching.len(),
            MAX_BYTES >> 20
        )
    });
    Artifacts { object: None, files, omission }
}

/// The guest makes these paths up, and they become paths on a person's machine.
fn is_plain(path: &str) -> bool {
    let is_name =
        |name: &str| !["", ".", ".."].contains(&name) && !name.eq_ignore_ascii_case(".git");
    path.len() <= MAX_PATH_BYTES
        && path.split('/').all(is_name)
        && !path.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_paths_are_kept_and_only_within_the_limit() {
        let listing = format!(
            "{MAX_BYTES} ./shots/film.png\n3 ./shots/a b.png\n1 ./src/a.rs\n2 ./coverage/lcov/info\n\
             1 ./../up.png\n1 .//etc/x.png\n1 ./.GIT/hooks/x.png\n1 ./\x1b.png\n-1 ./minus.png\nnoise"
        );
        let chosen =
            choose(&listing, &patterns(&["*.png".to_owned(), "coverage".to_owned()]).unwrap());
        let files = [("coverage/lcov/info".to_owned(), 2), ("shots/a b.png".to_owned(), 3)];
        assert_eq!(chosen.files, files);
        assert!(chosen.omission.unwrap().starts_with("5 of 7 files are past the limits of 64 MiB"));
    }
}
