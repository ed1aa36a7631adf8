//! Tamper evidence: the hash chain of a trail, and the bundle that carries one out of the server.
//!
//! An event's hash is the SHA-256 of the hash before it, followed by the event's JSON. The server
//! signs the newest hash every few seconds, so whoever later rewrites the database cannot make the
//! old signatures fit. A bundle is one [`Line`] of JSON after another, and its last line is signed
//! too, so that the bundle cannot be cut short. The lines come in this order:
//!
//! ```text
//!                     .-- Event, Checkpoint --.
//!                     v                       |
//! PaddockAudit --> reading -------------------'
//!                   |  ^  \
//!      an Event of  |  |   `-- End --> finished: nothing may follow
//!      a recording  v  | Recording
//!             awaiting the recording
//! ```

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    str::FromStr,
    sync::Arc,
};

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use sha2::{Digest, Sha256};
use uuid::Uuid;

pub const FORMAT: u32 = 1;
/// A recording is the longest line.
pub const MAX_LINE_BYTES: usize = 16 << 20;

/// The hash of an event. The first event follows an empty hash.
pub fn link(previous: &[u8], event: &str) -> Vec<u8> {
    Sha256::new().chain_update(previous).chain_update(event).finalize().to_vec()
}

/// The bytes that are hashed. The bytes can be made again from what Postgres stores, and must never
/// change.
pub fn canonical(
    session: Option<Uuid>,
    seq: i64,
    time: DateTime<Utc>,
    source: &str,
    mut event: Value,
) -> String {
    if let Some(fields) = event.as_object_mut() {
        fields.insert("session".to_owned(), session.map(|id| id.to_string()).into());
        fields.insert("seq".to_owned(), seq.into());
        fields.insert("time".to_owned(), time.to_rfc3339_opts(SecondsFormat::Micros, true).into());
        fields.insert("source".to_owned(), source.into());
    }
    event.sort_all_objects();
    event.to_string()
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Line {
    /// `pruned` vouches for the events that retention has removed, and `hash` is the last one's.
    PaddockAudit {
        format: u32,
        trail: Uuid,
        pruned: Option<Signed>,
        #[serde(with = "hex")]
        hash: Vec<u8>,
    },
    Event {
        #[serde(with = "hex")]
        hash: Vec<u8>,
        body: Box<RawValue>,
    },
    /// A recording in base64, straight after its event.
    Recording(String),
    Checkpoint(Signed),
    End(Signed),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signed {
    pub seq: i64,
    pub time: DateTime<Utc>,
    #[serde(with = "hex")]
    pub signature: Vec<u8>,
}

/// What a signature says: that the trail had this hash after `seq` events.
pub struct Claim<'a> {
    /// A session's id, or the nil id for administration.
    pub trail: Uuid,
    pub seq: i64,
    pub hash: &'a [u8],
    pub occasion: Occasion,
}

#[derive(Clone, Copy)]
pub enum Occasion {
    Checkpoint,
    /// Retention has removed all up to here.
    Pruned,
    /// The end of a bundle that starts `after` an event.
    End {
        after: i64,
        checkpoints: u64,
    },
    /// The end of a [collection](crate::bundle). The claim's hash is that of the `seq` lines before the end.
    Collection,
}

/// A checkpoint with all that it vouches for, as a sink is sent it.
#[derive(Deserialize)]
pub struct Head {
    trail: Uuid,
    seq: i64,
    time: DateTime<Utc>,
    #[serde(with = "hex")]
    hash: Vec<u8>,
    #[serde(with = "hex")]
    signature: Vec<u8>,
}

/// What a bundle is checked against.
#[derive(Default)]
pub struct Anchors {
    keys: Vec<PublicKey>,
    /// Heads that were kept outside the server, by trail and event. A rewritten trail has a second head for an event.
    heads: HashMap<Uuid, BTreeMap<i64, Vec<Head>>>,
}

impl Anchors {
    pub fn new(keys: Vec<PublicKey>) -> Self {
        Self { keys, heads: HashMap::new() }
    }

    /// Fails unless one of the keys has signed the head.
    pub fn add_head(&mut self, head: Head) -> Result<(), String> {
        let Head { trail, seq, time, .. } = head;
        let claim = Claim { trail, seq, hash: &head.hash, occasion: Occasion::Checkpoint };
        self.signer(&claim, &Signed { seq, time, signature: head.signature.clone() }).ok_or_else(
            || format!("the head at event {seq} of {trail} is signed by none of the keys"),
        )?;
        self.heads.entry(trail).or_default().entry(seq).or_default().push(head);
        Ok(())
    }

    pub(crate) fn signer(&self, claim: &Claim<'_>, signed: &Signed) -> Option<&PublicKey> {
        let message = claim.message(signed.time);
        self.keys.iter().find(|key| key.has_signed(message.as_bytes(), &signed.signature))
    }

    fn heads(
        &self,
        trail: Uuid,
        seqs: impl std::ops::RangeBounds<i64> + Clone,
    ) -> impl Iterator<Item = &Head> {
        self.heads
            .get(&trail)
            .into_iter()
            .flat_map(move |heads| heads.range(seqs.clone()))
            .flat_map(|(_, heads)| heads)
    }
}

impl Claim<'_> {
    fn message(&self, time: DateTime<Utc>) -> String {
        let kind = match self.occasion {
            Occasion::Checkpoint => "checkpoint".to_owned(),
            Occasion::Pruned => "pruned".to_owned(),
            Occasion::Collection => "collection".to_owned(),
            Occasion::End { after, checkpoints } => format!("end {after} {checkpoints}"),
        };
        format!(
            "paddock-audit {FORMAT} {kind} {} {} {} {}",
            self.trail,
            self.seq,
            hex::encode(self.hash),
            time.timestamp()
        )
    }
}

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn from_seed(seed: &[u8]) -> Option<Self> {
        Ed25519KeyPair::from_seed_unchecked(seed).ok().map(Self)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().to_vec())
    }

    pub fn sign(&self, claim: &Claim<'_>) -> Signed {
        let time = chrono::SubsecRound::trunc_subsecs(Utc::now(), 0);
        Signed {
            seq: claim.seq,
            time,
            signature: self.sign_message(claim.message(time).as_bytes()),
        }
    }

    pub(crate) fn sign_message(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(message).as_ref().to_vec()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    /// What comes before an Ed25519 key in a SubjectPublicKeyInfo, by RFC 8410.
    const DER_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

    pub(crate) fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.0).verify(message, signature).is_ok()
    }

    /// As other tools read a key.
    pub fn to_pem(&self) -> String {
        let block = pem::Pem::new("PUBLIC KEY", [Self::DER_PREFIX, &self.0].concat());
        pem::encode_config(&block, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
    }

    /// Reads keys as they are displayed, or as PEM.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, &'static str> {
        if !text.contains("-----BEGIN") {
            return text.split_whitespace().map(str::parse).collect();
        }
        let key = |block: &pem::Pem| {
            block.contents().strip_prefix(Self::DER_PREFIX).map(|bytes| Self(bytes.to_vec()))
        };
        let keys = pem::parse_many(text).ok().and_then(|blocks| blocks.iter().map(key).collect());
        keys.ok_or("the PEM is not an Ed25519 public key")
    }
}

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let bytes = text.strip_prefix("ed25519:").and_then(|digits| hex::decode(digits).ok());
        bytes
            .filter(|bytes| bytes.len() == 32)
            .map(Self)
            .ok_or("a key is `ed25519:` and 64 hex digits")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", hex::encode(&self.0))
    }
}

