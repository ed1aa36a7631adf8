//! The `usage` table: what sessions take of hosts and of quotas. Triggers add a row for each change, so
//! writers never wait for each other, and only the sums mean anything.

use crate::error::Result;

pub async fn merge(db: &sqlx::PgPool) -> Result<()> {
    sqlx::query!(
        "with parts as (
             delete from usage where ctid in (
                 select ctid from usage where (host_id, team_id, is_on_host) in (
                     select host_id, team_id, is_on_host from usage group by 1, 2, 3 having count(*) > 1
                 ) for update skip locked
             ) returning *
         )
         insert into usage select host_id, team_id, is_on_host, sum(sessions), sum(cpus), sum(memory_mib), sum(disk_mib)
         from parts group by 1, 2, 3"
    )
    .execute(db)
    .await?;
    Ok(())
}
