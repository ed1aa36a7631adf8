//! One real Postgres for the whole test program, with a database for each test.

use std::{
    io::{BufRead, BufReader},
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::{Child, Command, Stdio},
    sync::{LazyLock, Mutex},
    time::Duration,
};

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::sync::Mutex as AsyncMutex;
use uuid::Uuid;

use crate::platform::config::Config;

const TEMPLATE: &str = "migrated";
const NOBODY: u32 = 65534;

static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);
/// Databases whose tests have ended. `Drop` cannot wait for Postgres, so the next test removes them.
static UNUSED: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Cluster {
    socket_folder: String,
    /// The admin is part of the template, so this key works in every database.
    admin_token: String,
    /// The cluster lasts until this process's standard input is closed.
    _supervisor: Child,
}

impl Cluster {
    fn start() -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", include_str!("postgres.sh")]);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        // In a group of its own, the script outlives a Ctrl-C for long enough to clean up.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        // Postgres refuses to run as root.
        if tempfile::tempfile().unwrap().metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        let mut supervisor = command.spawn().expect("cannot run sh");
        let first_line = BufReader::new(supervisor.stdout.take().unwrap()).lines().next();
        let socket_folder = first_line
            .expect("cannot start Postgres. On Debian, install the package postgresql")
            .unwrap();
        // The caller's runtime cannot be blocked on. A template must also have no connections, and
        // those of this runtime end with it.
        let admin_token = std::thread::scope(|scope| {
            let migrate = || super::server::runtime().block_on(make_template(&socket_folder));
            scope.spawn(migrate).join().unwrap()
        });
        Self { socket_folder, admin_token, _supervisor: supervisor }
    }
}

/// Returns the admin's key.
async fn make_template(socket_folder: &str) -> String {
    execute(&url(socket_folder, "postgres"), format!("create database {TEMPLATE}")).await;
    let database_url = url(socket_folder, TEMPLATE);
    execute(&database_url, include_str!("clock.sql").to_owned()).await;
    let config = Config { database_url: Some(database_url), ..Config::default() };
    crate::admin_token(&config).await.unwrap()
}

fn url(socket_folder: &str, database: &str) -> String {
    format!("postgres://paddock@localhost:5432/{database}?host={socket_folder}&sslmode=disable")
}

async fn execute(url: &str, statements: String) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();
}

pub fn admin_token() -> &'static str {
    &CLUSTER.admin_token
}

pub struct Database {
    name: String,
    /// Kept between statements, since a new connection costs more than most of them.
    connection: AsyncMutex<Option<PgConnection>>,
}

impl Database {
    pub async fn create() -> Self {
        Self::copy_of(TEMPLATE).await
    }

    /// No server may be connected.
    pub async fn copy(&self) -> Self {
        if let Some(connection) = self.connection.lock().await.take() {
            connection.close().await.unwrap();
        }
        Self::copy_of(&self.name).await
    }

    async fn copy_of(source: &str) -> Self {
        let cluster = url(&CLUSTER.socket_folder, "postgres");
        let unused = std::mem::take(&mut *UNUSED.lock().unwrap());
        for name in unused {
            execute(&cluster, format!("drop database {name} with (force)")).await;
        }
        let name = format!("test_{}", Uuid::new_v4().simple());
        execute(&cluster, format!("create database {name} template {source}")).await;
        Self { name, connection: AsyncMutex::default() }
    }

    pub fn url(&self) -> String {
        url(&CLUSTER.socket_folder, &self.name)
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url()).await.unwrap()
    }

    /// Returns how many rows the statements selected or changed.
    pub async fn execute(&self, statements: &str) -> u64 {
        let mut connection = self.connection.lock().await;
        let connection = match &mut *connection {
            Some(connection) => connection,
            none => none.insert(self.connect().await),
        };
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(connection).await.unwrap().rows_affected()
    }

    /// Moves `now()`. Hosts that are online stay so, as their heartbeats would have kept them.
    pub async fn advance(&self, by: Duration) {
        let by = format!("interval '{} microseconds'", by.as_micros());
        self.execute(&format!(
            "update hosts set online_until = online_until + {by} where online_until > now();
             update test_clock.skipped set length = length + {by}"
        ))
        .await;
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        UNUSED.lock().unwrap().push(std::mem::take(&mut self.name));
    }
}
