//! How far a reader may follow the events by id.
//!
//! One trail's events commit in the order of their ids. Those of different trails need not, so a reader that
//! went straight to the newest id could pass an event that commits a moment later.

use sqlx::PgPool;

use crate::error::Result;

#[derive(Clone, Copy)]
pub struct Horizon {
    /// The highest id that has been committed.
    pub newest: i64,
    /// No further event will appear up to this id.
    pub settled: i64,
}

impl Horizon {
    /// The horizon holds for queries that begin after this one.
    pub async fn load(db: &PgPool) -> Result<Self> {
        let row = sqlx::query!(
            r#"select coalesce((select max(id) from events), 0) as "newest!", uncommitted_events_after() as limit"#
        );
        let row = row.fetch_one(db).await?;
        Ok(Self {
            newest: row.newest,
            settled: row.limit.map_or(row.newest, |id| id.min(row.newest)),
        })
    }
}
