//! Results go to standard output, and progress and errors to standard error. Text from elsewhere
//! is made printable here, on its way out.

use std::{
    io::{IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use chrono::{DateTime, Local, Utc};
use indicatif::{ProgressBar, ProgressStyle};
use paddock_protocol::text::{printable, printable_code, printable_json};
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Format {
    pub json: bool,
}

impl Format {
    /// Prints `value` as JSON, or else has `for_people` print it.
    pub fn show<T: Serialize + ?Sized>(self, value: &T, for_people: impl FnOnce(&T)) -> Result<()> {
        if self.json {
            serde_json::to_string_pretty(value)?.lines().for_each(json_line);
        } else {
            for_people(value);
        }
        Ok(())
    }

    pub fn one<T: Serialize, const N: usize>(
        self,
        item: &T,
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.show(item, |item| table([headings.map(String::from), row(item)]))
    }

    /// Prints the one item that has `wanted` in its first column, for a `show` with no route of its own.
    /// `noun` is that command's group, such as `host`.
    pub fn find<T: Serialize, const N: usize>(
        self,
        noun: &str,
        wanted: &str,
        items: &[T],
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        let found = items.iter().find(|item| row(item)[0] == wanted);
        let found = found.with_context(|| {
            format!("there is no {noun} {wanted}. `paddock {noun} ls` lists them")
        })?;
        self.one(found, headings, row)
    }

    pub fn list<T: Serialize, const N: usize>(
        self,
        items: &[T],
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.show(items, |items| {
            table(std::iter::once(headings.map(String::from)).chain(items.iter().map(row)))
        })
    }
}

pub fn line(text: &str) {
    write(&printable(text));
}

/// Like [`line`], but keeps tabs.
pub fn code_line(text: &str) {
    write(&printable_code(text));
}

pub fn json_line(json: &str) {
    write(&printable_json(json));
}

fn write(text: &str) {
    if let Err(error) = writeln!(std::io::stdout(), "{text}") {
        // A reader such as `head` has seen enough. 141 is how a shell reports SIGPIPE.
        let is_pipe = error.kind() == std::io::ErrorKind::BrokenPipe;
        if !is_pipe {
            note(&format!("paddock: cannot write the output: {error}"));
        }
        std::process::exit(if is_pipe { 141 } else { 1 });
    }
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    lines(paddock_text::tables::align(rows));
}

pub fn lines(lines: Vec<String>) {
    lines.iter().for_each(|text| line(text));
}

pub fn note(text: &str) {
    for line in text.lines() {
        let _ = writeln!(std::io::stderr(), "{}", printable(line));
    }
}

pub fn print_error(error: &anyhow::Error) {
    note(&format!("paddock: {error:#}"));
}

pub fn local_time(time: DateTime<Utc>) -> String {
    time.with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
}

#[derive(Clone)]
pub struct Meter(Option<ProgressBar>);

impl Meter {
    pub fn set_total(&self, bytes: u64) {
        self.0.iter().for_each(|bar| bar.set_length(bytes));
        self.show("{wide_bar} {bytes} of {total_bytes}, {eta} left");
    }

    pub fn add(&self, bytes: usize) {
        self.0.iter().for_each(|bar| bar.inc(bytes as u64));
    }

    fn show(&self, figures: &str) {
        if let (Some(bar), Ok(style)) =
            (&self.0, ProgressStyle::with_template(&format!("{{spinner}} {{prefix}} {figures}")))
        {
            bar.set_style(style);
        }
    }
}

/// A long step: a spinner on a terminal, and a line for each change anywhere else.
pub struct Progress {
    title: String,
    spinner: Option<ProgressBar>,
    detail: String,
    started: Instant,
}

impl Progress {
    pub fn start(title: impl Into<String>) -> Self {
        let progress = Self::spinner(title);
        if progress.spinner.is_none() {
            note(&format!("{}…", progress.title));
        }
        progress
    }

    /// For a step that is usually brief. Only a terminal shows the step, and only until this is dropped.
    pub fn spinner(title: impl Into<String>) -> Self {
        let title = title.into();
        let spinner = std::io::stderr().is_terminal().then(|| {
            let style =
                ProgressStyle::with_template("{spinner} {prefix} ({elapsed}) {wide_msg:.dim}");
            let spinner = ProgressBar::new_spinner().with_prefix(printable(&title));
            spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(120));
            spinner
        });
        Self { title, spinner, detail: String::new(), started: Instant::now() }
    }

    /// A step with a count of bytes beside its title.
    pub fn transfer(title: String) -> (Self, Meter) {
        let progress = Self::start(title);
        let meter = progress.meter();
        (progress, meter)
    }

    pub fn meter(&self) -> Meter {
        let meter = Meter(self.spinner.clone());
        meter.show("{bytes} at {bytes_per_sec}");
        meter
    }

    pub fn detail(&mut self, detail: &str) {
        if detail == self.detail {
            return;
        }
        detail.clone_into(&mut self.detail);
        match &self.spinner {
            Some(spinner) => spinner.set_message(printable(detail)),
            None => note(&format!("  {detail}")),
        }
    }

    pub fn done(self) {
        if let Some(spinner) = &self.spinner {
            spinner.finish_and_clear();
            note(&format!("✓ {} ({:.1} s)", self.title, self.started.elapsed().as_secs_f32()));
        }
    }

    pub async fn around<T>(
        title: impl Into<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let progress = Self::start(title);
        work.await.inspect(|_| progress.done())
    }
}
