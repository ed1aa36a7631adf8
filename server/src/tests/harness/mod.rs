//! A whole installation inside a test.
//!
//! ```text
//! test ── Client ── HTTP ──> the real server ──> a database of the test's own
//!   │                           ^
//!   │                           │ the real host link
//!   └── Host, Script ──> scripted host ── the real guest channel ──> scripted guests
//! ```
//!
//! Tests reach the server only from outside, so they hold however its inside is arranged.

mod client;
mod guest;
mod host;
mod postgres;
mod receiver;
mod requests;
mod row_lock;
mod server;
mod wait;

use std::{
    cell::{Cell, RefCell},
    fmt::Debug,
    net::{SocketAddr, TcpListener},
    time::Duration,
};

use paddock_protocol::{Mebibytes, host_link::HostStatus};
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::{Semaphore, SemaphorePermit};

pub use self::{
    client::{Answer, Client, assert_includes, assert_says, text},
    guest::Script,
    host::Host,
    postgres::Database,
    receiver::{Receiver, Request},
    row_lock::RowLock,
    wait::{PATIENCE, eventually},
};
use self::{guest::Scripts, server::Server};
use crate::platform::{
    clock,
    config::{Config, Defaults},
};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const WEEK: Duration = Duration::from_hours(7 * 24);
/// The period of most background jobs.
const TICK: Duration = Duration::from_secs(2);

/// Each server has a pool of connections, and the cluster takes only so many.
static TURNS: Semaphore = Semaphore::const_new(8);

pub struct Paddock {
    /// In the team `default`.
    pub admin: Client,
    server: Option<Server>,
    pub config: Config,
    pub database: Database,
    /// It stays open while the server is stopped, so that no other test takes its port.
    api: TcpListener,
    hosts: RefCell<Vec<Host>>,
    scripts: Scripts,
    skipped: Cell<Duration>,
    _state_dir: TempDir,
    _turn: SemaphorePermit<'static>,
}

impl Paddock {
    /// With one host, which has room for eight sessions of the default size.
    pub async fn start() -> Self {
        let paddock = Self::without_host(|_| {}).await;
        paddock.add_host("host", |_| {}).await;
        paddock
    }

    /// By default a session takes 1 CPU, 1G of memory and 1G of disk, and webhooks may go to 127.0.0.1.
    pub async fn without_host(configure: impl FnOnce(&mut Config)) -> Self {
        let turn = TURNS.acquire().await.unwrap();
        let database = Database::create().await;
        let state_dir = TempDir::new().unwrap();
        let api = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut config = Config {
            listen: api.local_addr().unwrap(),
            state_dir: state_dir.path().to_owned(),
            defaults: Defaults { cpus: 1, memory: Mebibytes::gib(1), disk: Mebibytes::gib(1) },
            permit_ranges: vec!["127.0.0.1/32".parse().unwrap()],
            ..Config::default()
        };
        configure(&mut config);
        let mut paddock = Self {
            admin: Client::new(format!("http://{}", config.listen), postgres::admin_token()),
            server: None,
            config,
            database,
            api,
            hosts: RefCell::default(),
            scripts: Scripts::default(),
            skipped: Cell::default(),
            _state_dir: state_dir,
            _turn: turn,
        };
        paddock.start_server().await;
        paddock
    }

    pub fn address(&self) -> SocketAddr {
        self.config.listen
    }

    /// Enrols a host, and waits until it is online.
    pub async fn add_host(&self, name: &str, configure: impl FnOnce(&mut HostStatus)) -> Host {
        let host = Host::enrol(&self.admin, name, self.scripts.clone(), configure).await;
        self.hosts.borrow_mut().push(host.clone());
        host
    }

    /// The first host.
    pub fn host(&self) -> Host {
        self.hosts.borrow()[0].clone()
    }

    /// Says what happens in the guests of the run or session with this name, from now on.
    pub fn script(&self, name: &str, script: Script) {
        self.scripts.set(name, script);
    }

    pub fn stop_server(&mut self) {
        self.server = None;
    }

    pub async fn start_server(&mut self) {
        self.config.database_url = Some(self.database.url());
        let api = self.api.try_clone().unwrap();
        self.server = Some(Server::start(self.config.clone(), api, self.skipped.get()));
        self.admin.get("/readyz").await.ok();
    }

    /// Moves the clocks of Postgres, the server and the hosts, and wakes whatever waits on them.
    pub async fn advance(&self, by: Duration) {
        self.database.advance(by).await;
        self.skipped.set(self.skipped.get() + by);
        clock::advance(by);
        if let Some(server) = &self.server {
            server.advance(by).await;
            if by >= WEEK {
                self.until_trail_has_partition().await;
            }
        }
        self.hosts.borrow().iter().for_each(Host::converge);
        self.database.execute(r#"notify paddock_changes, '"unknown"'"#).await;
    }

    /// The server makes the trail's partitions only a few weeks ahead, and a request fails without one.
    async fn until_trail_has_partition(&self) {
        let partition = "select from pg_class
            where relname = to_char(date_trunc('week', now() at time zone 'UTC'), '\"events_\"YYYYMMDD')";
        eventually(async || self.database.execute(partition).await, |rows| *rows == 1).await;
    }

    /// Like [`eventually`], for what a periodic job brings about: a [`TICK`] passes before each look.
    #[track_caller]
    pub fn tick_until<T: Debug>(
        &self,
        look: impl AsyncFn() -> T,
        is_expected: impl Fn(&T) -> bool,
    ) -> impl Future<Output = T> {
        let tick_and_look = async move || {
            self.advance(TICK).await;
            look().await
        };
        eventually(tick_and_look, is_expected)
    }

    #[track_caller]
    pub fn tick_until_session(&self, name: &str, state: &str) -> impl Future<Output = Value> {
        self.tick_until(
            async move || self.admin.session(name).await,
            move |it| it["state"] == state,
        )
    }

    #[track_caller]
    pub fn tick_until_run(&self, name: &str, state: &str) -> impl Future<Output = Value> {
        self.tick_until(async move || self.admin.run(name).await, move |it| it["state"] == state)
    }

    /// Starts a run whose agent keeps working, and waits until it does. The run is on the first host.
    pub async fn start_endless_run(&self, client: &Client, name: &str, fields: Value) -> Value {
        self.script(name, Script::endless());
        client.start_run(name, fields).await.ok();
        self.host().until_agent_works(name).await;
        client.run(name).await
    }
}
