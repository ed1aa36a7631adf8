//! Tables for a terminal, as both the CLI and the gateway print them. Each function returns lines that are safe to
//! print.

use chrono::{DateTime, Utc};
use paddock_protocol::{
    api::{Report, Run, RunState, Session, SessionState, wire_name},
    text::printable,
};

use crate::{ReportText, RunText, first_sentence, money};

/// Puts a time in the reader's zone, where that is known.
pub type ShowTime = fn(DateTime<Utc>) -> String;

pub fn align<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<[String; N]> =
        rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        // `format!` takes no width past 65,535, and a guest's text can be longer.
        let padded = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count() + 2)
        };
        let cells = row.iter().zip(widths).map(padded);
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn sessions(sessions: &[Session], time: ShowTime) -> Vec<String> {
    let headings = ["NAME", "TEAM", "STATE", "CPUS", "MEMORY", "DISK", "OWNER", "CREATED"];
    let rows = sessions.iter().map(|session| {
        [
            session.name.clone(),
            session.team.clone(),
            session_state(session),
            session.size.cpus.to_string(),
            session.size.memory.to_string(),
            session.size.disk.to_string(),
            session.owner.clone(),
            time(session.created_at),
        ]
    });
    align(std::iter::once(headings.map(String::from)).chain(rows))
}

pub fn session_state(session: &Session) -> String {
    let exists = session.state != SessionState::Deleted;
    let remarks = [
        (session.quarantined, " (quarantined)"),
        (session.evidence_of.is_some(), " (evidence, no network)"),
        (exists && !session.host_online, " (host offline)"),
        (exists && session.archived, " (archived)"),
        (!session.audit_healthy, " (audit unhealthy)"),
    ];
    let remarks = remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark));
    wire_name(&session.state) + &remarks.collect::<String>()
}

/// The last column is there only while a run waits.
pub fn runs<'a>(runs: impl IntoIterator<Item = &'a Run>, time: ShowTime) -> Vec<String> {
    let rows = Vec::from_iter(runs.into_iter().map(|run| {
        [
            run.name.clone(),
            run.status(),
            Vec::from_iter(run.warnings.iter().map(|warning| warning.code.as_str())).join(","),
            run.check_result().to_owned(),
            run.changes(),
            money(run.cost_usd),
            run.owner.clone(),
            time(run.created_at),
            run.reason
                .as_deref()
                .filter(|_| run.state != RunState::Ended)
                .map_or(String::new(), |reason| first_sentence(reason).to_owned()),
        ]
    }));
    let waits =
        if rows.iter().all(|[.., reason]| reason.is_empty()) { "" } else { "WAITS BECAUSE" };
    let headings =
        ["NAME", "STATUS", "WARNINGS", "CHECK", "CHANGES", "COST", "OWNER", "STARTED", waits];
    align(std::iter::once(headings.map(String::from)).chain(rows))
}

/// How a run has ended, or how it is doing.
pub fn summary(run: &Run) -> Vec<String> {
    let text =
        format!("{} {}: {}", run.name, run.status(), run.reason.as_deref().unwrap_or_default());
    text.lines().map(printable).chain(warnings(run, "  warning")).collect()
}

pub fn warnings(run: &Run, label: &str) -> Vec<String> {
    run.warnings.iter().map(|warning| printable(&format!("{label}: {}", warning.text))).collect()
}

pub fn report(report: &Report) -> Vec<String> {
    let rows = report.rows().into_iter().flat_map(|(label, lines)| {
        lines
            .into_iter()
            .enumerate()
            .map(move |(index, line)| [format!("  {}", if index == 0 { label } else { "" }), line])
    });
    let title = printable(&format!("{}: {}", report.run.name, report.run.status()));
    [vec![title], warnings(&report.run, "  warning"), align(rows)].concat()
}
