//! Port forwarding. The gateway never opens or listens on a socket for a client: the guest does.

use std::{sync::Arc, time::Duration};

use paddock_protocol::guest::{self, Address, Target};
use russh::{
    ChannelOpenFailure, ChannelWriteHalf,
    server::{ChannelOpenHandle, Handle, Msg},
};
use tokio::time::timeout;

use super::{
    channels::Channels,
    input::Input,
    login::{Admitted, Login},
};
use crate::{
    error::{GuestError, PolicyError, Result},
    identity::caller,
    platform::changes::Change,
    sessions::guest::{Attachment, Output, number_in},
};

const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

/// A reverse forward, for `ssh -R`.
pub struct Reverse {
    login: Arc<Login>,
    listener: Attachment,
    /// The address as the client wrote it, by which the client knows its own forward.
    address: String,
    pub port: u16,
}

impl Reverse {
    pub async fn listen(login: Arc<Login>, address: &str, port: u16) -> Result<Self> {
        let detail = format!("port {port}");
        let admitted = match admit_reverse(&login).await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                login
                    .admit()
                    .await?
                    .record(
                        "reverse_forward_refused",
                        Some(format!("{detail}: {refusal}").as_bytes()),
                    )
                    .await?;
                return Err(refusal);
            }
        };
        let target =
            Target::Listen { port, everywhere: matches!(address, "" | "*" | "0.0.0.0" | "::") };
        let listener = admitted
            .open("reverse_forward", Some(detail.as_bytes()), target, guest::Channel::default())
            .await?;
        let bound = next_number(&listener).await? as u16;
        // The client finds a forward by its port, so the guest must not be able to name another port.
        Ok(Self {
            login,
            listener,
            address: address.to_owned(),
            port: if port == 0 { bound } else { port },
        })
    }

    pub async fn serve(self, handle: Handle, channels: Channels) {
        let accept = async {
            while let Ok(number) = next_number(&self.listener).await {
                let _ = self.forward_connection(number, &handle, &channels).await;
            }
        };
        tokio::select! {
            () = accept => {}
            () = until_disallowed(&self.login) => {}
        }
    }

    async fn forward_connection(
        &self,
        number: u64,
        handle: &Handle,
        channels: &Channels,
    ) -> Result<()> {
        let admitted = admit_reverse(&self.login).await?;
        let detail = format!("port {}", self.port);
        let taken = admitted.open(
            "reverse_connection",
            Some(detail.as_bytes()),
            Target::Accepted(number),
            guest::Channel::default(),
        );
        let attachment = taken.await?.opened().await?;
        if channels.is_full() {
            return Ok(());
        }
        let open =
            handle.channel_open_forwarded_tcpip(&self.address, self.port.into(), "127.0.0.1", 0);
        if let Ok(Ok(channel)) = timeout(CLIENT_TIMEOUT, open).await {
            let (_, client) = channel.split();
            let login = self.login.clone();
            channels.start(client.id(), async move |input, _| {
                tokio::select! {
                    () = splice(&client, &input, &attachment) => {}
                    () = until_disallowed(&login) => {}
                }
                let _ = client.close().await;
            });
        }
        Ok(())
    }
}

/// Forwards a client's connection into the session, for `ssh -L` and `-D`.
pub async fn local(
    login: Arc<Login>,
    address: Address,
    (client, reply): (ChannelWriteHalf<Msg>, ChannelOpenHandle),
    input: Input,
    guest: guest::Channel,
) {
    let connect = async {
        let detail = address.to_string();
        login
            .admit()
            .await?
            .open("forward", Some(detail.as_bytes()), Target::Connect(address), guest)
            .await?
            .opened()
            .await
    };
    match connect.await {
        Ok(attachment) => {
            reply.accept().await;
            splice(&client, &input, &attachment).await;
            let _ = client.close().await;
        }
        Err(_) => reply.reject(ChannelOpenFailure::ConnectFailed).await,
    }
}

/// Copies both ways until both sides have finished sending, or one side has gone.
async fn splice(client: &ChannelWriteHalf<Msg>, input: &Input, attachment: &Attachment) {
    let output = async {
        while let Output::Data(_, bytes) = attachment.output().await.map_err(drop)? {
            client.data_bytes(bytes).await.map_err(drop)?;
        }
        client.eof().await.map_err(drop)
    };
    let input = async {
        tokio::select! {
            () = input.send_to(&attachment.channel) => Ok(()),
            () = attachment.channel.closed() => Ok(()),
        }
    };
    let _ = tokio::try_join!(output, input);
}

async fn admit_reverse(login: &Login) -> Result<Admitted<'_>> {
    let admitted = login.admit().await?;
    match admitted.stored.policy.reverse_forwarding {
        true => Ok(admitted),
        false => Err(PolicyError::NoReverseForwarding.into()),
    }
}

async fn until_disallowed(login: &Login) {
    let Ok(id) = login.admit().await.map(|admitted| admitted.stored.session.id) else { return };
    let matters = move |change| matches!(change, Change::Intent { session, .. } if session == id);
    caller::until_refused(&login.app, matters, || async { admit_reverse(login).await.map(drop) })
        .await;
}

async fn next_number(listener: &Attachment) -> Result<u64> {
    match listener.output().await? {
        Output::Data(_, bytes) => number_in(&bytes),
        _ => Err(GuestError::StoppedListening.into()),
    }
}
