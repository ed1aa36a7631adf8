//! A two-way stream that outlives the connections that carry it.
//!
//! Both ends run this code. Each numbers the bytes that it sends, and keeps them until the other
//! acknowledges that its reader consumed them. On a new connection each says how much it has
//! received, and the other sends from there: nothing is lost and nothing repeats.
//!
//! A sender may be [`WINDOW`] bytes and [`MAX_ITEMS`] frames ahead. The receiver always has room
//! for that much, so it never stops reading the connection, and a peer that sends more is cut off.
//!
//! ```text
//!             carry                   close, or the peer's Close
//! detached ----------> attached ----------------------------------> closed
//!     ^                 |    | ^                                      ^
//!     |    connection   |    '-' carry on a newer connection,         |
//!     |      breaks     |        which ends the older one             |
//!     +-----------------'                                             |
//!     '---------------------------- close ----------------------------'
//! ```
//!
//! Reading and writing work both detached and attached. Each direction has four offsets, which only
//! grow, and the window is the distance from the first to the last:
//!
//! ```text
//! acknowledged <= consumed <= received <= queued
//! '---------- the receiver's ---------'   the sender's
//! ```

use std::{collections::VecDeque, io, pin::pin, time::Duration};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
    time::timeout,
};

use super::{Control, Exit, Frame, Link, MAX_CHUNK, Pipe, TerminalSize, frame::malformed};

const WINDOW: u64 = 1 << 20;
const MAX_ITEMS: usize = 1024;
const MAX_CONTROLS: usize = 32;
const LINGER: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Data(Pipe, Bytes),
    /// The last item. From a process, the item says how the process ended.
    End(Option<Exit>),
}

impl Item {
    /// The end takes one offset, so that it can be acknowledged like data.
    fn length(&self) -> u64 {
        match self {
            Self::Data(_, bytes) => bytes.len() as u64,
            Self::End(_) => 1,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the channel is closed")]
pub struct Closed;

/// One end of a channel. Clones share it.
#[derive(Clone, Default)]
pub struct Channel(watch::Sender<State>);

#[derive(Default)]
struct State {
    outgoing: Outgoing,
    incoming: Incoming,
    /// Counts connections. A connection that is no longer the newest stops.
    connection: u64,
    closed: bool,
}

#[derive(Default)]
struct Outgoing {
    /// Unacknowledged items, with their offsets.
    items: VecDeque<(u64, Item)>,
    sent: u64,
    queued: u64,
    size: Option<TerminalSize>,
    controls: VecDeque<Control>,
}

#[derive(Default)]
struct Incoming {
    items: VecDeque<Item>,
    received: u64,
    consumed: u64,
    acknowledged: u64,
    items_since_ack: usize,
    ack_due: bool,
    ended: bool,
    controls: VecDeque<Control>,
}

impl Channel {
    /// Queues data, waiting while the peer's reader is behind.
    pub async fn write(&self, pipe: Pipe, mut bytes: Bytes) -> Result<(), Closed> {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(MAX_CHUNK));
            self.send(Item::Data(pipe, chunk)).await?;
        }
        Ok(())
    }

    pub async fn end(&self, exit: Option<Exit>) -> Result<(), Closed> {
        self.send(Item::End(exit)).await
    }

    async fn send(&self, item: Item) -> Result<(), Closed> {
        self.wait_for(|state| {
            if state.closed {
                return Some(Err(Closed));
            }
            state.outgoing.has_room(&item).then(|| state.outgoing.push(item.clone())).map(Ok)
        })
        .await
    }

    /// The next item from the peer, or `None` once the channel is closed and drained.
    pub async fn receive(&self) -> Option<Item> {
        self.wait_for(|state| match state.incoming.pop() {
            None => state.closed.then_some(None),
            item => Some(item),
        })
        .await
    }

    /// Sends at most once: a control that is in flight when a connection breaks is lost.
    pub fn send_control(&self, control: Control) {
        self.0.send_modify(|state| {
            if let Control::Resize(size) = control {
                state.outgoing.size = Some(size);
            }
            push_control(&mut state.outgoing.controls, control);
        });
    }

    /// The last size that was sent with [`Control::Resize`].
    pub fn terminal_size(&self) -> Option<TerminalSize> {
        self.0.borrow().outgoing.size
    }

    pub async fn receive_control(&self) -> Option<Control> {
        self.wait_for(|state| match state.incoming.controls.pop_front() {
            None => state.closed.then_some(None),
            control => Some(control),
        })
        .await
    }

    /// Ends the channel for good, and tells the peer if it is connected.
    pub fn close(&self) {
        self.0.send_modify(|state| state.closed = true);
    }

    pub fn is_closed(&self) -> bool {
        self.0.borrow().closed
    }

    pub async fn closed(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.closed).await;
    }

    /// The offset to give the peer when attaching.
    pub fn received(&self) -> u64 {
        self.0.borrow().incoming.received
    }

