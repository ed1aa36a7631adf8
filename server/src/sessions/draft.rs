//! A session that has been checked and is about to be written. Every way to make one ends here.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use paddock_protocol::{
    DiskRate, Mebibytes, Resources, SessionId, TeamId, UserId,
    api::{Labels, VolumeMount},
    host_link::{Capabilities, Goal, Image},
    run::Supervision,
};
use paddock_telemetry::trace;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{
    Stored,
    access::{self, Access},
    forks, lifecycle, placement, volumes,
};
use crate::{
    catalog::{quotas, templates::Origin},
    error::{Error, Result, if_taken},
    platform::changes::{Change, announce},
};

pub struct Draft {
    pub team: TeamId,
    pub owner: UserId,
    pub name: String,
    pub origin: Origin,
    pub size: Resources,
    pub part: Part,
    pub settings: Settings,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Ordinary,
    /// Its disk is about to come from a snapshot.
    Copy,
    Builder,
    Pooled(Uuid),
}

/// All that can be given to a VM which is already running, apart from `volumes`.
#[derive(Clone, Default)]
pub struct Settings {
    pub access: Access,
    pub private: bool,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub host_labels: Labels,
    pub disk_rate: DiskRate,
    pub volumes: Vec<VolumeMount>,
    pub idle_seconds: Option<u32>,
    pub expires_at: Option<DateTime<Utc>>,
    pub checkpoint_seconds: Option<u32>,
    pub checkpoints_kept: u32,
    pub run: Option<Supervision>,
    /// The session of the run whose limits it shares.
    pub fork_of: Option<SessionId>,
    pub sandbox: Option<super::Sandbox>,
    /// It lives for a moment and shares nearly all of its disk, which therefore is not counted.
    pub is_passing: bool,
    /// An idempotency key, and the hash of its request.
    pub request: Option<(String, Vec<u8>)>,
}

impl Settings {
    pub fn inherited_from(parent: &Stored) -> Self {
        let session = parent.session.clone();
        Self {
            access: parent.access.clone(),
            private: session.private,
            env: session.env,
            labels: session.labels,
            host_labels: session.host_labels,
            disk_rate: session.disk_rate,
            volumes: volumes::private_copies(&session.volumes),
            idle_seconds: session.idle_seconds,
            expires_at: session.expires_at,
            checkpoint_seconds: session.checkpoint_seconds,
            checkpoints_kept: parent.checkpoints_kept,
            sandbox: parent.sandbox,
            run: parent.run.as_ref().map(forks::limits_from),
            fork_of: forks::origin_for(parent),
            ..Self::default()
        }
    }
}

impl Draft {
    pub async fn write(&self, tx: &mut PgConnection) -> Result<SessionId> {
        access::hold(tx).await?;
        if let Some(id) = self.take_from_pool(tx).await? {
            self.configure(tx, id).await?;
            let stored = lifecycle::lock(tx, id).await?;
            lifecycle::revise(tx, &stored, Goal::Running, true).await?;
            return Ok(id);
        }
        let id = SessionId::generate();
        let disk = if self.settings.is_passing { Mebibytes(0) } else { self.size.disk };
        let wish = placement::Wish {
            labels: self.settings.host_labels.clone(),
            snapshot: self.origin.snapshot,
            built_in: self.image().0.map(String::from),
            ..placement::Wish::on(self.origin.host, Resources { disk, ..self.size })
        };
        placement::take_turn(tx).await?;
        self.insert(tx, id).await?;
        self.configure(tx, id).await?;
        // Only now, because a name that is taken is a more useful error than a lack of room.
        if !self.settings.is_passing {
            quotas::check(tx, self.team, 1, self.size).await?;
        }
        let host = match forks::other_spender(tx, id).await? {
            Some(spender) => {
                let beside = placement::Wish { only: Some(spender.host), ..wish };
                match placement::choose(tx, &beside).await {
                    Err(error) if error.code() == "no_host" => return Err(spender.refusal()),
                    host => host?,
                }
            }
            None => placement::choose(tx, &wish).await?,
        };
        volumes::claim(tx, id, &self.settings.volumes).await?;
        sqlx::query!(
            "insert into session_facts (session_id, host_id) values ($1, $2)",
            id.0,
            host.0
        )
        .execute(&mut *tx)
        .await?;
        announce(tx, Change::Intent { session: id, host }).await?;
        Ok(id)
    }

    fn image(&self) -> (Option<&str>, Option<Uuid>) {
        match &self.origin.image {
            Image::BuiltIn(name) => (Some(name.as_str()), None),
            Image::Layer(id) => (None, Some(id.0)),
        }
    }

