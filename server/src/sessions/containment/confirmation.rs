//! Waiting until hosts have carried out a change to many sessions, and naming each host that has not.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::{
    error::{ContainmentError, Result},
    platform::app::App,
};

/// Clients give up on an answer after three minutes.
const WAIT_LIMIT: Duration = Duration::from_secs(150);
/// A wake-up for each of a thousand reports would cost more than the reports do.
const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const MAX_NAMED_SESSIONS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    /// Each VM is at rest.
    Rest,
    /// Each VM that runs has its newest policy.
    Policy,
}

struct Straggler {
    name: String,
    host: String,
    is_online: bool,
    /// Why the host cannot pause the session. The session has no egress all the same.
    refusal: Option<String>,
}

/// `change` is such as "the block", and stands whatever this function returns.
pub async fn wait(app: &App, sessions: &[Uuid], awaited: Awaited, change: &str) -> Result<()> {
    let started = Instant::now();
    loop {
        let stragglers = stragglers(app, sessions, awaited).await?;
        let is_at_work = |it: &Straggler| it.is_online && it.refusal.is_none();
        if !stragglers.iter().any(is_at_work) || started.elapsed() > WAIT_LIMIT {
            return conclude(&stragglers, change);
        }
        sleep((started.elapsed() / 20).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn stragglers(app: &App, sessions: &[Uuid], awaited: Awaited) -> Result<Vec<Straggler>> {
    let stragglers = sqlx::query_as!(
        Straggler,
        r#"select s.name, h.name as host, h.online_until > now() as "is_online!",
                  case when f.generation >= s.generation and f.state = 'running' then f.detail end as refusal
           from sessions s join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
           where s.id = any($1) and holds_memory(s, f) and f.state <> 'deleted' and f.phase <> 'archived'
             and ($2 or f.generation < s.generation)
           order by s.name"#,
        sessions,
        awaited == Awaited::Rest,
    );
    Ok(stragglers.fetch_all(&app.db).await?)
}

fn conclude(stragglers: &[Straggler], change: &str) -> Result<()> {
    let mut groups: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for Straggler { name, host, is_online, refusal } in stragglers {
        groups.entry((host, *is_online, refusal)).or_default().push(name);
    }
    let lines = groups.into_iter().map(|((host, is_online, refusal), names)| {
        let names = paddock_text::abridged_to(MAX_NAMED_SESSIONS, names);
        match refusal {
            Some(why) => format!("{host} has cut off {names}, but cannot pause the VM: {why}"),
            None if is_online => format!("{host} is still at work on {names}"),
            None => format!("{host} cannot be reached, so {names} may still be running with egress. The host catches up when it is back"),
        }
    });
    let text = format!(
        "{change} stands, but not every host has confirmed it:\n  {}",
        Vec::from_iter(lines).join("\n  ")
    );
    match stragglers {
        [] => Ok(()),
        _ if stragglers.iter().any(|it| !it.is_online) => {
            Err(ContainmentError::HostsAway(text).into())
        }
        _ => Err(ContainmentError::Unconfirmed(text).into()),
    }
}
