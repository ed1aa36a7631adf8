//! What commands read from the user: files, secrets and answers.

use std::{
    io::{IsTerminal, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use paddock_client::output;
use paddock_text::{config, encoding};

/// From a hidden prompt, or from standard input if that is no terminal.
pub fn read_secret(prompt: &str) -> Result<String> {
    const MAX_BYTES: usize = 64 * 1024;
    let text = if can_ask() {
        rpassword::prompt_password(prompt)?
    } else {
        let mut bytes = Vec::new();
        std::io::stdin().take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_BYTES, "the input is longer than {MAX_BYTES} bytes");
        encoding::decode(&bytes).context("the input is not text")?
    };
    ensure!(!text.trim().is_empty(), "nothing was given on standard input or at the prompt");
    Ok(text.trim().to_owned())
}

/// A file as its editor saved it, or with `-` standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let file: Box<dyn Read> = if path == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path)?)
        };
        config::read(file)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Without a terminal nothing prompts.
pub fn can_ask() -> bool {
    std::io::stdin().is_terminal()
}

pub fn confirm(question: &str) -> Result<bool> {
    output::note(&format!("{question} [y/N]"));
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(answer.trim().to_ascii_lowercase().starts_with('y'))
}
