//! What a command did, and waiting for conditions instead of for time.

use std::{
    fmt::{self, Debug},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::logs::tail;

/// How long to wait for a condition. The time is generous, since it runs out only when a test is
/// failing anyway.
fn patience() -> Duration {
    let seconds = std::env::var("TEST_PATIENCE").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(240))
}

#[must_use]
pub struct Outcome {
    pub command: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        writeln!(f, "`{command}` ended with {status}")?;
        write!(f, "--- stdout\n{}--- stderr\n{}", tail(stdout), tail(stderr))
    }
}

impl Outcome {
    /// Returns the output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
    }

    /// The command must have failed, and said all of `words`.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(
            self.status != 0 && words.iter().all(|word| said.contains(word)),
            "wanted {words:?}: {self:#?}"
        );
    }
}

/// Calls `look` until its result is good. A failure shows the last result.
#[track_caller]
pub fn eventually<T: Debug>(mut look: impl FnMut() -> T, is_good: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    let mut pause = Duration::from_millis(20);
    loop {
        let seen = look();
        if is_good(&seen) {
            return seen;
        }
        assert!(started.elapsed() < patience(), "gave up waiting. Last seen: {seen:#?}");
        sleep(pause);
        pause = pause.mul_f32(1.3).min(Duration::from_secs(1));
    }
}

/// Whether `value` has every field of `pattern`, with the same value.
pub fn matches(value: &Value, pattern: &Value) -> bool {
    pattern
        .as_object()
        .is_some_and(|fields| fields.iter().all(|(name, wanted)| value[name] == *wanted))
}
