//! Taking turns, medians, and the table.

use anyhow::{Context, Result};
use paddock_tests::World;

#[derive(Clone, Copy)]
pub enum Target {
    /// A multiple of the peer's figure.
    AtMost(f64),
    AtLeast(f64),
    /// In the row's unit.
    MoreByAtMost(f64),
}

pub struct Report {
    met: usize,
    missed: usize,
    /// Figures without a target, which follow the table.
    notes: Vec<String>,
}

impl Report {
    pub fn start() -> Self {
        println!("| Work | Paddock | Peer | Result | Target | |\n|---|---|---|---|---|---|");
        Self { met: 0, missed: 0, notes: Vec::new() }
    }

    pub fn row(&mut self, work: &str, unit: &str, [ours, peer]: [f64; 2], target: Target) {
        let ratio = format!("{:.2}x", ours / peer);
        let (is_met, result, target) = match target {
            Target::AtMost(most) => (ours <= peer * most, ratio, format!("at most {most}x")),
            Target::AtLeast(least) => (ours >= peer * least, ratio, format!("at least {least}x")),
            Target::MoreByAtMost(more) => (
                ours <= peer + more,
                format!("{:+.1} {unit}", ours - peer),
                format!("at most +{more} {unit}"),
            ),
        };
        let verdict = self.judge(is_met);
        println!(
            "| {work} | {} {unit} | {} {unit} | {result} | {target} | {verdict} |",
            figure(ours),
            figure(peer)
        );
    }

    /// For work that no other program does.
    pub fn row_without_peer(&mut self, work: &str, unit: &str, ours: f64, most: f64) {
        let verdict = self.judge(ours <= most);
        println!("| {work} | {} {unit} | | | at most {most} {unit} | {verdict} |", figure(ours));
    }

    fn judge(&mut self, is_met: bool) -> &'static str {
        *if is_met { &mut self.met } else { &mut self.missed } += 1;
        if is_met { "met" } else { "**missed**" }
    }

    pub fn note(&mut self, text: String) {
        self.notes.push(text);
    }

    pub fn finish(self) {
        self.notes.iter().for_each(|note| println!("\n{note}"));
        println!("\n{} targets met, {} missed", self.met, self.missed);
    }
}

pub fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0))
}

/// Runs `round` once to warm up and then `rounds` times, and returns the median of each of its figures.
pub fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    round()?;
    let all = (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|column| percentile(all.iter().map(|figures| figures[column]), 50)))
}

pub fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() * percent / 100]
}

pub fn numbers(text: &str) -> Result<Vec<f64>> {
    text.split_whitespace()
        .map(|word| word.parse().with_context(|| format!("not figures: {text}")))
        .collect()
}

pub fn number(text: &str) -> Result<f64> {
    numbers(text)?.pop().context("no figure was printed")
}

/// Times a script, without the time that entering the world takes.
pub fn milliseconds(world: &World, script: &str) -> Result<f64> {
    let times = numbers(
        &world.run(&format!("echo $EPOCHREALTIME; {{ {script}\n}} >&2; echo $EPOCHREALTIME")).ok(),
    )?;
    Ok((times[1] - times[0]) * 1e3)
}
