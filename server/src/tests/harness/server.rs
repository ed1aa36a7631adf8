//! The real server, on a thread and a runtime of its own. Stopping it drops every task and connection
//! at once, as a killed process would.

use std::{net::TcpListener, thread::JoinHandle, time::Duration};

use tokio::{
    runtime::Runtime,
    sync::{mpsc, oneshot},
};

use crate::platform::{clock, config::Config};

/// That of a program's main thread, where the server otherwise runs.
const STACK_BYTES: usize = 8 << 20;

/// How far to move the clock, and whom to tell once it has moved.
type Advance = (Duration, oneshot::Sender<()>);

pub struct Server {
    /// The server ends when this is dropped.
    advances: Option<mpsc::Sender<Advance>>,
    thread: Option<JoinHandle<()>>,
}

/// The clock is thread-local, so a runtime has one thread.
pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

impl Server {
    /// `skipped` is how far the test has moved its clock so far.
    pub fn start(config: Config, api: TcpListener, skipped: Duration) -> Self {
        let (advances, requests) = mpsc::channel(1);
        let serve = move || {
            // The test runner shows this log only if the test fails.
            let log = tracing_subscriber::fmt().with_test_writer().finish();
            let _log = tracing::subscriber::set_default(log);
            clock::advance(skipped);
            runtime().block_on(serve(config, api, requests));
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(serve).unwrap();
        Self { advances: Some(advances), thread: Some(thread) }
    }

    pub async fn advance(&self, by: Duration) {
        let (done, moved) = oneshot::channel();
        let _ = self.advances.as_ref().unwrap().send((by, done)).await;
        moved.await.expect("the server has ended");
    }
}

async fn serve(config: Config, api: TcpListener, mut advances: mpsc::Receiver<Advance>) {
    api.set_nonblocking(true).unwrap();
    let api = tokio::net::TcpListener::from_std(api).unwrap();
    let ssh = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let follow_clock = async {
        while let Some((by, done)) = advances.recv().await {
            clock::advance(by);
            let _ = done.send(());
        }
    };
    tokio::select! {
        ended = crate::run(config, api, ssh) => panic!("the server has ended: {ended:?}"),
        () = follow_clock => {}
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.advances = None;
        let ended = self.thread.take().unwrap().join();
        assert!(ended.is_ok() || std::thread::panicking(), "the server has panicked");
    }
}
