//! Hosts: their room, and the links that they hold open to this server.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use http::Request;
use http_body_util::Empty;
use hyper::{client::conn::http2::SendRequest, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use paddock_protocol::{
    HostId, Mebibytes, Resources, SessionId,
    api::{Host, UsageSample, wire_name},
    host_link::{Capabilities, STREAM_HEADER, Stream, messages},
};
use paddock_telemetry::trace;
use serde::de::DeserializeOwned;
use sqlx::PgConnection;
use tokio_util::sync::CancellationToken;

use crate::error::Result;

const ANSWER_LIMIT: Duration = Duration::from_secs(5);

pub type HostStream = TokioIo<Upgraded>;

#[derive(Default)]
pub struct Links(Mutex<HashMap<HostId, Link>>);

#[derive(Clone)]
pub struct Link {
    pub requests: SendRequest<Empty<Bytes>>,
    /// Cancelled when the host has connected again.
    pub replaced: CancellationToken,
}

impl Links {
    pub async fn open(&self, host: HostId, stream: Stream) -> anyhow::Result<HostStream> {
        let link = self.all().get(&host).cloned();
        link.context("its host is not connected")?.open(stream).await
    }

    pub fn hosts(&self) -> Vec<uuid::Uuid> {
        self.all().keys().map(|host| host.0).collect()
    }

    pub async fn usage(&self, host: HostId, session: SessionId) -> Vec<UsageSample> {
        self.ask(host, Stream::Usage(session)).await.unwrap_or_default()
    }

    /// The one message that comes up a stream, if the host gives it in time.
    pub async fn ask<T: DeserializeOwned>(&self, host: HostId, stream: Stream) -> Option<T> {
        let answer = async {
            let mut answers = messages::<_, T, ()>(self.open(host, stream).await.ok()?);
            answers.next().await?.ok()?.ok()
        };
        tokio::time::timeout(ANSWER_LIMIT, answer).await.ok()?
    }

    pub fn all(&self) -> MutexGuard<'_, HashMap<HostId, Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link {
    pub async fn open(&self, stream: Stream) -> anyhow::Result<HostStream> {
        let mut request =
            Request::connect("host:0").header(STREAM_HEADER, serde_json::to_string(&stream)?);
        if let Some(traceparent) = trace::current() {
            request = request.header(paddock_protocol::TRACE_HEADER, traceparent);
        }
        let response = self.requests.clone().send_request(request.body(Empty::new())?).await?;
        ensure!(response.status().is_success(), "its host cannot reach it ({})", response.status());
        Ok(TokioIo::new(hyper::upgrade::on(response).await?))
    }
}

pub fn resources(cpus: i64, memory_mib: i64, disk_mib: i64) -> Resources {
    let narrow = |number| u32::try_from(number).unwrap_or(u32::MAX);
    Resources {
        cpus: narrow(cpus),
        memory: Mebibytes(narrow(memory_mib)),
        disk: Mebibytes(narrow(disk_mib)),
    }
}

pub async fn list(db: &mut PgConnection) -> Result<Vec<Host>> {
    let rows = sqlx::query!(
        r#"select h.id, h.name, h.version, h.vmm, h.cpus, h.memory_mib, h.disk_mib, h.last_seen, h.draining, h.revoked, h.labels, h.capabilities,
                  (select count(*) from unpacked_snapshots where host_id = h.id) + (select count(*) from volumes where host_id = h.id) as "sole_copies!",
                  h.online_until > now() as "online!",
                  coalesce(u.sessions, 0)::bigint as "sessions!", coalesce(u.cpus, 0)::bigint as "used_cpus!",
                  coalesce(u.memory, 0)::bigint as "used_memory!",
                  (coalesce(u.disk, 0) + (select coalesce(sum(size_mib), 0) from volumes where host_id = h.id))::bigint as "used_disk!"
           from hosts h left join (
               select host_id, sum(sessions) as sessions, sum(cpus) as cpus, sum(memory_mib) as memory, sum(disk_mib) as disk
               from usage where is_on_host group by host_id
           ) u on u.host_id = h.id
           where not h.fenced order by h.id"#
    );
    let hosts = rows.fetch_all(db).await?.into_iter().map(|row| {
        let capabilities: Capabilities =
            serde_json::from_value(row.capabilities).unwrap_or_default();
        let missing = capabilities.missing();
        Host {
            id: row.id.into(),
            name: row.name,
            online: row.online,
            draining: row.draining,
            revoked: row.revoked,
            needs_upgrade: !missing.is_empty() && row.last_seen.is_some() && !row.revoked,
            missing_capabilities: missing.iter().map(wire_name).collect(),
            sole_copies: row.sole_copies,
            labels: serde_json::from_value(row.labels).unwrap_or_default(),
            last_seen: row.last_seen,
            version: row.version,
            vmm: row.vmm,
            capacity: resources(row.cpus, row.memory_mib, row.disk_mib),
            used: resources(row.used_cpus, row.used_memory, row.used_disk),
            sessions: row.sessions,
        }
    });
    Ok(hosts.collect())
}

pub async fn merge_usage(db: &sqlx::PgPool) -> Result<()> {
    sqlx::query!(
        "with parts as (
             delete from usage where ctid in (
                 select ctid from usage where (host_id, team_id, is_on_host) in (
                     select host_id, team_id, is_on_host from usage group by 1, 2, 3 having count(*) > 1
                 ) for update skip locked
             ) returning *
         )
         insert into usage select host_id, team_id, is_on_host, sum(sessions), sum(cpus), sum(memory_mib), sum(disk_mib)
         from parts group by 1, 2, 3").execute(db).await?;
    Ok(())
}
