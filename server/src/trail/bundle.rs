//! Exporting a trail. The format is in [`chain`].

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{Stream, stream};
use paddock_protocol::SessionId;
use paddock_trust::{
    bundle::Frame,
    chain::{self, Claim, Line, Occasion, Signed},
};
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::{
    error::Result,
    platform::{app::App, objects},
};

const PAGE_EVENTS: i64 = 50;

/// One trail, or a part of one, on its way out.
pub(super) struct Export {
    app: Arc<App>,
    session: Option<SessionId>,
    /// The sequence numbers to export: after the first number, up to the second.
    range: (i64, i64),
    last_hash: Vec<u8>,
    /// The id of the last event that has been written.
    written: i64,
    checkpoints: u64,
}

/// Exports the trail as it is now, and as it is stored. Checking that the events fit their hashes and
/// signatures is left to the reader.
pub async fn export(
    app: Arc<App>,
    session: Option<SessionId>,
) -> Result<impl Stream<Item = Result<Bytes>>> {
    let (export, pruned, hash) = Export::open(app, session).await?;
    let start = Line::PaddockAudit { format: chain::FORMAT, trail: export.trail(), pruned, hash };
    Ok(stream::try_unfold((Some(export), vec![start]), |(export, mut lines)| async move {
        let Some(mut export) = export else { return Ok(None) };
        let has_more = export.next_page(&mut lines).await?;
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, &line)?;
            bytes.push(b'\n');
        }
        Ok(Some((bytes.into(), (has_more.then_some(export), Vec::new()))))
    }))
}

impl Export {
    /// The whole trail. Also returns the signature for what retention has removed, and the hash at that point.
    async fn open(
        app: Arc<App>,
        session: Option<SessionId>,
    ) -> Result<(Self, Option<Signed>, Vec<u8>)> {
        // A signature past the head shows that the trail has been cut back.
        let head = sqlx::query!(
            r#"select greatest(seq, (select max(seq) from event_checkpoints where session_id = $1)) as "seq!", hash, pruned, pruned_hash
               from event_heads where session_id = $1"#,
            session.map_or(Uuid::nil(), |session| session.0)
        );
        let head = head.fetch_one(&app.db).await?;
        let pruned: Option<Signed> = head.pruned.map(serde_json::from_value).transpose()?;
        let after = pruned.as_ref().map_or(0, |signed| signed.seq);
        let export = Self {
            app,
            session,
            range: (after, head.seq),
            last_hash: head.hash,
            written: 0,
            checkpoints: 0,
        };
        Ok((export, pruned, head.pruned_hash))
    }

    /// A part of the trail, with the line that opens that part. The part starts with the event whose id is `first`. It
    /// goes on from the event `last` to the next signature, since only a signature shows that nothing was rewritten.
    pub(super) async fn excerpt(
        app: Arc<App>,
        session: Option<SessionId>,
        first: Option<i64>,
        last: Option<i64>,
    ) -> Result<(Self, Frame)> {
        let (mut export, _, mut hash) = Self::open(app, session).await?;
        let db = &export.app.db;
        let session = session.map(|session| session.0);
        let before = sqlx::query!(
            r#"(select id as "id!", seq as "seq!", hash as "hash!" from events where session_id = $1 and id < $2 order by id desc limit 1)
               union all
               (select id, seq, hash from events where session_id is null and $1 is null and id < $2 order by id desc limit 1)"#,
            session,
            first,
        );
        if let Some(before) = before.fetch_optional(db).await? {
            export.range.0 = before.seq;
            export.written = before.id;
            hash = before.hash;
        }
        let end = sqlx::query!(
            "select seq, hash from events
             where (session_id = $1 or (session_id is null and $1 is null)) and id > $2
               and seq = (select min(seq) from event_checkpoints where session_id = $3 and seq >= $4)
             order by id limit 1",
session, export.written, export.trail(), last,
);
        if last.is_some()
            && let Some(end) = end.fetch_optional(db).await?
        {
            export.range.1 = end.seq;
            export.last_hash = end.hash;
        }
        let start = Frame::Excerpt { trail: export.trail(), after: export.range.0, hash };
        Ok((export, start))
    }

    fn trail(&self) -> Uuid {
        self.session.map_or(Uuid::nil(), |session| session.0)
    }

    /// Returns whether more pages follow.
    pub(super) async fn next_page(&mut self, lines: &mut Vec<Line>) -> Result<bool> {
        let session = self.session.map(|session| session.0);
        let trail = self.trail();
        let rows = sqlx::query!(
            r#"select e.id as "id!", e.seq as "seq!", e.time as "time!", e.source as "source!", e.detail as "detail!",
                      e.hash as "hash!", c.time as "signed_at?", c.signature as "signature?"
               from ((select * from events where session_id = $1 and id > $2 order by id limit $4) union all
                     (select * from events where session_id is null and $1 is null and id > $2 order by id limit $4)) e
               left join event_checkpoints c on (c.session_id, c.seq) = ($5, e.seq)
               where e.seq <= $3 order by e.id"#,
            session,
            self.written,
            self.range.1,
            PAGE_EVENTS,
            trail,
        )
        .fetch_all(&self.app.db)
        .await?;
        if rows.is_empty() {
            let claim = Claim {
                trail,
                seq: self.range.1,
                hash: &self.last_hash,
                occasion: Occasion::End { after: self.range.0, checkpoints: self.checkpoints },
            };
            lines.push(Line::End(self.app.keys.signing.audit()?.current.sign(&claim)));
            return Ok(false);
        }
        for row in rows {
            let recording = row.detail["id"]
                .as_str()
                .and_then(|id| id.parse().ok())
                .filter(|_| row.detail["kind"] == "recording");
            let body = chain::canonical(session, row.seq, row.time, &row.source, row.detail);
            lines.push(Line::Event { hash: row.hash, body: RawValue::from_string(body)? });
            if let Some((session, id)) = self.session.zip(recording) {
                let cast = self.app.objects.bytes(&objects::recording(session, id)).await;
                // A recording that is missing or damaged is for the reader to notice.
                if let Some(error) = cast.as_ref().err().filter(|error| !error.is_refusal()) {
                    return Err(error.clone());
                }
                lines.extend(cast.ok().map(|cast| Line::Recording(BASE64_STANDARD.encode(cast))));
            }
            if let Some((time, signature)) = row.signed_at.zip(row.signature) {
                self.checkpoints += 1;
                lines.push(Line::Checkpoint(Signed { seq: row.seq, time, signature }));
            }
            self.written = row.id;
            // One recording at a time is enough to hold in memory.
            if recording.is_some() {
                break;
            }
        }
        Ok(true)
    }
}
