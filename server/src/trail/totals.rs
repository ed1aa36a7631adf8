//! The `totals` table: each team's denials, spend and outcomes so far. A total is raised in the transaction that
//! stores what it counts, so every server reports the same figure, and a restart resets nothing.

use std::collections::{BTreeMap, HashMap};

use paddock_protocol::{
    TeamId,
    api::{RunOutcome, wire_name},
    event::Detail,
    policy::Verdict,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{NewEvent, heads::Head};
use crate::{
    error::Result,
    platform::sql_enum::{Sql, SqlEnum},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// By the kind of event.
    Denials,
    /// In millionths of a dollar.
    Spend,
    /// By outcome.
    Outcomes,
}

impl SqlEnum for Kind {
    const SQL_TYPE: &str = "total_kind";
}

/// Amounts by team, kind and label. Two writers take their rows in this same order.
pub(super) type Sums<'a> = BTreeMap<(Uuid, Kind, &'a str), u64>;

pub struct Total {
    pub team: String,
    pub kind: Sql<Kind>,
    pub label: String,
    pub value: f64,
}

pub async fn list(db: &PgPool) -> Result<Vec<Total>> {
    let totals = sqlx::query_as!(
        Total,
        r#"select name as team, kind as "kind: Sql<Kind>", label, value::float8 as "value!"
           from totals join teams on id = team_id where removed_at is null"#
    );
    Ok(totals.fetch_all(db).await?)
}

pub async fn count_outcome(tx: &mut PgConnection, team: TeamId, outcome: RunOutcome) -> Result<()> {
    // The caller also writes to a trail, before or after this, and two callers must take both locks in one order.
    super::heads::take_turn(tx).await?;

    add(tx, BTreeMap::from([((team.0, Kind::Outcomes, &*wire_name(&outcome)), 1)])).await
}

pub(super) fn sum_up(heads: &HashMap<Uuid, Head>, events: &[NewEvent]) -> Sums<'static> {
    let mut sums = BTreeMap::new();
    for event in events {
        let team = heads.get(&event.trail()).and_then(|head| head.team);
        if let Some((team, (kind, label, amount))) = team.zip(share_of(&event.detail)) {
            let sum: &mut u64 = sums.entry((team, kind, label)).or_default();
            *sum = sum.saturating_add(amount);
        }
    }
    sums
}

fn share_of(detail: &Detail) -> Option<(Kind, &'static str, u64)> {
    let (label, verdict) = match detail {
        Detail::Model(call) => return Some((Kind::Spend, "", call.cost?)),
        Detail::Dns(dns) => ("dns", dns.verdict),
        Detail::Connect(connect) => ("connect", connect.verdict),
        Detail::Http(http) => ("http", http.verdict),
        Detail::Git(git) => ("git", git.verdict),
        Detail::Mcp(call) => ("mcp", call.verdict),
        _ => return None,
    };
    (verdict == Verdict::Denied).then_some((Kind::Denials, label, 1))
}

pub(super) async fn add(tx: &mut PgConnection, sums: Sums<'_>) -> Result<()> {
    if sums.is_empty() {
        return Ok(());
    }
    let rows = sums.into_iter().map(|((team, kind, label), value)| json!({"team_id": team, "kind": kind, "label": label, "value": value}));
    sqlx::query!(
        "insert into totals select * from jsonb_populate_recordset(null::totals, $1)
         on conflict (team_id, kind, label) do update set value = totals.value + excluded.value",
        Value::Array(rows.collect()),
    )
    .execute(tx)
    .await?;
    Ok(())
}
