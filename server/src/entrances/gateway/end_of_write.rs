//! Passes on OpenSSH's word that a command's output is no longer read, as in `ssh … yes | head`.
//!
//! That word is the channel request `eow@openssh.com`, which OpenSSH sends only to a server that goes by
//! OpenSSH's name. russh gives that request to no handler, and only logs it, without its channel. So this
//! module listens to russh's log, and acts only when one channel alone can be meant.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use paddock_protocol::guest::{self, Control};
use russh::{ChannelId, server::Session};

pub const SERVER_ID: &str = "SSH-2.0-OpenSSH_compatible Paddock";
const LOGGED: &str = "unknown channel request eow@openssh.com";

tokio::task_local! {
    static CURRENT: Outputs;
}

/// The commands of one connection whose output the client may yet close.
#[derive(Clone, Default)]
pub struct Outputs(Arc<Mutex<Vec<(ChannelId, guest::Channel)>>>);

impl Outputs {
    /// A command that has ended stays listed while russh knows its channel, since a late request may be
    /// about that command.
    pub fn add(&self, id: ChannelId, guest: guest::Channel, session: &Session) {
        let mut commands = self.lock();
        commands.retain(|(id, _)| session.max_packet_size(id) > 0);
        commands.push((id, guest));
    }

    /// Runs a connection, whose requests then apply to these commands.
    pub fn scope<T>(self, connection: impl Future<Output = T>) -> impl Future<Output = T> {
        // A few copies of a connection's future would fill the stack of a debug build.
        CURRENT.scope(self, Box::pin(connection))
    }

    /// A client finds its output closed only by writing some.
    fn close_the_one_meant(&self) {
        let mut commands = self.lock();
        let with_output = (0..commands.len()).filter(|index| commands[*index].1.received() > 0);
        if let [index] = with_output.collect::<Vec<_>>()[..] {
            commands.remove(index).1.send_control(Control::CloseOutput);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(ChannelId, guest::Channel)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Paddock's own log goes through `tracing`, so the logger of `log` is free. Safe to repeat.
pub fn listen() {
    if log::set_logger(&Listener).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

struct Listener;

impl log::Log for Listener {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("russh::server")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) && record.args().to_string() == LOGGED {
            let _ = CURRENT.try_with(Outputs::close_the_one_meant);
        }
    }

    fn flush(&self) {}
}
