//! Checking an exported file, which is one trail or a *collection* of several.
//!
//! A collection has an excerpt of each trail, and each excerpt is checked as [`chain`](crate::chain) says. The
//! collection's own end signs every line before it, so that no excerpt can be left out.
//!
//! ```text
//! PaddockAuditCollection, { Excerpt, the trail's lines up to its End }, { Entry }, CollectionEnd
//! ```

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::chain::{
    Anchors, Claim, FORMAT, Occasion, Selection, Signed, SigningKey, Verified, Verifier,
};

/// The lines of a collection that are not a trail's own.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Frame {
    PaddockAuditCollection {
        format: u32,
        selection: Selection,
    },
    /// The trail's next lines follow its event `after`, whose hash is `hash`.
    Excerpt {
        trail: Uuid,
        after: i64,
        #[serde(with = "hex")]
        hash: Vec<u8>,
    },
    /// A team's event of administration. That chain runs through every team, so only the end vouches for an entry.
    Entry(Box<RawValue>),
    CollectionEnd(Signed),
}

/// The running hash of a collection's lines.
#[derive(Default)]
pub struct Seal {
    digest: Sha256,
    lines: i64,
}

impl Seal {
    pub fn add(&mut self, line: &[u8]) {
        self.digest.update(line);
        self.digest.update(b"\n");
        self.lines += 1;
    }

    pub fn sign(&self, key: &SigningKey) -> Frame {
        Frame::CollectionEnd(self.with_claim(|claim| key.sign(claim)))
    }

    fn with_claim<T>(&self, take: impl FnOnce(&Claim<'_>) -> T) -> T {
        let hash = self.digest.clone().finalize();
        take(&Claim {
            trail: Uuid::nil(),
            seq: self.lines,
            hash: &hash,
            occasion: Occasion::Collection,
        })
    }
}

/// Checks a file a line at a time, in constant memory.
pub struct Reader {
    anchors: Arc<Anchors>,
    lines: u64,
    seal: Seal,
    /// The trail that is being read.
    trail: Option<Verifier>,
    /// The sums so far, if the file is a collection.
    collection: Option<Verified>,
}

impl Reader {
    pub fn new(anchors: Anchors) -> Self {
        Self {
            anchors: Arc::new(anchors),
            lines: 0,
            seal: Seal::default(),
            trail: None,
            collection: None,
        }
    }

    pub fn feed(&mut self, line: &[u8]) -> Result<(), String> {
        self.lines += 1;
        let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii();
        if !line.is_empty() {
            self.verify_line(line).map_err(|fault| format!("line {}: {fault}", self.lines))?;
            self.seal.add(line);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Verified, String> {
        let cut_off = format!("it is cut off at line {}", self.lines);
        match (self.collection, self.trail) {
            (Some(found), _) if found.exported_at.is_some() => Ok(found),
            (None, Some(trail)) => {
                trail.finish().map_err(|seq| format!("{cut_off}, after event {seq}"))
            }
            _ => Err(cut_off),
        }
    }

    fn verify_line(&mut self, line: &[u8]) -> Result<(), String> {
        if self.trail.is_none()
            && let Ok(frame) = serde_json::from_slice(line)
        {
            return self.verify_frame(frame);
        }
        if self.trail.is_none() && self.collection.is_some() {
            return Err("it is no line of a collection".to_owned());
        }
        self.trail.get_or_insert_with(|| Verifier::new(self.anchors.clone())).verify_line(line)?;
        if let Some(sums) = &mut self.collection
            && let Some(Ok(found)) = self.trail.take_if(|it| it.has_ended()).map(Verifier::finish)
        {
            sums.trails += 1;
            sums.events += found.events;
            sums.recordings += found.recordings;
            sums.checkpoints += found.checkpoints;
            sums.gaps += found.gaps;
            sums.heads += found.heads;
            sums.longest_unsigned_seconds =
                sums.longest_unsigned_seconds.max(found.longest_unsigned_seconds);
        }
        Ok(())
    }

    fn verify_frame(&mut self, frame: Frame) -> Result<(), String> {
        match (frame, &mut self.collection) {
            (_, Some(found)) if found.exported_at.is_some() => {
                return Err("something follows the end".to_owned());
            }
            (Frame::PaddockAuditCollection { format: FORMAT, selection }, None) => {
                self.collection =
                    Some(Verified { collection: Some(selection), ..Verified::default() });
            }
            (Frame::PaddockAuditCollection { .. }, None) => {
                return Err("a newer Paddock wrote it. Upgrade this one".to_owned());
            }
            (Frame::Excerpt { trail, after, hash }, Some(found)) => {
                let is_open_ended = found.collection.as_ref().is_some_and(|it| it.until.is_none());
                self.trail = Some(Verifier::of_excerpt(
                    self.anchors.clone(),
                    trail,
                    after,
                    hash,
                    is_open_ended,
                ));
            }
            (Frame::Entry(_), Some(found)) => found.events += 1,
            (Frame::CollectionEnd(signed), Some(found)) => {
                let key = self.seal.with_claim(|claim| {
                    self.anchors.signer(claim, &signed).map(ToString::to_string)
                });
                found.signed_by = key.filter(|_| signed.seq == self.seal.lines).ok_or(
                    "the last signature does not fit. A trail or an entry has been changed or removed, or the key is another server's or has been rotated",
                )?;
                found.exported_at = Some(signed.time);
            }
            _ => return Err("it does not belong there".to_owned()),
        }
        Ok(())
    }
}
