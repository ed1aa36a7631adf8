//! The flags that `run` and `continue` share.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::git;
use crate::commands::input::read_text;

#[derive(Args)]
pub struct Prompt {
    /// The agent's task
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the agent's task from this file, or with - from standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
}

/// What becomes of a folder's changes that are not committed.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Uncommitted {
    /// Start from the files as they are, untracked ones too. Ignored files stay here
    Send,
    /// Start from the last commit
    Leave,
}

impl Prompt {
    pub fn file(&self) -> Option<&PathBuf> {
        self.prompt_file.as_ref()
    }

    pub fn read(self) -> Result<Option<String>> {
        let Some(file) = &self.prompt_file else { return Ok(self.prompt) };
        git::refuse_link_out(file)?;
        read_text(file).map(Some)
    }
}
