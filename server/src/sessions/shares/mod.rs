//! A team's monthly cap: the `shares` table.
//!
//! Hosts enforce the cap without the server, so each *account*, which is a session with its forks, is given a share
//! before it can spend. The invariant is that the month's spend and the unspent parts of all shares fit the cap.
//!
//! ```text
//!            its intent is sent              it sleeps                its host confirms that,
//! no share ─────────────────────> open ───────────────────> closed ─── and has shipped its events ──> no share
//!                                 │  ^                        │
//!                                 └──┴── it spends, or wakes ─┘
//! ```

mod apportion;

use paddock_protocol::{
    HostId, TeamId,
    policy::{Policy, Rule},
    run::prices::Prices,
    secret::Binding,
};
use serde::Deserialize;
use serde_json::Value;
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use self::apportion::{Account, Activity, Share, apportion};
use super::intent;
use crate::{
    catalog::run_settings,
    error::Result,
    platform::changes::{Change, announce_all},
};

/// Whether a session can reach a destination that costs money.
pub fn can_spend(policy: &Policy, bindings: &[Binding], prices: &Prices) -> bool {
    let named = policy.allow.iter().chain(bindings.iter().flat_map(|binding| &binding.to));
    let mut destinations = prices.destinations.iter().chain(named).map(Rule::example);
    destinations.any(|(destination, _)| {
        prices.meters(&destination) && policy.decide(&destination, None).enforce().is_ok()
    })
}

/// Like [`can_spend`], for a policy and bindings as the database holds them.
pub fn can_spend_as_stored(policy: &Value, bindings: &Value, prices: &Prices) -> bool {
    let policy = Policy::deserialize(policy).unwrap_or_default();
    can_spend(&policy, &Vec::deserialize(bindings).unwrap_or_default(), prices)
}

/// The teams that have a cap, or that still have shares from one.
pub async fn teams(db: &PgPool) -> Result<Vec<TeamId>> {
    let teams = sqlx::query_scalar!(
        r#"select id as "id!" from teams where monthly_cap(id) is not null and removed_at is null
           union select team_id from shares"#
    );
    Ok(teams.fetch_all(db).await?.into_iter().map(TeamId).collect())
}

/// Opens, raises, closes and releases the team's shares, as its sessions now need them.
pub async fn rebalance(db: &PgPool, team: TeamId) -> Result<()> {
    let prices = run_settings::prices(db, team).await?;
    let mut tx = db.begin().await?;
    sqlx::query!(
        "select pg_advisory_xact_lock(hashtextextended('shares ' || $1::uuid, 0))",
        team.0
    )
    .execute(&mut *tx)
    .await?;
    let Some(Books { unspent, members, accounts }) = load(&mut tx, team, &prices).await? else {
        return Ok(());
    };
    let shares = match unspent {
        Some(unspent) => apportion(unspent, &accounts),
        None => vec![None; accounts.len()],
    };
    let mut changes = Vec::new();
    let mut closing = Vec::new();
    for (account, share) in accounts.iter().zip(shares).filter(|(it, new)| it.share != *new) {
        save(&mut tx, team, account.id, share).await?;
        let present = members.iter().filter(|it| it.account == account.id && it.is_on_host);
        match share {
            // Only a new generation lets the host confirm that it has heard.
            Some(Share { limit: 0, .. }) => closing.extend(present.map(|it| it.session)),
            None if unspent.is_some() => {}
            _ => changes.extend(
                present.map(|it| Change::Intent { session: it.session.into(), host: it.host }),
            ),
        }
    }
    intent::revise_all(&mut tx, &closing, &[]).await?;
    announce_all(&mut tx, changes).await?;
    Ok(tx.commit().await?)
}

