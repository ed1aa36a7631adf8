//! `paddock spend`: what sessions have spent on models, as far as a user may see.

use chrono::{DateTime, Utc};
use paddock_protocol::{
    TeamId,
    api::{MonthlyCap, Spend, SpendBy, SpendItem, User, wire_name},
    run::dollars,
};
use sqlx::PgPool;

use crate::{error::Result, identity::visibility::Visibility};

const MAX_ITEMS: i64 = 1000;

/// The spend of one team, or of every team that the user can see.
pub async fn report(
    db: &PgPool,
    user: &User,
    team: Option<TeamId>,
    since: DateTime<Utc>,
    by: SpendBy,
) -> Result<Spend> {
    let visibility = Visibility::of(user);
    let teams = team.map(|team| vec![team.0]).or(visibility.teams);
    let rows = sqlx::query!(
        r#"select label as "name!", t.name as team, least(sum(cost), 1e18)::bigint as "cost!", sum(calls)::bigint as "calls!",
                  sum(unpriced_calls)::bigint as "unpriced_calls!", least(sum(sum(cost)) over (), 1e18)::bigint as "total!"
           from spend join teams t on t.id = spend.team_id join users u on u.id = spend.owner_id
           join sessions s on s.id = spend.session_id
           join sessions origin on origin.id = coalesce(s.check_of, spend.account),
           lateral (select is_hidden(origin.private, origin.owner_id, origin.team_id, $4, $5) as is_private) privacy,
           lateral (select case $3 when 'user' then u.name when 'model' then model
                           else case when is_private then '(private)' else origin.name end end as label) named
           where minute >= date_trunc('minute', $2::timestamptz) and ($1::uuid[] is null or spend.team_id = any($1))
           group by label, t.name, case when $3 = 'run' and not is_private then origin.id end
           order by sum(cost) desc, label limit $6"#,
        teams.as_deref(),
        since,
        wire_name(&by),
        visibility.viewer,
        &visibility.limited_teams,
        MAX_ITEMS,
    );
    let rows = rows.fetch_all(db).await?;
    let caps = sqlx::query!(
        r#"select name, monthly_cap(id) as "cap!", spent_this_month(id) as "spent!",
                  (select coalesce(sum(greatest(reserved - spent_from(account), 0)), 0)::bigint
                   from shares where team_id = teams.id) as "reserved!"
           from teams where monthly_cap(id) is not null and removed_at is null and ($1::uuid[] is null or id = any($1))
           order by name"#,
        teams.as_deref(),
    );
    let caps = caps.fetch_all(db).await?.into_iter().map(|row| MonthlyCap {
        team: row.name,
        cap_usd: dollars(row.cap as u64),
        spent_usd: dollars(row.spent as u64),
        reserved_usd: dollars(row.reserved as u64),
    });
    let total_usd = dollars(rows.first().map_or(0, |row| row.total as u64));
    let items = rows.into_iter().map(|row| SpendItem {
        name: row.name,
        team: row.team,
        cost_usd: dollars(row.cost as u64),
        calls: row.calls,
        unpriced_calls: row.unpriced_calls,
    });
    Ok(Spend { since, by, total_usd, items: items.collect(), caps: caps.collect() })
}
