//! A connection's channels. Reverse forwards add channels from tasks of their own.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use paddock_protocol::guest::{self, Process};
use russh::{ChannelId, ChannelWriteHalf, server::Msg};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::input::Input;
use crate::platform::requester;

/// A browser behind `ssh -D` opens many channels.
const MAX_CHANNELS: usize = 256;
/// The limit on waiting input, for all of a connection's channels. Only a client that ignores the window
/// reaches this limit.
const MAX_INPUT_BYTES: usize = 128 << 20;

#[derive(Clone, Default)]
pub struct Channels(Arc<Mutex<HashMap<ChannelId, Slot>>>);

#[derive(Default)]
pub struct Slot {
    pub input: Input,
    pub guest: guest::Channel,
    /// The process that the client's requests describe, until a shell or command starts that process.
    pub waiting: Option<(ChannelWriteHalf<Msg>, Process)>,
    task: Option<AbortOnDropHandle<()>>,
}

impl Channels {
    pub fn all(&self) -> MutexGuard<'_, HashMap<ChannelId, Slot>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // russh does not say when a channel that we closed first is gone.
        all.retain(|_, slot| !slot.task.as_ref().is_some_and(AbortOnDropHandle::is_finished));
        all
    }

    pub fn is_full(&self) -> bool {
        self.all().len() >= MAX_CHANNELS
    }

    /// Starts a channel's task, which ends with its channel.
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        &self,
        id: ChannelId,
        task: impl FnOnce(Input, guest::Channel) -> F,
    ) {
        let mut all = self.all();
        let slot = all.entry(id).or_default();
        let task = task(slot.input.clone(), slot.guest.clone()).in_current_span();
        slot.task = Some(AbortOnDropHandle::new(tokio::spawn(requester::inherit(task))));
    }

    pub fn input(&self, id: ChannelId) -> Option<Input> {
        Some(self.all().get(&id)?.input.clone())
    }

    pub fn is_any_behind(&self) -> bool {
        self.all().values().any(|slot| slot.input.is_behind())
    }

    pub fn is_overflowing(&self) -> bool {
        self.all().values().map(|slot| slot.input.len()).sum::<usize>() > MAX_INPUT_BYTES
    }
}
