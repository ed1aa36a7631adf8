//! Finding events. The SQL is put together here, so that each mix of filters gets the right index.

use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use paddock_protocol::{
    Name, SessionId,
    api::{EventFilter, Page, from_wire_name, wire_name},
    event::{ClaimedProcess, Detail, Event, Socket, Source},
    policy::Rule,
    text::quoted,
};
use sqlx::{FromRow, PgPool, Postgres, QueryBuilder};
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::horizon::Horizon;
use crate::{
    error::{Error, Result},
    platform::{
        app::App,
        changes::{Change, LONG_POLL},
    },
};

/// A guest can make each of its events most of a megabyte.
const MAX_PAGE_BYTES: usize = 8 << 20;
const HORIZON_RECHECK: Duration = Duration::from_secs(1);

macro_rules! ci_file {
    () => {
        concat!(
            r"/\.(github|gitea|forgejo)(/(workflows|actions)(/.*)?)?$|/\.(circleci|buildkite|woodpecker|gitlab/ci)(/.*)?$",
            r"|/(([^/]*\.gitlab-ci|\.woodpecker|\.drone|\.travis|azure-pipelines|bitbucket-pipelines|action)\.ya?ml|Jenkinsfile)$"
        )
    };
}

/// A regular expression for the paths, with a first slash, that tell a CI system what to run. Their folders match
/// too, since a link or a submodule can take a folder's place.
pub const CI_FILE: &str = ci_file!();

/// SQL that says what sort of file `path` is, if something runs the file later without being asked to.
pub const RUNS_LATER: &str = concat!(
    r"case
    when path ~ '/(node_modules|site-packages|\.cargo/registry|pkg/mod)/|\.sample$' then null
    when path ~ '/(\.git/hooks|\.husky|\.githooks)/.|/(\.pre-commit-config\.yaml|lefthook\.yml)$' then 'git hook'
    when path ~ '/\.(gitconfig|gitattributes|gitmodules)$' then 'git settings'
    when path ~ '",
    ci_file!(),
    r"' then 'CI file'
    when path ~ '/\.(bashrc|bash_profile|bash_login|profile|zshrc|zshenv|zprofile|envrc)$|^/etc/(profile|bash\.bashrc|environment|ld\.so\.preload)' then 'shell start-up file'
    when path ~ '/(package\.json|setup\.py|pyproject\.toml|build\.rs|Makefile|\.npmrc|\.cargo/config\.toml)$' then 'package script'
    when path ~ '/\.(vscode|devcontainer)/.|/\.claude/settings|/(\.mcp\.json|paddock\.toml)$' then 'editor or agent settings'
    when path ~ '^/etc/(cron|systemd/|paddock/start\.d/)|^/var/spool/cron/|/authorized_keys$' then 'service or login'
    end"
);

/// SQL for the guest's attempts `c` to connect to the same place before the host saw the event `e`. A
/// request may come long after its connection was made.
const ATTEMPTS: &str = "events c
    where e.source = 'host' and e.kind in ('dns', 'connect', 'http')
      and c.kind = 'socket' and c.session_id = e.session_id
      and c.detail ->> 'destination' = case e.kind when 'dns' then 'resolver' else e.detail ->> 'destination' end
      and c.detail -> 'port' = coalesce(e.detail -> 'port', '53')
      and c.time between e.time - case e.kind when 'http' then interval '1 day' else interval '30 s' end
                     and e.time + interval '20 ms'
      and c.stored_at between e.stored_at - interval '2 days' and e.stored_at + interval '2 days'";

/// The kinds of event that tell of what left a session.
const TRAFFIC: &str = "'dns', 'connect', 'disconnect', 'http', 'git', 'model', 'mcp'";

const DESTINATION: &str =
    "coalesce(e.detail ->> 'destination', substring(e.detail ->> 'repo' from '^[^:/]*'))";

// SQL for whose the event `e` is. The first release stored no names, so its events get the present ones.
const TEAM: &str = "coalesce(e.detail ->> 'team', (select name from teams where id = e.team_id))";
pub const OWNER: &str = "coalesce(e.detail ->> 'owner', (
    select u.name from sessions o join users u on u.id = o.owner_id where o.id = e.session_id))";
