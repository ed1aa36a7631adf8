//! What a failed test shows of its world, before that world is removed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::programs::programs;

const LINES_SHOWN: usize = 40;
const CHARACTERS_IN_A_LINE: usize = 500;

/// Prints the end of each log: the daemons', the mock internet's and those of background commands.
/// The whole files are kept in `target/tmp/failures`.
pub fn report(world: &Path) {
    let test = std::thread::current().name().unwrap_or("main").replace("::", "-");
    let kept = programs().with_file_name("tmp/failures").join(test);
    let _ = fs::remove_dir_all(&kept);
    let _ = fs::create_dir_all(&kept);
    for log in [world.to_owned(), world.join("up/logs")].iter().flat_map(|folder| logs_in(folder)) {
        let content = fs::read(&log).unwrap_or_default();
        let name = log.strip_prefix(world).unwrap_or(&log).display().to_string();
        if !content.is_empty() {
            eprintln!("==> {name} <==\n{}", tail(&String::from_utf8_lossy(&content)));
            let _ = fs::write(kept.join(name.replace('/', "-")), content);
        }
    }
    eprintln!("The whole logs are in {}", kept.display());
}

fn logs_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut logs: Vec<_> =
        entries.filter(|path| path.extension() == Some("log".as_ref())).collect();
    logs.sort();
    logs
}

/// The last lines of some output, each cut to a readable length, and unable to drive a terminal.
pub fn tail(text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    let last = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
    let shown = |line: &&str| {
        format!("{:.CHARACTERS_IN_A_LINE$}\n", paddock_protocol::text::printable(line))
    };
    last.iter().map(shown).collect()
}
