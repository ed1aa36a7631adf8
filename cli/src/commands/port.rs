//! `port`.

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, Result, bail};
use clap::Args;
use futures_util::{SinkExt, StreamExt};
use paddock_client::{
    api::Client,
    error::ApiError,
    output::{self, Format},
};
use paddock_protocol::{
    api::{ExecInput, ExecOutcome, Preview, Session},
    guest::MAX_CHUNK,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_tungstenite::tungstenite::Message;

use super::{completion, stream::control_message};

#[derive(Args)]
pub struct Port {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// The port in the session
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The port on this machine, or 0 for any that is free [default: the same]
    #[arg(long, value_name = "PORT")]
    local: Option<u16>,
    /// Listen on this address of this machine
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    listen: IpAddr,
    /// Instead, print a link that opens the port in a browser anywhere
    #[arg(long, conflicts_with_all = ["local", "listen"])]
    preview: bool,
}

impl Port {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Arc::new(Client::logged_in()?);
        let port = self.port.to_string();
        if self.preview {
            let preview: Preview =
                client.post(&["sessions", &self.name, "ports", &port, "preview"], &()).await?;
            return format.show(&preview, |preview| output::line(&preview.url));
        }
        // Requests name the session by its id from here on, so that a new session of the same name
        // does not take over.
        let session: Session = client.get(&["sessions", &self.name]).await?;
        super::note_state(&session);
        let local = self.local.unwrap_or(self.port);
        let listener = TcpListener::bind((self.listen, local)).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on port {local}. Choose another with --local")
        })?;
        let address = listener.local_addr()?;
        format.show(&serde_json::json!({ "address": address }), |_| {
            output::line(&address.to_string())
        })?;
        output::note(&format!("Forwarding to port {port} of {}. Stop with Ctrl-C.", session.name));
        loop {
            let (stream, _) = listener.accept().await?;
            let client = client.clone();
            let port = port.clone();
            tokio::spawn(async move {
                let path = ["sessions", &session.id.to_string(), "ports", &port];
                forward(&client, &path, stream).await.inspect_err(output::print_error)
            });
        }
    }
}

async fn forward(client: &Client, path: &[&str], mut local: TcpStream) -> Result<()> {
    local.set_nodelay(true)?;
    let (mut sink, mut messages) = client.socket(path, &()).await?.split();
    let (mut reader, mut writer) = local.split();
    let send = async {
        let mut buffer = vec![0; MAX_CHUNK];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            sink.send(Message::binary(buffer[..length].to_vec())).await?;
        }
        sink.send(control_message(&ExecInput::Eof)?).await?;
        // The server closes once it has all of both sides.
        std::future::pending().await
    };
    let receive = async {
        while let Some(Ok(message)) = messages.next().await {
            let written = match message {
                Message::Binary(bytes) => writer.write_all(&bytes).await,
                Message::Text(outcome) => match serde_json::from_str(&outcome)? {
                    ExecOutcome::Error(problem) => bail!(ApiError::Problem(problem)),
                    _ => writer.shutdown().await,
                },
                _ => Ok(()),
            };
            if written.is_err() {
                break;
            }
        }
        Ok(())
    };
    tokio::select! {
        biased;
        received = receive => received,
        sent = send => sent,
    }
}