const HOST: &str = "coalesce(e.detail ->> 'host', (
    select h.name from session_facts f join hosts h on h.id = f.host_id where f.session_id = e.session_id))";

/// A filter that has been checked, with what its caller may see.
pub struct Search {
    filter: EventFilter,
    kinds: Option<Vec<String>>,
    scope: Scope,
}

/// Whose events a search may find.
#[derive(Default)]
pub struct Scope {
    /// A session and its ancestors, each ancestor up to the fork. Empty for all sessions.
    pub lineage: Vec<(Uuid, Option<DateTime<Utc>>)>,
    /// The teams to search. `None` for all teams.
    pub teams: Option<Vec<Uuid>>,
    pub viewer: Uuid,
    /// The teams in which `viewer` does not see others' private sessions.
    pub limited_teams: Vec<Uuid>,
    /// Only the sessions that this API key has made.
    pub only_key: Option<Uuid>,
}

/// The last row of a page, as `MICROSECONDS_ID`.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    time: DateTime<Utc>,
    id: i64,
}

struct Found {
    events: Vec<(Cursor, Event)>,
    /// The page is full, so more events may follow.
    is_full: bool,
}

#[derive(FromRow)]
struct Row {
    id: i64,
    session_id: Option<Uuid>,
    session_name: Option<String>,
    team: Option<String>,
    owner: Option<String>,
    host: Option<String>,
    seq: i64,
    hash: Vec<u8>,
    time: DateTime<Utc>,
    source: String,
    detail: serde_json::Value,
    attempts: Option<serde_json::Value>,
    runs_later: Option<String>,
    is_check: bool,
}

impl Cursor {
    pub fn parse(text: &str) -> Option<Self> {
        let (micros, id) = text.split_once('_')?;
        let micros = i64::try_from(micros.parse::<u64>().ok()?).ok()?;
        Some(Self { time: DateTime::from_timestamp_micros(micros)?, id: id.parse().ok()? })
    }

    pub fn text(self) -> String {
        format!("{}_{}", self.time.timestamp_micros(), self.id)
    }
}

impl Search {
    pub fn new(filter: EventFilter, scope: Scope) -> Result<Self> {
        if [&filter.path, &filter.text, &filter.actor]
            .into_iter()
            .flatten()
            .any(|text| text.len() > 1024 || text.contains('\0'))
        {
            return Err(Error::invalid(
                "`path`, `text` and `actor` hold at most 1024 bytes, and no NUL",
            ));
        }
        Ok(Self { kinds: filter.kind.as_deref().map(parse_kinds).transpose()?, filter, scope })
    }

    /// All of one session's own events and those of its checks, for a caller who may see that session.
    pub fn of_session(session: SessionId, since: Option<DateTime<Utc>>) -> Self {
        let scope = Scope { lineage: vec![(session.0, None)], ..Scope::default() };
        Self { filter: EventFilter { since, ..EventFilter::default() }, kinds: None, scope }
    }

    pub fn is_of_one_session(&self) -> bool {
        !self.scope.lineage.is_empty()
    }

    /// The events that were stored after the event with this id, whoever's they are, each with its own id.
    pub(super) async fn stored_after(db: &PgPool, id: i64, size: i64) -> Result<Vec<(i64, Event)>> {
        let filter = EventFilter { follow: Some(true), ..EventFilter::default() };
        let search = Self { filter, kinds: None, scope: Scope::default() };
        let found = search.page_by_id(db, id, Horizon::load(db).await?.settled, size).await?;
        Ok(found.events.into_iter().map(|(cursor, event)| (cursor.id, event)).collect())
    }

    /// The page after `cursor`. A search that follows waits a while for the first event.
    pub async fn next_page(&self, app: &App, mut cursor: Cursor, size: i64) -> Result<Page<Event>> {
        let follow = self.filter.follow == Some(true);
        let Found { events: rows, is_full } = match follow {
            true => self.await_news(app, &mut cursor.id, size).await?,
            false => self.page_by_time(&app.db, cursor, size).await?,
        };
        let last = rows.last().map_or(cursor, |(cursor, _)| *cursor);
        let next_cursor = (follow || is_full).then(|| last.text());
        Ok(Page { items: rows.into_iter().map(|(_, event)| event).collect(), next_cursor })
    }

