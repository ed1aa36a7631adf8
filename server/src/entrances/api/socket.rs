//! A WebSocket that carries a process or a connection.

use std::time::Duration;

use axum::{
    extract::{
        WebSocketUpgrade,
        ws::{Message, WebSocket, rejection::WebSocketUpgradeRejection},
    },
    response::Response,
};
use bytes::Bytes;
use futures_util::{
    SinkExt, StreamExt,
    future::BoxFuture,
    stream::{SplitSink, SplitStream},
};
use paddock_protocol::{
    api::{ExecInput, ExecOutcome},
    guest::{Channel, Control, Pipe},
};
use tokio::time::{interval, timeout};
use tracing::Instrument;

use crate::{
    entrances::http::{browser, extract::MAX_BODY_BYTES, in_session::InSession},
    error::{Error, Result},
    platform::requester,
    sessions::guest::{Attachment, Output},
};

const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the client is pinged. Only a write shows that a client has vanished.
const PING_INTERVAL: Duration = Duration::from_secs(20);

pub type Upgrade = Result<WebSocketUpgrade, WebSocketUpgradeRejection>;

pub struct Socket {
    sink: SplitSink<WebSocket, Message>,
    messages: SplitStream<WebSocket>,
}

impl Socket {
    pub async fn first_message(&mut self) -> Result<Option<ExecInput>> {
        match timeout(MESSAGE_TIMEOUT, self.messages.next()).await {
            Ok(Some(Ok(Message::Text(text)))) => parse(&text).map(Some),
            _ => Ok(None),
        }
    }

    /// Relays a process's input and output until the process ends. `early` is input that came with the
    /// request.
    pub async fn carry_process(
        &mut self,
        attachment: &Attachment,
        early: Bytes,
    ) -> Result<ExecOutcome> {
        let input = async {
            let _ = attachment.channel.write(Pipe::Stdin, early).await;
            take_input(&mut self.messages, &attachment.channel, false).await
        };
        tokio::select! {
            ending = send_output(&mut self.sink, attachment, true) => ending,
            failure = input => failure.and(Err(gone())),
        }
    }

    /// Relays a connection until both sides have finished sending.
    pub async fn carry_connection(&mut self, attachment: &Attachment) -> Result<()> {
        let output = async {
            send_output(&mut self.sink, attachment, false).await?;
            self.sink.send(text(&ExecOutcome::Eof)?).await.map_err(|_| gone())
        };
        tokio::try_join!(output, take_input(&mut self.messages, &attachment.channel, true))
            .map(drop)
    }
}

pub fn require(upgrade: Upgrade) -> Result<WebSocketUpgrade> {
    upgrade.map_err(|_| Error::invalid("this route needs a WebSocket"))
}

/// Runs `converse` on the WebSocket, and then sends the last message, which `converse` returns.
pub fn serve(
    upgrade: WebSocketUpgrade,
    in_session: InSession,
    converse: impl FnOnce(&mut Socket) -> BoxFuture<'_, Result<Option<ExecOutcome>>> + Send + 'static,
) -> Response {
    let span = tracing::Span::current();
    let serve = async move |socket: WebSocket| {
        let (sink, messages) = socket.split();
        let mut socket = Socket { sink, messages };
        let outcome = in_session.while_allowed(converse(&mut socket)).await;
        let shutdown = async {
            if let Some(outcome) =
                outcome.unwrap_or_else(|error| Some(ExecOutcome::Error(error.problem())))
            {
                socket.sink.send(text(&outcome).ok()?).await.ok()?;
            }
            socket.sink.close().await.ok()?;
            // Closing a socket with unread input resets it, which can lose the outcome.
            while let Some(Ok(_)) = socket.messages.next().await {}
            Some(())
        };
        // A reader may be slow, but has only the last messages left to read.
        let _ = timeout(20 * MESSAGE_TIMEOUT, shutdown).await;
    };
    let upgrade = upgrade.max_message_size(MAX_BODY_BYTES).max_frame_size(MAX_BODY_BYTES);
    let requester = requester::current();
    upgrade
        .protocols([browser::SUBPROTOCOL])
        .on_upgrade(|socket| requester::scope(requester, serve(socket)).instrument(span))
}

fn text(outcome: &ExecOutcome) -> Result<Message> {
    Ok(Message::text(serde_json::to_string(outcome)?))
}

fn parse(text: &str) -> Result<ExecInput> {
    serde_json::from_str(text).map_err(|error| Error::invalid(error.to_string()))
}

fn gone() -> Error {
    Error::invalid("the client left")
}

async fn take_input(
    messages: &mut SplitStream<WebSocket>,
    channel: &Channel,
    until_eof: bool,
) -> Result<()> {
    let mut is_open = true;
    while is_open || !until_eof {
        match messages.next().await.and_then(Result::ok).ok_or_else(gone)? {
            Message::Binary(bytes) if is_open => {
                is_open = channel.write(Pipe::Stdin, bytes).await.is_ok();
            }
            Message::Text(text) => match parse(&text)? {
                ExecInput::Eof if std::mem::take(&mut is_open) => _ = channel.end(None).await,
                ExecInput::Resize(size) => channel.send_control(Control::Resize(size)),
                ExecInput::Signal { number } => channel.send_control(Control::Signal(number)),
                ExecInput::Eof | ExecInput::Start(_) => {}
            },
            _ => {}
        }
    }
    Ok(())
}

async fn send_output(
    sink: &mut SplitSink<WebSocket, Message>,
    attachment: &Attachment,
    with_pipes: bool,
) -> Result<ExecOutcome> {
    let mut pings = interval(PING_INTERVAL);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => Message::Ping(Bytes::new()),
            output = attachment.output() => match output? {
                Output::Data(pipe, bytes) if with_pipes => Message::binary([&[pipe as u8], &bytes[..]].concat()),
                Output::Data(_, bytes) => Message::binary(bytes),
                Output::Cut(bytes) => text(&ExecOutcome::Cut { bytes })?,
                Output::Exit(exit) => return Ok(ExecOutcome::Exit(exit.into())),
            },
        };
        sink.send(message).await.map_err(|_| gone())?;
    }
}
