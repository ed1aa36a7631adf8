//! The SSH gateway. The key says who is calling, and the login name says which session. The login `paddock` has
//! commands of its own, in [`console`].
//!
//! SSH ends here. Each channel becomes a process of the guest agent, so images need no sshd and a
//! guest never sees a user's key.

mod channels;
mod connection;
mod console;
mod end_of_write;
mod forward;
mod home;
mod input;
mod liveness;
mod login;
mod quick_ack;
mod relay;

use std::{convert::Infallible, sync::Arc, time::Duration};

use russh::{
    MethodKind, MethodSet, Preferred, SshId, cipher, kex, keys::PrivateKey, server::Config,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
    time::timeout,
};
use tracing::{Instrument, field::Empty, info_span};

use self::{connection::Connection, liveness::Liveness, login::Login, quick_ack::QuickAck};
use crate::platform::{
    app::App,
    peers::{ConnectionLimit, Permit, accept},
    requester::{self, Requester},
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
/// The limits on connections that have not logged in yet.
const MAX_PENDING: usize = 1024;
const MAX_PENDING_PER_ADDRESS: usize = 64;

fn config(host_key: PrivateKey) -> Arc<Config> {
    Arc::new(Config {
        server_id: SshId::Standard(end_of_write::SERVER_ID.into()),
        keys: vec![host_key],
        methods: MethodSet::from(&[MethodKind::PublicKey][..]),
        preferred: Preferred {
            cipher: [&[cipher::AES_128_GCM], &*Preferred::DEFAULT.cipher].concat().into(),
            kex: [&*Preferred::DEFAULT.kex, &[kex::ECDH_SHA2_NISTP256]].concat().into(),
            ..Preferred::DEFAULT
        },
        // Delays slow down guessing, which keys rule out. Agents offer many keys before the right key.
        auth_rejection_time: Duration::ZERO,
        auth_rejection_time_initial: Some(Duration::ZERO),
        max_auth_attempts: 64,
        // With a smaller window, a rekey drops parallel uploads.
        window_size: 8 << 20,
        inactivity_timeout: None,
        keepalive_interval: None,
        ..Config::default()
    })
}

pub async fn serve(app: Arc<App>, listener: TcpListener) -> Infallible {
    end_of_write::listen();
    let silence_limit = Duration::from_secs(app.config.ssh_timeout_seconds.into());
    let pending = ConnectionLimit::new(MAX_PENDING, MAX_PENDING_PER_ADDRESS);
    loop {
        let (stream, peer) = accept(&listener).await;
        let Some(permit) = pending.admit(peer.ip()) else { continue };
        let Ok(liveness) = Liveness::watch(&stream, silence_limit) else { continue };
        let span =
            paddock_telemetry::trace::continue_in(info_span!("ssh", %peer, trace_id = Empty), None);
        let (logged_in, login) = oneshot::channel();
        let Ok(host_key) = app.keys.signing.ssh_host() else { continue };
        let connection = Connection::new(app.clone(), peer, logged_in);
        let serve = run(config(host_key), stream, liveness, connection, login, permit);
        tokio::spawn(
            requester::scope(Some(Requester::at(peer.ip(), None)), serve).instrument(span),
        );
    }
}

async fn run(
    config: Arc<Config>,
    stream: TcpStream,
    liveness: Liveness,
    connection: Connection,
    login: oneshot::Receiver<Arc<Login>>,
    permit: Permit,
) {
    let conversation = connection.outputs.clone().scope(async {
        russh::server::start_stream(config, QuickAck::new(stream), connection).await?.1.await
    });
    let refused = async {
        let Ok(Ok(login)) = timeout(LOGIN_TIMEOUT, login).await else {
            return "no login".to_owned();
        };
        drop(permit);
        login.until_revoked().await.to_string()
    };
    tokio::select! {
        biased;
        ended = conversation => tracing::debug!(?ended),
        reason = refused => tracing::debug!(reason),
        () = liveness.until_vanished() => tracing::debug!("the client has vanished"),
    }
}
