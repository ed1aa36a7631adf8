//! The gauges of the whole installation, for which every server reports the same values.

use opentelemetry::KeyValue;
use paddock_protocol::{Resources, api::Host};

use crate::{catalog::hosts, error::Result, platform::app::App};

pub async fn measure(app: &App) -> Result<()> {
    let App { db, metrics, .. } = app;
    let counts = sqlx::query!(
        r#"select true as "is_session!", state::text as "state!", count(session_id) as "count!"
           from unnest(enum_range(null::observed_state)) as state
           left join (select * from session_facts where state <> 'deleted') f using (state)
           where state <> 'deleted' group by state
           union all select false, state::text, count(id) from unnest(enum_range(null::run_state)) as state
           left join (select * from runs where state <> 'ended') r using (state)
           where state <> 'ended' group by state"#
    );
    for row in counts.fetch_all(db).await? {
        if row.is_session { &metrics.sessions } else { &metrics.runs }
            .record(row.count, &[KeyValue::new("state", row.state)]);
    }
    for Host { name, online, capacity, used, .. } in hosts::list(&mut *db.acquire().await?).await? {
        let host = KeyValue::new("host", name);
        metrics.host_online.record(online.into(), std::slice::from_ref(&host));
        for (kind, Resources { cpus, memory, disk }) in [("capacity", capacity), ("used", used)] {
            for (gauge, amount) in
                metrics.host_room.iter().zip([cpus.into(), memory.bytes(), disk.bytes()])
            {
                gauge.record(amount, &[host.clone(), KeyValue::new("kind", kind)]);
            }
        }
    }
    Ok(())
}
