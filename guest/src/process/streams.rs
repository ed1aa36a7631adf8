//! Where a process's input comes from and its output goes: one channel, or a job that outlives channels.

use bytes::Bytes;
use paddock_protocol::guest::{Channel, Control, Exit, Item, Pipe};

pub trait Streams: Send + Sync + 'static {
    fn write(&self, pipe: Pipe, bytes: Bytes) -> impl Future<Output = ()> + Send;
    fn end(&self, exit: Exit) -> impl Future<Output = ()> + Send;
    /// `None` at the end of input.
    fn input(&self) -> impl Future<Output = Option<Bytes>> + Send;
    fn control(&self) -> impl Future<Output = Option<Control>> + Send;
    /// Returns once nobody wants the process any more.
    fn closed(&self) -> impl Future<Output = ()> + Send;
}

/// A write fails only when the channel has closed, which ends the whole task.
impl Streams for Channel {
    async fn write(&self, pipe: Pipe, bytes: Bytes) {
        let _ = Channel::write(self, pipe, bytes).await;
    }

    async fn end(&self, exit: Exit) {
        let _ = Channel::end(self, Some(exit)).await;
    }

    async fn input(&self) -> Option<Bytes> {
        match self.receive().await? {
            Item::Data(_, bytes) => Some(bytes),
            Item::End(_) => None,
        }
    }

    async fn control(&self) -> Option<Control> {
        self.receive_control().await
    }

    async fn closed(&self) {
        Channel::closed(self).await;
    }
}