    /// Carries the channel on `link`, sending from where the peer has received. Returns `Ok` when
    /// the channel is closed or a newer connection has taken over. An error of kind `InvalidData`
    /// means that the peer broke the protocol, and `Unsupported` that the peer lacks a feature. After any
    /// other, attach again.
    pub async fn carry<S>(&self, link: Link<S>, peer_received: u64) -> io::Result<()>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let connection = self.wait_for(|state| Some(state.attach(peer_received))).await?;
        let (mut sink, mut frames) = link.frames.split();
        let write = async {
            while let Some(batch) = self.wait_for(|state| state.next_frames(connection)).await {
                let closing = batch.last() == Some(&Frame::Close);
                for frame in batch {
                    link.features.require(frame.needs())?;
                    sink.feed(frame).await?;
                }
                sink.flush().await?;
                if closing {
                    break;
                }
            }
            Ok(())
        };
        let read = async {
            loop {
                match frames.next().await.ok_or(io::ErrorKind::UnexpectedEof)?? {
                    Frame::Close => break,
                    frame => self.wait_for(|state| Some(state.accept(frame.clone()))).await?,
                }
            }
            self.close();
            Ok(())
        };
        let mut read = pin!(read);
        let written: io::Result<()> = tokio::select! {
            written = write => written,
            result = &mut read => return result,
        };
        if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Unsupported) {
            return written;
        }
        // Hanging up breaks the connection in both directions. So after sending `Close` the peer
        // goes first, and after a failed write a `Close` may still be there to read.
        if written.is_err() || self.is_closed() {
            let _ = timeout(LINGER, read).await;
        }
        if self.is_closed() { Ok(()) } else { written }
    }

    /// Waits until `attempt` yields something. `attempt` may change the state only when it yields.
    async fn wait_for<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            let mut result = None;
            self.0.send_if_modified(|state| {
                result = attempt(state);
                result.is_some()
            });
            if let Some(result) = result {
                return result;
            }
            // `self` is a sender, so waiting cannot fail.
            let _ = changes.changed().await;
        }
    }
}

fn push_control(controls: &mut VecDeque<Control>, control: Control) {
    if controls.len() == MAX_CONTROLS {
        controls.pop_front();
    }
    controls.push_back(control);
}

impl State {
    fn attach(&mut self, peer_received: u64) -> io::Result<u64> {
        let outgoing = &mut self.outgoing;
        let at_boundary = outgoing.items.iter().any(|(offset, _)| *offset == peer_received);
        if !at_boundary && peer_received != outgoing.queued {
            return Err(malformed(format!("a request to resume at byte {peer_received}")));
        }
        outgoing.sent = peer_received;
        // The last acknowledgement may have died with the last connection.
        self.incoming.ack_due = self.incoming.consumed > 0;
        self.connection += 1;
        Ok(self.connection)
    }

    fn accept(&mut self, frame: Frame) -> io::Result<()> {
        match frame {
            Frame::Data { pipe, offset, bytes } => {
                self.incoming.push(offset, Item::Data(pipe, bytes))
            }
            Frame::End { offset, exit } => self.incoming.push(offset, Item::End(exit)),
            Frame::Ack { offset } => self.outgoing.acknowledge(offset),
            Frame::Control(control) => {
                push_control(&mut self.incoming.controls, control);
                Ok(())
            }
            _ => Err(malformed("a frame that does not belong on a channel")),
        }
    }

    /// `None` while there is nothing to send, and `Some(None)` when `connection` is replaced.
    fn next_frames(&mut self, connection: u64) -> Option<Option<Vec<Frame>>> {
        if connection != self.connection {
            return Some(None);
        }
        let mut frames: Vec<Frame> = self.outgoing.controls.drain(..).map(Frame::Control).collect();
        frames.extend(self.incoming.take_ack());
        self.outgoing.take_unsent(&mut frames);
        if self.closed {
            frames.push(Frame::Close);
        }
        (!frames.is_empty()).then_some(Some(frames))
    }
}

impl Outgoing {
    fn has_room(&self, item: &Item) -> bool {
        let oldest = self.items.front().map_or(self.queued, |(offset, _)| *offset);
        self.items.len() < MAX_ITEMS && self.queued + item.length() - oldest <= WINDOW
    }

    fn push(&mut self, item: Item) {
        let offset = self.queued;
        self.queued += item.length();
        self.items.push_back((offset, item));
    }

    fn acknowledge(&mut self, acknowledged: u64) -> io::Result<()> {
        if acknowledged > self.queued {
            return Err(malformed("an acknowledgement of bytes that were never sent"));
        }
        while self.items.pop_front_if(|(at, item)| *at + item.length() <= acknowledged).is_some() {}
        Ok(())
    }

    fn take_unsent(&mut self, frames: &mut Vec<Frame>) {
        let first = self.items.partition_point(|(offset, _)| *offset < self.sent);
        frames.extend(self.items.range(first..).cloned().map(|(offset, item)| match item {
            Item::Data(pipe, bytes) => Frame::Data { pipe, offset, bytes },
            Item::End(exit) => Frame::End { offset, exit },
        }));
        self.sent = self.queued;
    }
}

