//! What to say of a job that has failed in a guest that ran out of memory or disk.

use chrono::{DateTime, Utc};
use paddock_protocol::{Mebibytes, Resources, shortage::LastShortages, text::quoted};

/// How the C library words `ENOSPC`, in lower case, as Go and Node have it.
const NO_SPACE: &str = "no space left on device";
/// How the log's line starts that has an explanation.
const NOTE: &str = "paddock: The guest says that ";
const MAX_NAME_CHARS: usize = 32;

/// Names each shortage since the job's start, and the flag to raise. `last_lines` shows a disk that was
/// full only for a moment, and serves with an agent that is too old to keep [`LastShortages`].
pub fn explain(
    last: &LastShortages,
    started_at: DateTime<Utc>,
    last_lines: &str,
    size: Resources,
) -> Option<String> {
    let raise = |flag: &str, Mebibytes(now): Mebibytes| {
        format!("Start the run with more, such as `--{flag} {}`", Mebibytes(now.saturating_mul(2)))
    };
    let mut sentences = Vec::new();
    if let Some((_, victim)) = last.killed.as_ref().filter(|(at, _)| *at >= started_at) {
        sentences.push(format!(
            "The guest says that it ran out of memory at {}, and that its kernel killed {}. {}",
            size.memory,
            quoted(&String::from_iter(victim.name.chars().take(MAX_NAME_CHARS))),
            raise("memory", size.memory)
        ));
    }
    if last.disk_full_at >= Some(started_at) || last_lines.to_lowercase().contains(NO_SPACE) {
        sentences.push(format!(
            "The guest says that its disk of {} was full. {}",
            size.disk,
            raise("disk", size.disk)
        ));
    }
    (!sentences.is_empty()).then(|| sentences.join(". "))
}

/// The explanation that a job's last lines end with, if they have one.
pub fn noted_in(last_lines: &str) -> Option<&str> {
    last_lines.lines().last().filter(|line| line.starts_with(NOTE))?.strip_prefix("paddock: ")
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;
    use paddock_protocol::shortage::Victim;

    use super::*;

    #[test]
    fn only_a_shortage_since_the_jobs_start_is_blamed() {
        let at = DateTime::UNIX_EPOCH;
        let later = at + TimeDelta::seconds(1);
        let size = Resources { cpus: 1, memory: Mebibytes(512), disk: Mebibytes(10 << 10) };
        let victim = Victim { pid: 7, uid: 1000, name: "cc1plus\n".to_owned() };
        let last = LastShortages { killed: Some((at, victim)), disk_full_at: Some(at) };

        let both = explain(&last, at, "", size).unwrap();
        for words in ["cc1plus", "`--memory 1G`", "`--disk 20G`"] {
            assert!(both.contains(words) && !both.contains('\n'), "{both}");
        }
        assert_eq!(explain(&last, later, "Killed", size), None);
        let passing =
            explain(&last, later, "ENOSPC: no space left on device, write", size).unwrap();
        assert!(passing.contains("--disk") && !passing.contains("--memory"), "{passing}");
    }
}