    /// Moves `after` past events that do not match, so that those need not be read again.
    async fn await_news(&self, app: &App, after: &mut i64, size: i64) -> Result<Found> {
        let mut changes = app.changes.subscribe(|change| change == Change::Events);
        let deadline = Instant::now() + LONG_POLL;
        loop {
            changes.drain();
            let Horizon { newest, settled } = Horizon::load(&app.db).await?;
            let is_in_order = settled == newest || self.is_of_one_trail(&app.db).await?;
            let found = self
                .page_by_id(&app.db, *after, if is_in_order { newest } else { settled }, size)
                .await?;
            if !found.events.is_empty() {
                return Ok(found);
            }
            *after = settled.max(*after);
            // A writer that rolls back announces nothing, and yet lets the events behind it be read.
            let recheck_at =
                if is_in_order { deadline } else { deadline.min(Instant::now() + HORIZON_RECHECK) };
            let _ = timeout_at(recheck_at, changes.next()).await;
            if Instant::now() >= deadline {
                return Ok(found);
            }
        }
    }

    /// A helper that is made after this look draws higher ids than any event so far.
    async fn is_of_one_trail(&self, db: &PgPool) -> Result<bool> {
        let [(session, _)] = self.scope.lineage[..] else { return Ok(false) };
        let is_alone = sqlx::query_scalar!(
            r#"select not exists (select from sessions where check_of = $1) as "it!""#,
            session
        );
        Ok(is_alone.fetch_one(db).await?)
    }

    /// In the order of arrival.
    async fn page_by_id(&self, db: &PgPool, after: i64, up_to: i64, size: i64) -> Result<Found> {
        self.fetch(db, "e.id", size, |query| {
            query.push(" and e.id > ").push_bind(after).push(" and e.id <= ").push_bind(up_to);
        })
        .await
    }

    /// Oldest first.
    async fn page_by_time(&self, db: &PgPool, after: Cursor, size: i64) -> Result<Found> {
        self.fetch(db, "e.time, e.id", size, |query| {
            query
                .push(" and (e.time, e.id) > (")
                .push_bind(after.time)
                .push(", ")
                .push_bind(after.id)
                .push(")");
        })
        .await
    }

    /// The latest events, newest first.
    pub async fn latest(&self, db: &PgPool, size: i64) -> Result<Vec<Event>> {
        Ok(self
            .fetch(db, "e.time desc, e.id desc", size, |_| {})
            .await?
            .events
            .into_iter()
            .map(|(_, event)| event)
            .collect())
    }

    async fn fetch(
        &self,
        db: &PgPool,
        order: &str,
        size: i64,
        narrow: impl Fn(&mut QueryBuilder<Postgres>),
    ) -> Result<Found> {
        let order = &format!(" order by {order} limit ");
        let attempts = claimed_attempts();
        let mut query = QueryBuilder::new(format!(
            "select e.id, e.session_id, s.name as session_name, e.seq, e.hash, e.time, e.source, e.detail, e.is_check,
                    {TEAM} as team, {OWNER} as owner, {HOST} as host, {attempts} as attempts,
                    (select {RUNS_LATER} from coalesce(e.detail ->> 'to', e.detail ->> 'path') as path
                     where e.kind = 'file' and e.detail ->> 'op' <> 'read') as runs_later
             from "
        ));
        self.push_matches(&mut query, |query| {
            narrow(query);
            query.push(order).push_bind(size);
        });
        query.push(" left join sessions s on s.id = e.session_id").push(order).push_bind(size);
        let mut rows = query.build_query_as::<Row>().fetch(db);
        let mut events = Vec::new();
        let mut bytes = 0;
        while bytes < MAX_PAGE_BYTES
            && let Some(row) = rows.try_next().await?
        {
            bytes += row.detail.to_string().len();
            bytes += row.attempts.as_ref().map_or(0, |attempts| attempts.to_string().len());
            events.push(row.into_event()?);
        }
        Ok(Found { is_full: bytes >= MAX_PAGE_BYTES || events.len() as i64 == size, events })
    }

