//! Forcing the order of a race. Postgres gives a row to those who wait for it in the order that they came.

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::Database;

pub struct RowLock<'a> {
    database: &'a Database,
    holder: PgConnection,
}

impl<'a> RowLock<'a> {
    pub async fn take(database: &'a Database, table: &str, id: &str) -> Self {
        let mut holder = database.connect().await;
        let lock = format!("begin; select from {table} where id = '{id}' for no key update");
        let locked = sqlx::raw_sql(AssertSqlSafe(lock)).execute(&mut holder).await.unwrap();
        assert_eq!(locked.rows_affected(), 1, "{table} has no row {id}");
        Self { database, holder }
    }

    /// How many of the server's queries are waiting for a lock.
    pub async fn waiters(&self) -> u64 {
        let waiters = "select from pg_stat_activity
            where datname = current_database() and wait_event in ('tuple', 'transactionid')";
        self.database.execute(waiters).await
    }

    pub async fn release(self) {
        self.holder.close().await.unwrap();
    }
}