    /// One that is still starting is taken too, as it is ahead of a new one.
    async fn take_from_pool(&self, tx: &mut PgConnection) -> Result<Option<SessionId>> {
        if self.part != Part::Ordinary || !self.settings.volumes.is_empty() {
            return Ok(None);
        }
        let (built_in, layer) = self.image();
        let waiting = sqlx::query_scalar!(
            "select s.id from sessions s
             join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
             where s.pool_id is not null and s.goal = 'running' and s.team_id = $1 and s.template = $2
               and (s.built_in = $3 or s.layer_id = $4) and (s.cpus, s.memory_mib, s.disk_mib) = ($5, $6, $7)
               and f.state in ('running', 'starting') and h.online_until > now() and not h.draining and h.labels @> $8
               and h.capabilities @> $9 and not exists (select from restored_sessions where session_id = s.id)
             order by f.state = 'running' desc, s.id limit 1 for no key update of s skip locked",
            self.team.0,
            self.origin.template,
            built_in,
            layer,
            i64::from(self.size.cpus),
            i64::from(self.size.memory.0),
            i64::from(self.size.disk.0),
            serde_json::to_value(&self.settings.host_labels)?,
            serde_json::to_value(Capabilities::current())?,
        );
        Ok(waiting.fetch_optional(tx).await?.map(SessionId))
    }

    /// A layer that is being deleted cannot gain a session, and waits for those it has to start.
    async fn insert(&self, tx: &mut PgConnection, id: SessionId) -> Result<()> {
        let (built_in, layer) = self.image();
        let inserted = sqlx::query!(
            "insert into sessions (id, team_id, owner_id, name, goal, request_hash, policy, env, labels, template,
                                   built_in, layer_id, process_defaults, cpus, memory_mib, disk_mib, is_builder)
             select $1, $2, $3, $1::uuid::text, 'running', '', '{}', '{}', '{}', $4, $5, $6, $7, $8, $9, $10, $11
             where $6::uuid is null or exists (select from snapshots where id = $6 and not doomed for share)",
            id.0,
            self.team.0,
            self.owner.0,
            self.origin.template,
            built_in,
            layer,
            serde_json::to_value(&self.origin.defaults)?,
            i64::from(self.size.cpus),
            i64::from(self.size.memory.0),
            i64::from(self.size.disk.0),
            self.part == Part::Builder,
        );
        match inserted.execute(tx).await?.rows_affected() {
            0 => Err(Error::conflict(
                "busy",
                "the template has just been replaced or deleted. Try again",
            )),
            _ => Ok(()),
        }
    }

    async fn configure(&self, tx: &mut PgConnection, id: SessionId) -> Result<()> {
        let (name, settings) = (&self.name, &self.settings);
        let (key, hash) = settings.request.clone().unzip();
        sqlx::query!(
            "update sessions
             set owner_id = $2, name = $3, pool_id = $4, access = $5, env = $6, labels = $7, disk_rate = $8,
                 volumes = $9, traceparent = $10, idempotency_key = $11, request_hash = $12, idle_seconds = $13,
                 expires_at = $14, checkpoint_seconds = $15, checkpoints_kept = $16, run = $17, private = $18, host_labels = $19, sandbox = $20, fork_of = $21,
                 next_checkpoint_at = now() + make_interval(secs => $15::bigint), created_at = clock_timestamp()
             where id = $1",
            id.0,
            self.owner.0,
            name,
            if let Part::Pooled(pool) = self.part { Some(pool) } else { None },
            serde_json::to_value(&settings.access)?,
            serde_json::to_value(&settings.env)?,
            serde_json::to_value(&settings.labels)?,
            serde_json::to_value(settings.disk_rate)?,
            serde_json::to_value(&settings.volumes)?,
            trace::current(),
            key,
            hash.unwrap_or_default(),
            settings.idle_seconds.map(i64::from),
            settings.expires_at,
            settings.checkpoint_seconds.map(i64::from),
            i64::from(settings.checkpoints_kept),
            settings.run.as_ref().map(serde_json::to_value).transpose()?,
            settings.private, serde_json::to_value(&settings.host_labels)?, settings.sandbox.map(serde_json::to_value).transpose()?,
            settings.fork_of.map(|origin| origin.0),
        )
.execute(&mut *tx).await.map_err(if_taken(
            "name_taken",
            format!("the team already has a session {name}. Choose another name, or run `paddock rm {name}`")))?;
        settings.access.save(tx, self.team, id).await.map(drop)
    }
}

pub fn generate_name(prefix: &str) -> String {
    format!("{prefix}-{}", hex::encode(rand::random::<[u8; 4]>()))
}
