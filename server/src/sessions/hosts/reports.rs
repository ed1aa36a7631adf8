//! Storing what a host says of itself and of its sessions.

use std::collections::HashMap;

use paddock_protocol::{
    HostId, SessionId,
    host_link::{Observed, Report, Stream, Unreadable},
};

use crate::{
    error::Result,
    platform::{
        app::App,
        changes::{Change, announce},
        runner::failures,
    },
    sessions::{
        approvals::intake,
        archive, lifecycle,
        restored::{self, ReportStatus},
        snapshots::outcomes,
        store::facts,
        stored, volumes,
    },
};

/// The newest report of each session, where that report could not be stored. Ending the link over one such
/// report would cut off all of the host's sessions.
#[derive(Default)]
pub struct UnsavedReports(HashMap<SessionId, Report>);

impl UnsavedReports {
    const JOB: &str = "storing hosts' reports";
    const MAX: usize = 1000;

    /// Stores a report, or keeps it for another try. Fails only where the link must end, after which the host
    /// sends every report again.
    pub async fn save(&mut self, app: &App, host: HostId, report: Report) -> Result<()> {
        let subject = stored::subject(&report.session.0);
        let has_failed_before = self.0.remove(&report.session).is_some();
        match save_report(app, host, &report).await {
            Ok(()) if has_failed_before => failures::clear(&app.db, Self::JOB, &subject).await,
            Ok(()) => {}
            Err(error) if error.is_database_away() || self.0.len() >= Self::MAX => {
                return Err(error);
            }
            Err(error) => {
                failures::report(&app.db, Self::JOB, &subject, &error).await;
                self.0.insert(report.session, report);
            }
        }
        Ok(())
    }

    pub async fn retry(&mut self, app: &App, host: HostId) -> Result<()> {
        for report in Vec::from_iter(self.0.values().cloned()) {
            self.save(app, host, report).await?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// A report that is late, repeated, or about another host's session changes nothing.
async fn save_report(app: &App, host: HostId, report: &Report) -> Result<()> {
    let mut tx = app.db.begin().await?;
    // A session is always locked before its facts.
    match restored::status_of(&mut tx, host, report).await? {
        ReportStatus::Known => {}
        ReportStatus::Confirmed => restored::confirm(&mut tx, report.session, host).await?,
        ReportStatus::Ignored => return Ok(()),
        ReportStatus::Ahead => {
            tx.rollback().await?;
            let intent = app.links.ask(host, Stream::Intent(report.session)).await;
            return restored::hold(&app.db, host, report, intent).await;
        }
    }
    if report.state == Observed::Released {
        archive::note_release(&mut tx, report.session, host).await?;
        return Ok(tx.commit().await?);
    }
    if facts::save_report(&mut tx, host, report).await? {
        outcomes::save(&mut tx, host, report).await?;
        if report.state == Observed::Stopped {
            lifecycle::note_stopped(&mut tx, report.session, report.revision.generation).await?;
        }
        if report.state == Observed::Deleted {
            volumes::release(&mut tx, report.session).await?;
        }
        if let Some(logbook) = &report.approvals {
            intake::save(&mut tx, &app.config, report.session, logbook).await?;
        }
        announce(&mut tx, Change::Fact { session: report.session }).await?;
    }
    Ok(tx.commit().await?)
}

/// Handles a report that cannot be read. The server no longer knows what the session is doing, so it has the
/// host hold the session.
pub async fn save_unreadable(app: &App, host: HostId, message: &Unreadable) -> Result<()> {
    tracing::error!(%host, "cannot read a host's message: {message}");
    let Some(session) = message.part("/report/session") else { return Ok(()) };
    let fault = format!(
        "the server cannot read its host's report ({message}). An admin must upgrade the server"
    );
    lifecycle::fail(&app.db, session, host, &fault).await?;
    match message.as_report(fault) {
        Some(report) => save_report(app, host, &report).await,
        None => Ok(()),
    }
}
