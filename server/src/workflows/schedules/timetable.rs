//! When a schedule's turns come. Everything here is pure.
//!
//! A time of day that the clocks skip comes at the end of the gap, and a time that they repeat comes once.

use std::fmt;

use chrono::{DateTime, NaiveTime, Timelike, Utc};
use chrono_tz::{TZ_VARIANTS, Tz};
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use paddock_protocol::text::quoted;

use crate::error::{Error, Result};

const MAX_CRON_BYTES: usize = 200;

pub struct Timetable {
    line: String,
    cron: Cron,
    zone: Tz,
}

impl Timetable {
    pub fn parse(line: &str, zone: &str) -> Result<Self> {
        let line = Vec::from_iter(line.split_whitespace()).join(" ");
        let invalid = |why: &dyn fmt::Display| {
            Error::invalid(format!(
                "{} is not a cron line ({why}). Write the minute, hour, day, month and day of the week, such as '0 22 * * 1-5'",
                quoted(&line)
            ))
        };
        if line.len() > MAX_CRON_BYTES || line.contains(|c: char| c.is_control() || !c.is_ascii()) {
            return Err(invalid(&"it has at most 200 plain characters"));
        }
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(&line).map_err(|error| invalid(&error))?;
        let known = TZ_VARIANTS.iter().find(|known| known.name().eq_ignore_ascii_case(zone.trim()));
        let zone = *known.ok_or_else(|| {
            Error::invalid(format!(
                "{} is not a time zone. Write one like Europe/Berlin, America/New_York or UTC",
                quoted(zone)
            ))
        })?;
        Ok(Self { line, cron, zone })
    }

    pub fn cron(&self) -> String {
        self.line.clone()
    }

    pub fn time_zone(&self) -> String {
        self.zone.name().to_owned()
    }

    pub fn next_after(&self, time: DateTime<Utc>) -> Result<DateTime<Utc>> {
        let next = self.cron.find_next_occurrence(&time.with_timezone(&self.zone), false);
        let never = |_| {
            Error::invalid(format!(
                "the cron line {} never fires, since no date matches it",
                quoted(&self.line)
            ))
        };
        Ok(next.map_err(never)?.to_utc().with_nanosecond(0).unwrap_or_default())
    }

    /// When a run stops that was `due` and starts `now`. A run that is late gets no more time than it would have had.
    pub fn deadline(
        &self,
        until: NaiveTime,
        due: DateTime<Utc>,
        now: DateTime<Utc>,
    ) -> Result<DateTime<Utc>> {
        let daily =
            Self::parse(&format!("{} {} * * *", until.minute(), until.hour()), self.zone.name())?;
        Ok(daily.next_after(now)?.min(now + (daily.next_after(due)? - due)))
    }
}

impl fmt::Display for Timetable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.line, self.zone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utc(text: &str) -> DateTime<Utc> {
        format!("{text}:00Z").parse().unwrap()
    }

    /// The next three turns, in UTC. Each is asked for a moment after the one before, as a server would.
    fn turns(line: &str, after: &str) -> [String; 3] {
        let timetable = Timetable::parse(line, " europe/berlin").unwrap();
        let mut time = utc(after);
        [(); 3].map(|()| {
            time = timetable.next_after(time + chrono::TimeDelta::milliseconds(1500)).unwrap();
            time.format("%d %H:%M").to_string()
        })
    }

    #[test]
    fn a_time_of_day_comes_once_each_day_when_the_clocks_change() {
        assert_eq!(turns("0  22 * * *", "2027-03-26T22:00"), ["27 21:00", "28 20:00", "29 20:00"]);
        assert_eq!(turns("30 2 * * *", "2027-03-26T22:00"), ["27 01:30", "28 01:00", "29 00:30"]);
        assert_eq!(turns("30 2 * * *", "2027-10-29T22:00"), ["30 00:30", "31 00:30", "01 01:30"]);
        assert_eq!(
            turns("30 2,14 * * *", "2027-10-30T22:00"),
            ["31 00:30", "31 13:30", "01 01:30"]
        );
        assert_eq!(turns("0 * * * *", "2027-10-30T23:30"), ["31 00:00", "31 01:00", "31 02:00"]);
        // A server that comes back in the repeated hour has had that night's turn.
        assert_eq!(turns("30 2 * * *", "2027-10-31T01:10")[0], "01 01:30");
    }

    #[test]
    fn a_late_run_gets_no_more_time_than_its_turn_had() {
        let timetable = Timetable::parse("0 22 * * *", "UTC").unwrap();
        let until = NaiveTime::from_hms_opt(7, 0, 0).unwrap();
        let deadline = |now| timetable.deadline(until, utc("2027-01-01T22:00"), utc(now)).unwrap();
        assert_eq!(deadline("2027-01-02T03:00"), utc("2027-01-02T07:00"));
        assert_eq!(deadline("2027-01-02T09:00"), utc("2027-01-02T18:00"));
    }

    #[test]
    fn what_cannot_fire_is_refused() {
        for (line, zone, words) in [
            ("0 0 30 2 *", "UTC", "never fires"),
            ("0 0 * * * *", "UTC", "not a cron line"),
            ("61 * * * *", "UTC", "not a cron line"),
            ("", "UTC", "not a cron line"),
            ("0 0 * * *", "Mars/Olympus", "not a time zone"),
        ] {
            let next =
                Timetable::parse(line, zone).and_then(|it| it.next_after(DateTime::UNIX_EPOCH));
            assert!(next.unwrap_err().to_string().contains(words), "{line}");
        }
    }
}