    /// Adds the matching events as the table `e`. `finish` may narrow, order and limit each part of that
    /// table. The traffic of a run's checks and of its installer is found with the run's session, which
    /// `e.check_of` then names. Whoever may see that session may see this traffic.
    pub fn push_matches(
        &self,
        query: &mut QueryBuilder<Postgres>,
        finish: impl Fn(&mut QueryBuilder<Postgres>),
    ) {
        let end_part = |query: &mut QueryBuilder<Postgres>, session: &str| {
            self.push_conditions(query, session);
            finish(query);
            query.push(")");
        };
        for index in 0..self.scope.lineage.len().max(1) {
            query.push(if index == 0 { "(" } else { " union all " }).push(
                "(select *, null::uuid as check_of, false as is_check from events e where true",
            );
            if let Some((session, forked_at)) = self.scope.lineage.get(index) {
                query.push(" and e.session_id = ").push_bind(*session);
                forked_at.inspect(|time| _ = query.push(" and e.time <= ").push_bind(*time));
            }
            end_part(query, "e.session_id");
        }
        if let Some((session, _)) = self.scope.lineage.first() {
            query
                .push(" union all (select e.*, c.check_of, not c.is_builder as is_check")
                .push(" from (select id as checker, check_of, is_builder from sessions) c")
                .push(" join events e on e.session_id = c.checker")
                .push(format!(
                    " where e.source = 'host' and e.kind in ({TRAFFIC}) and c.check_of = "
                ))
                .push_bind(*session);
            end_part(query, "c.check_of");
        }
        query.push(") e");
    }

    /// Each condition starts with that of its partial index, so that Postgres uses the index.
    fn push_attribution(&self, query: &mut QueryBuilder<Postgres>) {
        let EventFilter { secret, actor, owner, key_id, .. } = &self.filter;
        let conditions = [
            (
                "e.detail -> 'secrets' <> '[]' and e.source <> 'guest' and e.detail -> 'secrets' ?",
                secret.as_ref().map(Name::to_string),
            ),
            (
                "e.source = 'server' and e.detail ->> 'actor' =",
                actor.as_ref().map(|it| it.trim().to_lowercase()),
            ),
            ("e.source = 'server' and e.detail ->> 'key_id' =", key_id.map(|key| key.to_string())),
            (&format!("{OWNER} ="), owner.as_ref().map(Name::to_string)),
        ];
        for (condition, value) in conditions {
            if let Some(value) = value {
                query.push(format!(" and {condition} ")).push_bind(value);
            }
        }
    }

    /// `session` is the column that says whose privacy an event has.
    fn push_conditions(&self, query: &mut QueryBuilder<Postgres>, session: &str) {
        let EventFilter { source, since, until, to, path, verdict, text, .. } = &self.filter;
        if let Some(teams) = &self.scope.teams {
            query.push(" and e.team_id = any(").push_bind(teams.clone()).push(")");
        }
        if !self.scope.limited_teams.is_empty() {
            query.push(format!(" and not exists (select from sessions where id = {session} and is_hidden(private, owner_id, team_id, "));
            query
                .push_bind(self.scope.viewer)
                .push(", ")
                .push_bind(self.scope.limited_teams.clone())
                .push("))");
        }
        if let Some(key) = self.scope.only_key {
            query
                .push(format!(" and {session} in (select id from sessions where key_id = "))
                .push_bind(key)
                .push(")");
        }
        self.push_attribution(query);
        if let Some(kinds) = &self.kinds {
            query.push(" and e.kind = any(").push_bind(kinds.clone()).push(")");
        }
        for (condition, time) in [(" and e.time >= ", since), (" and e.time < ", until)] {
            time.inspect(|time| {
                _ = query.push(condition).push_bind(DateTime::UNIX_EPOCH.max(*time))
            });
        }
        source.inspect(|source| _ = query.push(" and e.source = ").push_bind(wire_name(source)));
        verdict.inspect(|verdict| {
            _ = query.push(" and e.detail ->> 'verdict' = ").push_bind(wire_name(verdict))
        });
        if let Some(rule) = to {
            push_rule(query, rule);
        }
        if let Some(path) = path {
            let pattern = escape_like(path.trim().trim_end_matches('/')).replace('*', "%");
            let patterns = vec![format!("{pattern}/%"), format!("{pattern}?%"), pattern];
            query.push(" and (e.detail ->> 'path' like any(").push_bind(patterns.clone());
            query.push(") or e.detail ->> 'to' like any(").push_bind(patterns).push("))");
        }
        if let Some(text) = text {
            query.push(
                r#" and (select string_agg(word #>> '{}', ' ')
                         from jsonb_path_query(e.detail - '{kind,team,owner,host}'::text[], 'strict $.** ? (@.type() == "string")') as word) ilike "#,
            );
            query.push_bind(format!("%{}%", escape_like(text)));
        }
    }
}