impl Incoming {
    fn push(&mut self, offset: u64, item: Item) -> io::Result<()> {
        // A dying connection can still deliver what its successor is sending again.
        if offset.saturating_add(item.length()) <= self.received {
            return Ok(());
        }
        if offset != self.received || self.ended {
            return Err(malformed(format!("data at byte {offset} instead of {}", self.received)));
        }
        if self.items.len() == MAX_ITEMS || offset + item.length() - self.consumed > WINDOW {
            return Err(malformed("more data than the window allows"));
        }
        self.received += item.length();
        self.ended = matches!(item, Item::End(_));
        self.items.push_back(match item {
            // A short slice would pin the whole buffer that it was read into.
            Item::Data(pipe, bytes) if bytes.len() < MAX_CHUNK / 4 => {
                Item::Data(pipe, Bytes::copy_from_slice(&bytes))
            }
            item => item,
        });
        Ok(())
    }

    fn pop(&mut self) -> Option<Item> {
        let item = self.items.pop_front()?;
        self.consumed += item.length();
        self.items_since_ack += 1;
        self.ack_due |= self.consumed - self.acknowledged >= WINDOW / 4
            || self.items_since_ack >= MAX_ITEMS / 4;
        Some(item)
    }

    fn take_ack(&mut self) -> Option<Frame> {
        std::mem::take(&mut self.ack_due).then(|| {
            self.acknowledged = self.consumed;
            self.items_since_ack = 0;
            Frame::Ack { offset: self.consumed }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Write(usize),
        Deliver(usize),
        Read(usize),
        Reconnect,
    }

    fn any_step() -> impl Strategy<Value = Step> {
        prop_oneof![
            4 => prop_oneof![1usize..10, Just(MAX_CHUNK)].prop_map(Step::Write),
            2 => (1usize..8).prop_map(Step::Deliver),
            1 => (1usize..8).prop_map(Step::Read),
            1 => Just(Step::Reconnect),
        ]
    }

    /// Two ends and the frames in flight between them.
    #[derive(Default)]
    struct Pair {
        writer: State,
        reader: State,
        in_flight: VecDeque<Frame>,
        written: Vec<Item>,
        read: Vec<Item>,
    }

    impl Pair {
        fn apply(&mut self, step: &Step) {
            let frames =
                |end: &mut State| end.next_frames(end.connection).flatten().unwrap_or_default();
            match *step {
                Step::Write(length) => {
                    let item =
                        Item::Data(Pipe::Stdout, vec![self.written.len() as u8; length].into());
                    if self.writer.outgoing.has_room(&item) {
                        self.writer.outgoing.push(item.clone());
                        self.written.push(item);
                    }
                }
                Step::Deliver(count) => {
                    self.in_flight.extend(frames(&mut self.writer));
                    for frame in self.in_flight.drain(..count.min(self.in_flight.len())) {
                        self.reader.accept(frame).unwrap();
                    }
                    for frame in frames(&mut self.reader) {
                        self.writer.accept(frame).unwrap();
                    }
                }
                Step::Read(count) => {
                    self.read.extend(std::iter::from_fn(|| self.reader.incoming.pop()).take(count));
                }
                Step::Reconnect => {
                    self.in_flight.clear();
                    frames(&mut self.reader);
                    self.writer.attach(self.reader.incoming.received).unwrap();
                    self.reader.attach(self.writer.incoming.received).unwrap();
                }
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn broken_connections_lose_and_repeat_nothing(
            steps in prop::collection::vec(any_step(), 0..200),
        ) {
            let mut pair = Pair::default();
            let drain = [Step::Deliver(usize::MAX), Step::Read(usize::MAX), Step::Deliver(0)];
            steps.iter().chain(&drain).for_each(|step| pair.apply(step));
            prop_assert!(pair.read == pair.written);
            let largest = Item::Data(Pipe::Stdout, vec![0; MAX_CHUNK].into());
            prop_assert!(pair.writer.outgoing.has_room(&largest), "the sender got no credit back");
        }
    }

    #[test]
    fn a_peer_that_ignores_the_window_is_cut_off() {
        for length in [1, MAX_CHUNK] {
            let mut state = State::default();
            let accepted = (0..=MAX_ITEMS).take_while(|index| {
                let offset = (index * length) as u64;
                let bytes = vec![0; length].into();
                state.accept(Frame::Data { pipe: Pipe::Stdout, offset, bytes }).is_ok()
            });
            assert_eq!(accepted.count(), MAX_ITEMS.min(WINDOW as usize / length));
        }
    }

    #[test]
    fn offsets_that_were_never_reached_are_refused() {
        let mut state = State::default();
        assert!(state.accept(Frame::Ack { offset: 1 }).is_err());
        assert!(state.accept(Frame::End { offset: u64::MAX, exit: None }).is_err());
        assert!(state.attach(7).is_err());
    }
}
