//! A real laptop's side against the real guest's side, or against a scripted guest, over a socket pair.

mod carrying;
mod holding;
mod ignoring;
mod merging;
mod scripted;
mod undoing;

use std::{
    fs,
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::PathBuf,
    process::Command,
    thread,
};

use proptest::test_runner::{Config, RngSeed};

use crate::{
    guest,
    laptop::{self, Answers, Exchange, Peer, Reason, Report, Start, Undone},
};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The folders `laptop` and `guest`, and the records of their pair.
struct Bench {
    top: tempfile::TempDir,
}

impl Bench {
    /// Runs `script` on the laptop, and makes the first sync.
    fn new(script: &str) -> Self {
        let bench = Self::unsynced(script);
        bench.sync();
        bench
    }

    fn unsynced(script: &str) -> Self {
        // Every change is flushed to the disk, which memory does sooner.
        let bench = Self { top: tempfile::tempdir_in("/dev/shm").unwrap() };
        bench.run(".", "mkdir laptop guest");
        laptop::create(&bench.path("records"), Start::Replace).unwrap();
        bench.laptop(script);
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    #[track_caller]
    fn run(&self, folder: &str, script: &str) -> String {
        let mut shell = Command::new("bash");
        shell.args(["-euc", script]).current_dir(self.path(folder));
        for part in ["AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"] {
            shell.env(format!("GIT_{part}"), "tester");
        }
        let done = shell.output().unwrap();
        assert!(done.status.success(), "{script}: {}", String::from_utf8_lossy(&done.stderr));
        String::from_utf8_lossy(&done.stdout).trim_end().to_owned()
    }

    #[track_caller]
    fn laptop(&self, script: &str) -> String {
        self.run("laptop", script)
    }

    #[track_caller]
    fn guest(&self, script: &str) -> String {
        self.run("guest", script)
    }

    fn exchange(&self) -> Exchange {
        Exchange::open(&self.path("laptop"), &self.path("records")).unwrap()
    }

    fn connect(&self) -> Peer {
        self.connect_through(|socket| socket)
    }

    /// `tap` wraps what the laptop reads.
    fn connect_through<R: Read + Send + 'static>(&self, tap: impl FnOnce(UnixStream) -> R) -> Peer {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let root = self.path("guest");
        let guest =
            thread::spawn(move || _ = guest::serve(&root, theirs.try_clone().unwrap(), theirs));
        Peer::new(tap(ours.try_clone().unwrap()), Hangup { socket: ours, guest: Some(guest) })
    }

    fn try_sync(&self, peer: &mut Peer, answers: &Answers) -> anyhow::Result<Report> {
        let mut report = Report::default();
        self.exchange().run(peer, answers, &mut report).map(|()| report)
    }

    fn sync(&self) -> Report {
        self.try_sync(&mut self.connect(), &Answers::default()).unwrap()
    }

    fn accept(&self, report: &Report) -> Report {
        let accept = report.held.iter().map(|held| held.code.clone()).collect();
        self.try_sync(&mut self.connect(), &Answers { accept, ..Answers::default() }).unwrap()
    }

    fn reject(&self, report: &Report) -> Report {
        let reject = report.held.iter().map(|held| held.code.clone()).collect();
        self.try_sync(&mut self.connect(), &Answers { reject, ..Answers::default() }).unwrap()
    }

    fn undo(&self) -> Option<Undone> {
        laptop::undo(&self.path("laptop"), &self.path("records")).unwrap()
    }

    /// Every file and link of a side, with its kind and content.
    fn describe(&self, side: &str) -> String {
        self.run(
            side,
            "find . -name .git -prune -o -type l -printf '%p %l\\n' -o -type f -printf '%p ' \
             \\( -perm -100 -printf 'x ' -o -true \\) -exec cksum {} \\; | LC_ALL=C sort",
        )
    }

    #[track_caller]
    fn assert_in_step(&self) {
        assert_eq!(self.describe("laptop"), self.describe("guest"));
    }

    #[track_caller]
    fn assert_guest_lacks(&self, text: &str) {
        assert_eq!(self.guest(&format!("grep -rl {text} . || true")), "");
    }

    fn has(&self, path: &str) -> bool {
        fs::symlink_metadata(self.path(path)).is_ok()
    }
}

/// The laptop's output. Dropping it waits for the guest, which still writes its cache.
struct Hangup {
    socket: UnixStream,
    guest: Option<thread::JoinHandle<()>>,
}

impl Write for Hangup {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Hangup {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.guest.take().unwrap().join().unwrap();
    }
}

/// Each held path, with the reason.
fn held(report: &Report) -> Vec<(String, Reason)> {
    let groups = report.held.iter();
    groups
        .flat_map(|held| held.changes.iter().map(|it| (it.path.to_string(), held.reason)))
        .collect()
}

/// Calls `on_read` with all that has been read so far, before the laptop gets the last of it.
struct Tap<F> {
    socket: UnixStream,
    seen: Vec<u8>,
    on_read: F,
}

fn tap<F: FnMut(&str) -> io::Result<()>>(on_read: F) -> impl FnOnce(UnixStream) -> Tap<F> {
    |socket| Tap { socket, seen: Vec::new(), on_read }
}

impl<F: FnMut(&str) -> io::Result<()>> Read for Tap<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let limit = buffer.len().min(16);
        let length = self.socket.read(&mut buffer[..limit])?;
        self.seen.extend(&buffer[..length]);
        (self.on_read)(&String::from_utf8_lossy(&self.seen)).map(|()| length)
    }
}
