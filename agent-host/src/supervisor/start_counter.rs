//! Numbers the supervisor's starts.
//!
//! Reports are numbered from the start's number, and a server drops any report that is numbered
//! below the last. So the counter must never fall. The counter is kept in two files, and never lags
//! the clock, which covers the loss of both files.

use std::path::Path;

use anyhow::Result;
use chrono::{DateTime, Utc};

use crate::platform::records;

const FILES: [&str; 2] = ["runs.json", "runs-copy.json"];
const START_OF_2026: i64 = 1_767_225_600;

/// Returns a number above that of every earlier start.
pub fn advance(state_dir: &Path, now: DateTime<Utc>) -> Result<u32> {
    let paths = FILES.map(|file| state_dir.join(file));
    let load = |path: &Path| {
        records::load::<u32>(path).inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten()
    };
    let last = paths.iter().filter_map(|path| load(path)).max().unwrap_or(0);
    let by_clock = u32::try_from(now.timestamp() - START_OF_2026).unwrap_or(0);
    let start = by_clock.max(last.saturating_add(1));
    paths.iter().try_for_each(|path| records::save(path, &start))?;
    Ok(start)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn start_at(folder: &Path, seconds: i64) -> u32 {
        advance(folder, DateTime::from_timestamp(START_OF_2026 + seconds, 0).unwrap()).unwrap()
    }

    #[test]
    fn the_counter_rises_with_one_file_lost_and_the_clock_set_back() {
        let folder = tempfile::tempdir().unwrap();
        let mut last = start_at(folder.path(), 1000);
        for file in FILES {
            fs::write(folder.path().join(file), "").unwrap();
            assert_eq!(start_at(folder.path(), -5), last + 1);
            fs::remove_file(folder.path().join(file)).unwrap();
            assert_eq!(start_at(folder.path(), 5), last + 2);
            last += 2;
        }
    }

    #[test]
    fn the_clock_covers_the_loss_of_both_files() {
        let folder = tempfile::tempdir().unwrap();
        let last = start_at(folder.path(), 1000);
        FILES.iter().for_each(|file| fs::remove_file(folder.path().join(file)).unwrap());
        assert!(start_at(folder.path(), 1001) > last);
    }
}
