//! Exporting several trails, or a period. The format is in [`paddock_trust::bundle`].

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, stream};
use paddock_protocol::{SessionId, TeamId};
use paddock_trust::{
    bundle::{Frame, Seal},
    chain::{self, Selection},
};
use serde::Serialize;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::bundle::Export;
use crate::{error::Result, platform::app::App};

const PAGE_ENTRIES: i64 = 200;

/// Where one trail's events of the period lie.
struct Span {
    session_id: Option<Uuid>,
    first_id: i64,
    last_seq: i64,
}

struct Collection {
    app: Arc<App>,
    selection: Selection,
    spans: std::vec::IntoIter<Span>,
    current: Option<Export>,
    /// The team whose events of administration are still to be written, and the id of the last that has been.
    entries: Option<(TeamId, i64)>,
    seal: Seal,
    unsent: Vec<u8>,
}

/// `team` is the id of the selection's team. A selection with neither a team nor a session is of every trail.
pub async fn export(
    app: Arc<App>,
    team: Option<TeamId>,
    selection: Selection,
) -> Result<impl Stream<Item = Result<Bytes>>> {
    let spans = sqlx::query_as!(
        Span,
        r#"select session_id, min(id) as "first_id!", max(seq) as "last_seq!" from events
           where ($1::uuid is null or (team_id = $1 and session_id is not null)) and ($2::uuid is null or session_id = $2)
             and time >= coalesce($3::timestamptz, '-infinity') and time < coalesce($4::timestamptz, 'infinity')
           group by 1 order by 2"#,
        team.map(|team| team.0),
        selection.session,
        selection.since,
        selection.until,
    );
    let mut collection = Collection {
        spans: spans.fetch_all(&app.db).await?.into_iter(),
        app,
        selection: selection.clone(),
        current: None,
        entries: team.map(|team| (team, 0)),
        seal: Seal::default(),
        unsent: Vec::new(),
    };
    collection.write(&Frame::PaddockAuditCollection { format: chain::FORMAT, selection })?;
    Ok(stream::try_unfold(Some(collection), |collection| async move {
        let Some(mut collection) = collection else { return Ok(None) };
        let has_more = collection.write_page().await?;
        let bytes = std::mem::take(&mut collection.unsent);
        Ok(Some((bytes.into(), has_more.then_some(collection))))
    }))
}

impl Collection {
    /// Returns whether more pages follow.
    async fn write_page(&mut self) -> Result<bool> {
        if let Some(mut export) = self.current.take() {
            let mut lines = Vec::new();
            self.current = export.next_page(&mut lines).await?.then_some(export);
            lines.iter().try_for_each(|line| self.write(line))?;
        } else if let Some(Span { session_id, first_id, last_seq }) = self.spans.next() {
            // An end that the period leaves open is the trail's own, so that events which are missing there show.
            let first = self.selection.since.map(|_| first_id);
            let last = self.selection.until.map(|_| last_seq);
            let (export, start) =
                Export::excerpt(self.app.clone(), session_id.map(SessionId), first, last).await?;
            self.write(&start)?;
            self.current = Some(export);
        } else if let Some((team, after)) = self.entries {
            self.entries = self.write_entries(team, after).await?.map(|last| (team, last));
        } else {
            self.write(&self.seal.sign(&self.app.keys.signing.audit()?.current))?;
            return Ok(false);
        }
        Ok(true)
    }

    /// Returns the id of the last entry, if there was any.
    async fn write_entries(&mut self, team: TeamId, after: i64) -> Result<Option<i64>> {
        let rows = sqlx::query!(
            "select id, seq, time, source, detail from events
             where session_id is null and team_id = $1 and id > $2
               and time >= coalesce($3::timestamptz, '-infinity') and time < coalesce($4::timestamptz, 'infinity')
             order by id limit $5",
            team.0, after, self.selection.since, self.selection.until, PAGE_ENTRIES,
        );
        let mut last = None;
        for row in rows.fetch_all(&self.app.db).await? {
            let body = chain::canonical(None, row.seq, row.time, &row.source, row.detail);
            self.write(&Frame::Entry(RawValue::from_string(body)?))?;
            last = Some(row.id);
        }
        Ok(last)
    }

    fn write(&mut self, line: &impl Serialize) -> Result<()> {
        let line = serde_json::to_vec(line)?;
        self.seal.add(&line);
        self.unsent.extend(line);
        self.unsent.push(b'\n');
        Ok(())
    }
}
