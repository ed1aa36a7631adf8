//! Rounds, their medians, and the table.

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

/// One figure from each round.
#[derive(Clone)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn median(&self) -> f64 {
        percentile(self.0.iter().copied(), 50)
    }

    pub fn map(&self, convert: impl Fn(f64) -> f64) -> Self {
        Self(self.0.iter().copied().map(convert).collect())
    }

    /// Compares each round with the peer's same round, which met the machine in the same state.
    fn compare(&self, peer: &Self, compare: fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&peer.0).map(|(ours, peer)| compare(*ours, *peer)).collect())
    }

    /// The range of the middle half of the rounds.
    fn spread(&self, show: impl Fn(f64) -> String) -> String {
        let [low, high] = [25, 75].map(|percent| show(percentile(self.0.iter().copied(), percent)));
        if self.0.len() == 1 { "one round".to_owned() } else { format!("{low} to {high}") }
    }
}

impl From<f64> for Series {
    fn from(only: f64) -> Self {
        Self(vec![only])
    }
}

pub struct Report {
    met: usize,
    missed: usize,
    /// Figures without a target, which follow the table.
    notes: Vec<String>,
}

impl Report {
    pub fn start() -> Self {
        println!("| Work | Paddock | Peer | Result | Spread | Target | |");
        println!("|---|---|---|---|---|---|---|");
        Self { met: 0, missed: 0, notes: Vec::new() }
    }

    pub fn row(&mut self, work: &str, unit: &str, [ours, peer]: &[Series; 2], target: Target) {
        let results = match target {
            Target::AtMost(_) | Target::AtLeast(_) => ours.compare(peer, |ours, peer| ours / peer),
            Target::MoreByAtMost(_) => ours.compare(peer, |ours, peer| ours - peer),
        };
        let (is_met, limit) = match target {
            Target::AtMost(most) => (results.median() <= most, format!("at most {most}x")),
            Target::AtLeast(least) => (results.median() >= least, format!("at least {least}x")),
            Target::MoreByAtMost(more) => {
                (results.median() <= more, format!("at most +{more} {unit}"))
            }
        };
        let show = |result: f64| match target {
            Target::AtMost(_) | Target::AtLeast(_) => format!("{result:.2}x"),
            Target::MoreByAtMost(_) => format!("{result:+.1} {unit}"),
        };
        let [ours, peer] = [ours, peer].map(|series| figure(series.median()));
        let result = show(results.median());
        let spread = results.spread(show);
        let verdict = self.judge(is_met);
        println!(
            "| {work} | {ours} {unit} | {peer} {unit} | {result} | {spread} | {limit} | {verdict} |"
        );
    }

    /// For work that no other program does.
    pub fn row_without_peer(&mut self, work: &str, unit: &str, ours: &Series, most: f64) {
        let verdict = self.judge(ours.median() <= most);
        let median = figure(ours.median());
        let spread = ours.spread(figure);
        println!("| {work} | {median} {unit} | | | {spread} | at most {most} {unit} | {verdict} |");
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

/// Runs `round` once to warm up and then `count` times, and returns a series for each of its figures.
pub fn rounds<const N: usize>(
    count: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[Series; N]> {
    round()?;
    let all = (0..count).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|column| Series(all.iter().map(|figures| figures[column]).collect())))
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

/// The seconds of CPU that these processes have used, with their children that have ended.
pub fn cpu_seconds(world: &World, pids: &str) -> Result<f64> {
    let stats = format!("for pid in {pids}; do cat /proc/$pid/stat || true; done");
    let sum = "{ sum += $14 + $15 + $16 + $17 } END { print sum / hz }";
    number(&world.run(&format!("{stats} | awk -v hz=$(getconf CLK_TCK) '{sum}'")).ok())
}