/// Sends hosts the team's sessions again, which is how sessions learn that a cap has come or gone.
pub async fn announce_cap(db: &PgPool, team: TeamId) -> Result<()> {
    rebalance(db, team).await?;
    let mut tx = db.begin().await?;
    let hosts =
        sqlx::query_scalar!("select host_id from usage where team_id = $1 group by 1", team.0);
    let hosts = hosts.fetch_all(&mut *tx).await?.into_iter();
    announce_all(&mut tx, hosts.map(|host| Change::Intents { host: HostId(host) })).await?;
    Ok(tx.commit().await?)
}

struct Books {
    /// What the month's spend has left of the cap. `None` if the cap has been removed.
    unspent: Option<i64>,
    accounts: Vec<Account>,
    members: Vec<Member>,
}

/// One of an account's sessions.
struct Member {
    session: Uuid,
    account: Uuid,
    host: HostId,
    is_on_host: bool,
}

/// Everything is read in one statement, so that a call is either in every sum or in none. `None` if no session is
/// awake or has a share.
async fn load(tx: &mut PgConnection, team: TeamId, prices: &Prices) -> Result<Option<Books>> {
    let rows = sqlx::query!(
        r#"select s.id, account.id as "account!", f.host_id, a.policy, a.bindings, is_on_host as "is_on_host!",
                  spent_from(account.id) as "spent!", coalesce((s.run ->> 'budget')::bigint, s.budget) as budget,
                  sh.ledger_limit as "limit?", sh.reserved as "reserved?", is_awake as "is_awake!",
                  (not is_on_host or f.generation >= s.generation and not holds_memory(s, f))
                      and (coalesce(h.events_until, now()) > f.state_since
                           or not is_on_host and f.state_since < now() - interval '1 day') as "is_settled!",
                  (select monthly_cap($1) - spent_this_month($1)) as unspent
           from sessions s join session_facts f on f.session_id = s.id join hosts h on h.id = f.host_id
           join session_access a on a.session_id = s.id
           cross join lateral (select coalesce(s.fork_of, s.id) as id) account
           left join shares sh on sh.account = account.id,
           lateral (select f.state <> 'deleted' and f.phase <> 'archived' as is_on_host) place,
           lateral (select is_on_host and s.goal = 'running' and holds_memory(s, f) and s.pool_id is null
                           and s.run -> 'is_sealed' is distinct from 'true' as is_awake) wakefulness
           where s.team_id = $1 and (is_awake or sh.account is not null) order by account.id"#,
        team.0,
    );
    let rows = rows.fetch_all(tx).await?;
    let Some(unspent) = rows.first().map(|row| row.unspent) else { return Ok(None) };
    let accounts = rows.chunk_by(|first, second| first.account == second.account).map(|sessions| {
        let is_spending = sessions
            .iter()
            .any(|it| it.is_awake && can_spend_as_stored(&it.policy, &it.bindings, prices));
        let activity = match sessions.iter().all(|it| it.is_settled) {
            _ if is_spending => Activity::Spending,
            true => Activity::Settled,
            false => Activity::Stopping,
        };
        let first = &sessions[0];
        let share =
            first.limit.zip(first.reserved).map(|(limit, reserved)| Share { limit, reserved });
        Account { id: first.account, spent: first.spent, budget: first.budget, activity, share }
    });
    let members = rows.iter().map(|row| Member {
        session: row.id,
        account: row.account,
        host: HostId(row.host_id),
        is_on_host: row.is_on_host,
    });
    Ok(Some(Books { unspent, accounts: accounts.collect(), members: members.collect() }))
}

async fn save(
    tx: &mut PgConnection,
    team: TeamId,
    account: Uuid,
    share: Option<Share>,
) -> Result<()> {
    sqlx::query!(
        "with released as (delete from shares where account = $1 and $3::bigint is null)
         insert into shares select $1, $2, $3, $4 where $3 is not null
         on conflict (account) do update set ledger_limit = $3, reserved = $4",
        account,
        team.0,
        share.map(|share| share.limit),
        share.map(|share| share.reserved),
    )
    .execute(tx)
    .await?;
    Ok(())
}