/// Whose events a collection has, and from when.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub team: Option<String>,
    pub session: Option<Uuid>,
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
}

#[derive(Debug, Default, Serialize)]
pub struct Verified {
    /// The nil id for administration, and null for a collection.
    pub trail: Option<Uuid>,
    /// What a collection was asked to hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collection: Option<Selection>,
    pub trails: u64,
    /// How many of the heads that were kept elsewhere have been compared.
    pub heads: u64,
    /// The key that signed the export.
    pub signed_by: String,
    /// How many events retention has removed before the bundle's first.
    pub pruned: i64,
    pub events: i64,
    pub recordings: u64,
    pub checkpoints: u64,
    pub gaps: u64,
    /// The longest that an event went without a signature. Until the signature, the event could
    /// have been changed.
    pub longest_unsigned_seconds: i64,
    pub exported_at: Option<DateTime<Utc>>,
}

/// Checks one trail a line at a time, in constant memory.
#[derive(Default)]
pub(crate) struct Verifier {
    anchors: Arc<Anchors>,
    trail: Uuid,
    /// The event before the first one.
    after: i64,
    /// The trail is to go on until its export, and does not end with a period.
    is_open_ended: bool,
    seq: i64,
    hash: Vec<u8>,
    /// The SHA-256 of the recording that must come next.
    recording: Option<String>,
    unsigned_since: Option<DateTime<Utc>>,
    found: Verified,
}

#[derive(Deserialize)]
struct Body {
    seq: i64,
    time: DateTime<Utc>,
    kind: String,
    source: String,
    sha256: Option<String>,
}

impl Verifier {
    pub fn new(anchors: Arc<Anchors>) -> Self {
        Self { anchors, is_open_ended: true, ..Self::default() }
    }

    /// For the part of a trail that follows the event `after`, whose hash is `hash`.
    pub fn of_excerpt(
        anchors: Arc<Anchors>,
        trail: Uuid,
        after: i64,
        hash: Vec<u8>,
        is_open_ended: bool,
    ) -> Self {
        Self { anchors, trail, after, seq: after, hash, is_open_ended, ..Self::default() }
    }

    pub fn has_ended(&self) -> bool {
        self.found.exported_at.is_some()
    }

    /// Fails with the last event, unless the trail has ended.
    pub fn finish(self) -> Result<Verified, i64> {
        match self.has_ended() {
            true => Ok(Verified { trail: Some(self.trail), trails: 1, ..self.found }),
            false => Err(self.seq),
        }
    }