impl Row {
    fn into_event(self) -> Result<(Cursor, Event)> {
        let Self { id, session_name, team, owner, host, seq, time, runs_later, is_check, .. } =
            self;
        let attempts: Vec<Socket> = self.attempts.map_or(Ok(Vec::new()), serde_json::from_value)?;
        let claim =
            |Socket { by, .. }| ClaimedProcess { source: Source::Guest, pid: by.pid, exe: by.exe };
        let mut candidates: Vec<_> = attempts.into_iter().map(claim).collect();
        let process = if candidates.len() == 1 { candidates.pop() } else { None };
        let session = self.session_id.map(Into::into);
        let source = from_wire_name(&self.source)?;
        let detail = serde_json::from_value(self.detail)?;
        Ok((
            Cursor { time, id },
            Event {
                session,
                session_name,
                team,
                owner,
                host,
                seq,
                hash: hex::encode(self.hash),
                time,
                source,
                detail,
                process,
                candidates,
                runs_later,
                is_check,
            },
        ))
    }
}

/// SQL for the last attempt of each process that tried within a second of the very last attempt. The limits
/// are there because the guest chooses how many attempts it claims.
fn claimed_attempts() -> String {
    format!(
        "(select jsonb_agg(detail) from (
              select distinct on (detail -> 'pid') detail from (
                  select c.detail, c.time from {ATTEMPTS}
                    and c.time >= (select c.time from {ATTEMPTS} order by c.time desc limit 1) - interval '1 s'
                  order by c.time desc limit 256
              ) recent order by detail -> 'pid', time desc limit 32
          ) processes)"
    )
}

fn push_rule(query: &mut QueryBuilder<Postgres>, rule: &Rule) {
    let text = rule.to_string();
    let pattern = text.split(':').next().unwrap_or_default();
    if pattern.contains('/') {
        let is_address = format!(r"e.kind <> 'dns' and {DESTINATION} ~ '^\d+\.\d+\.\d+\.\d+$'");
        query
            .push(format!(" and case when {is_address} then {DESTINATION}::inet <<= "))
            .push_bind(pattern.to_owned())
            .push("::inet end");
    } else {
        query
            .push(format!(" and {DESTINATION} like "))
            .push_bind(escape_like(pattern).replace('*', "%"));
    }
    if let Some(port) = rule.port() {
        query
            .push(" and coalesce((e.detail ->> 'port')::int = ")
            .push_bind(i32::from(port))
            .push(", true)");
    }
}

/// Escapes text for a `like` pattern.
fn escape_like(text: &str) -> String {
    text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_")
}

fn parse_kinds(list: &str) -> Result<Vec<String>> {
    let parse = |written: &str| match written.trim().to_ascii_lowercase() {
        kind if Detail::KINDS.contains(&kind.as_str()) => Ok(kind),
        _ => Err(Error::invalid(format!(
            "{} is not a kind of event. Use {}",
            quoted(written),
            Detail::KINDS.join(", ")
        ))),
    };
    list.split(',').map(parse).collect()
}
