//! What guests may add to the trail in a day: the `event_usage` table.
//!
//! | Class | Past the quota |
//! |---|---|
//! | Claims | The server drops them, after one `gap` |
//! | Traffic | The server stores every event, since the traffic has already passed. The host slows the guest |
//!
//! The two classes are counted apart, so that a heavy build does not cost a session its network. Hosts' batches are
//! stored side by side, so a team can pass its quota by one batch for each host.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Days, NaiveDate, NaiveTime, Utc};
use paddock_protocol::{
    HostId, SessionId,
    event::{Action, Detail, Gap, Source},
    host_link::EventQuota,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::{NewEvent, TIMER, from_server};
use crate::{
    error::Result,
    platform::{
        changes::{Change, announce},
        clock,
        config::AuditQuota,
        sql_enum::{Sql, SqlEnum},
    },
};

/// Past a team's quota, its sessions' quotas are divided by this. So light work goes on as before.
const SHARE_DIVISOR: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Class {
    Claims,
    Traffic,
}

impl SqlEnum for Class {
    const SQL_TYPE: &str = "event_class";
}

impl Class {
    /// `None` for the server's own events, and for what a host says of its VMs.
    fn of(event: &NewEvent) -> Option<Self> {
        match (event.source, &event.detail) {
            (Source::Guest, _) => Some(Self::Claims),
            (Source::Server, _) | (Source::Host, Detail::Lifecycle(_)) => None,
            (Source::Host, _) => Some(Self::Traffic),
        }
    }
}

/// Whose quota a session is past.
#[derive(Clone, Copy)]
enum Exceeded {
    Session,
    Team,
}

struct SessionUsage {
    team: Uuid,
    host: HostId,
    bytes: u64,
    is_announced: bool,
}

/// Today's counts of some sessions and their teams.
pub struct Usage {
    quota: AuditQuota,
    day: NaiveDate,
    sessions: HashMap<(SessionId, Class), SessionUsage>,
    teams: HashMap<(Uuid, Class), u64>,
    /// The bytes that are not saved yet, by session or team. Two batches write their rows in this same order.
    added: BTreeMap<(Uuid, Class), u64>,
}

impl Usage {
    /// Counts a host's events, and returns what is to be stored: without the claims that are past a
    /// quota, and with a notice wherever a session passes one. The caller holds the locks of the events' trails.
    pub(super) async fn count(
        &mut self,
        tx: &mut PgConnection,
        events: Vec<NewEvent>,
    ) -> Result<Vec<NewEvent>> {
        let mut kept = Vec::with_capacity(events.len());
        for event in events {
            let Some(key @ (session, class)) = event.session.zip(Class::of(&event)) else {
                kept.push(event);
                continue;
            };
            let is_kept = class == Class::Traffic || self.exceeded(key).is_none();
            self.add(key, if is_kept { event.cost } else { 0 });
            kept.extend(is_kept.then_some(event));
            if let Some((exceeded, host)) = self.take_announcement(key) {
                kept.push(from_server(Some(session), notice(self.quota, class, exceeded)));
                announce(tx, Change::Intent { session, host }).await?;
            }
        }
        Ok(kept)
    }

    pub async fn load(
        db: impl PgExecutor<'_>,
        quota: AuditQuota,
        sessions: &[Uuid],
    ) -> Result<Self> {
        let day = clock::now().date_naive();
        let rows = sqlx::query!(
            r#"select s.id as "id!", s.team_id as "team_id!", f.host_id as "host_id!",
                      c.class as "class!: Sql<Class>", coalesce(own.bytes, 0) as "bytes!",
                      coalesce(own.is_announced, false) as "is_announced!", coalesce(team.bytes, 0) as "team_bytes!"
               from sessions s join session_facts f on f.session_id = s.id
               cross join unnest(enum_range(null::event_class)) as c (class)
               left join event_usage own on own.subject = s.id and own.class = c.class and own.day = $2
               left join event_usage team on team.subject = s.team_id and team.class = c.class and team.day = $2
               where s.id = any((select $1::uuid[])::uuid[])"#,
            sessions,
            day,
        );
        let mut usage = Self {
            quota,
            day,
            sessions: HashMap::new(),
            teams: HashMap::new(),
            added: BTreeMap::new(),
        };
        for row in rows.fetch_all(db).await? {
            let own = SessionUsage {
                team: row.team_id,
                host: row.host_id.into(),
                bytes: row.bytes as u64,
                is_announced: row.is_announced,
            };
            usage.sessions.insert((row.id.into(), row.class.0), own);
            usage.teams.insert((row.team_id, row.class.0), row.team_bytes as u64);
        }
        Ok(usage)
    }

    /// The quota as the session's host is told of it.
    pub fn for_host(&self, session: SessionId) -> EventQuota {
        let until = |class| self.exceeded((session, class)).map(|_| self.end_of_day());
        EventQuota {
            bytes_per_day: self.quota.session.bytes(),
            slowed_until: until(Class::Traffic),
            claims_dropped_until: until(Class::Claims),
        }
    }

    fn end_of_day(&self) -> DateTime<Utc> {
        (self.day + Days::new(1)).and_time(NaiveTime::MIN).and_utc()
    }

    fn exceeded(&self, key @ (_, class): (SessionId, Class)) -> Option<Exceeded> {
        let own = self.sessions.get(&key)?;
        let limit = self.quota.session.bytes();
        if own.bytes >= limit {
            return Some(Exceeded::Session);
        }
        let is_team_full = self.teams[&(own.team, class)] >= self.quota.team.bytes();
        (is_team_full && own.bytes >= limit / SHARE_DIVISOR).then_some(Exceeded::Team)
    }

    /// A team is charged for no more than each session's quota, so one session cannot use up the team's.
    fn add(&mut self, key @ (session, class): (SessionId, Class), cost: u64) {
        let Some(own) = self.sessions.get_mut(&key) else { return };
        let left = self.quota.session.bytes().saturating_sub(own.bytes);
        *self.teams.entry((own.team, class)).or_default() += cost.min(left);
        own.bytes += cost;
        *self.added.entry((own.team, class)).or_default() += cost.min(left);
        *self.added.entry((session.0, class)).or_default() += cost;
    }

    /// Returns the quota and the session's host, once each time that the session passes a quota.
    fn take_announcement(&mut self, key: (SessionId, Class)) -> Option<(Exceeded, HostId)> {
        let exceeded = self.exceeded(key);
        let own = self.sessions.get_mut(&key)?;
        let was_announced = std::mem::replace(&mut own.is_announced, exceeded.is_some());
        exceeded.filter(|_| !was_announced).map(|exceeded| (exceeded, own.host))
    }

    /// Adds to the stored counts, since another host's batch may have raised a team's count meanwhile.
    pub(super) async fn save(&self, tx: &mut PgConnection) -> Result<()> {
        let rows = self.added.iter().map(|(&(subject, class), bytes)| {
            let is_announced = self.sessions.get(&(subject.into(), class)).is_some_and(|own| own.is_announced);
            json!({"subject": subject, "class": class, "bytes": bytes, "is_announced": is_announced})
        });
        sqlx::query!(
            "insert into event_usage as stored
             select subject, class, $2::date, bytes, is_announced from jsonb_populate_recordset(null::event_usage, $1)
             on conflict (subject, class) do update set day = excluded.day, is_announced = excluded.is_announced,
                 bytes = excluded.bytes + case when stored.day = excluded.day then stored.bytes else 0 end",
            Value::Array(rows.collect()),
            self.day,
        )
        .execute(tx)
        .await?;
        Ok(())
    }
}

fn notice(quota: AuditQuota, class: Class, exceeded: Exceeded) -> Detail {
    let (who, size, key) = match exceeded {
        Exceeded::Session => ("the session", quota.session, "session"),
        Exceeded::Team => ("the session's team", quota.team, "team"),
    };
    let explain = |what: &str, effect: &str| {
        format!(
            "{who} has used its daily quota of {size} for {what}, so {effect} until 00:00 UTC. \
             An admin can raise `{key}` under [audit_quota] in server.toml or up.toml"
        )
    };
    match class {
        Class::Claims => {
            let reason = explain("guest events", "this guest's are dropped");
            Detail::Gap(Gap { reason, lost: None })
        }
        Class::Traffic => {
            let effect = "this guest's lookups, connections and requests are slowed";
            Detail::Api(Action::new(TIMER, "audit.quota", Some(explain("network events", effect))))
        }
    }
}