    pub fn verify_line(&mut self, line: &[u8]) -> Result<(), String> {
        let seq = self.seq;
        let line = serde_json::from_slice(line)
            .map_err(|_| format!("what follows event {seq} is no line of a bundle"))?;
        match (line, self.recording.take()) {
            _ if self.found.exported_at.is_some() => Err("something follows the end".to_owned()),
            (Line::Recording(data), Some(wanted)) => {
                self.found.recordings += 1;
                let is_same = BASE64_STANDARD
                    .decode(data)
                    .is_ok_and(|cast| hex::encode(Sha256::digest(cast)) == wanted);
                is_same
                    .then_some(())
                    .ok_or(format!("the recording of event {seq} has been changed"))
            }
            (_, Some(_)) => Err(format!("the recording of event {seq} is missing")),
            (Line::PaddockAudit { format: FORMAT, trail, pruned, hash }, _)
                if self.found.events == 0 =>
            {
                let after = pruned.as_ref().map_or(0, |signed| signed.seq);
                self.trail = trail;
                self.after = after;
                self.found.pruned = after;
                self.seq = after;
                self.hash = hash;
                pruned.map_or(Ok(()), |signed| self.verify_signature(&signed, Occasion::Pruned))
            }
            (Line::PaddockAudit { format, .. }, _) if format > FORMAT => {
                Err("a newer Paddock wrote it. Upgrade this one".to_owned())
            }
            (Line::Event { hash, body }, _) => self.verify_event(hash, body.get()),
            (Line::Checkpoint(signed), _) => {
                self.found.checkpoints += 1;
                self.verify_signature(&signed, Occasion::Checkpoint)
            }
            (Line::End(signed), _) => {
                self.found.exported_at = Some(signed.time);
                self.verify_signature(
                    &signed,
                    Occasion::End { after: self.after, checkpoints: self.found.checkpoints },
                )?;
                let mut lost = self.anchors.heads(self.trail, seq.saturating_add(1)..);
                match lost.find(|head| self.is_open_ended && head.time < signed.time) {
                    Some(head) => Err(format!(
                        "the trail ends at event {seq}, and a head shows that it once had {}",
                        head.seq
                    )),
                    None => Ok(()),
                }
            }
            _ => Err(format!("what follows event {seq} does not belong there")),
        }
    }

    fn verify_event(&mut self, hash: Vec<u8>, json: &str) -> Result<(), String> {
        let expected = self.seq.saturating_add(1);
        let body: Body =
            serde_json::from_str(json).map_err(|_| format!("event {expected} has been changed"))?;
        if body.seq != expected {
            return Err(format!(
                "event {expected} is missing or out of order. Event {} is in its place",
                body.seq
            ));
        } else if link(&self.hash, json) != hash {
            return Err(format!("event {expected} has been changed"));
        }
        for head in self.anchors.heads(self.trail, expected..=expected) {
            if head.hash != hash {
                return Err(format!(
                    "event {expected} or an earlier one has been rewritten since the head of {}",
                    head.time
                ));
            }
            self.found.heads += 1;
        }
        self.seq = expected;
        self.hash = hash;
        self.recording = body.sha256.filter(|_| body.kind == "recording");
        // A recording is dated by its start, and a guest's event by the guest.
        if self.recording.is_none() && body.source != "guest" {
            self.unsigned_since =
                Some(self.unsigned_since.map_or(body.time, |since| since.min(body.time)));
        }
        self.found.events += 1;
        self.found.gaps += u64::from(body.kind == "gap");
        Ok(())
    }

    fn verify_signature(&mut self, signed: &Signed, occasion: Occasion) -> Result<(), String> {
        let Self { anchors, trail, seq, hash, found, .. } = self;
        if signed.seq != *seq {
            return Err(format!(
                "this signature is for event {}, and comes after event {seq}. Events are missing or out of order",
                signed.seq
            ));
        }
        let Some(key) = anchors.signer(&Claim { trail: *trail, seq: *seq, hash, occasion }, signed)
        else {
            return Err(format!(
                "the signature after event {seq} does not fit. Something before it has been rewritten or removed, or the key is another server's or has been rotated"
            ));
        };
        found.signed_by = key.to_string();
        let waited =
            self.unsigned_since.take().map_or(TimeDelta::zero(), |since| signed.time - since);
        found.longest_unsigned_seconds = found.longest_unsigned_seconds.max(waited.num_seconds());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bundles that are already out there depend on exactly these bytes.
    #[test]
    fn what_is_hashed_never_changes() {
        let detail = serde_json::json!({"reason": "é\n", "kind": "gap", "lost": 2});
        let text = canonical(None, 1, DateTime::UNIX_EPOCH, "host", detail);
        assert_eq!(
            text,
            r#"{"kind":"gap","lost":2,"reason":"é\n","seq":1,"session":null,"source":"host","time":"1970-01-01T00:00:00.000000Z"}"#
        );
        let claim = Claim {
            trail: Uuid::nil(),
            seq: 1,
            hash: &[0xab],
            occasion: Occasion::End { after: 0, checkpoints: 2 },
        };
        assert_eq!(
            claim.message(DateTime::UNIX_EPOCH),
            format!("paddock-audit 1 end 0 2 {} 1 ab 0", Uuid::nil())
        );
    }
}
