//! One SSH connection. russh calls the handler's methods one at a time, so the methods do not wait for a
//! VM.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use paddock_protocol::{
    event::Detail,
    guest::{Address, Command, Control, Process, Terminal, TerminalSize},
    text::quoted,
};
use russh::{
    Channel, ChannelId, ChannelOpenFailure, Pty, Sig,
    keys::{HashAlg, PublicKey},
    server::{Auth, ChannelOpenHandle, Handler, Msg, PublicKeyOffer, Session, VerifiedPublicKey},
};
use tokio::{sync::oneshot, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    channels::Channels,
    end_of_write::Outputs,
    forward::{self, Reverse},
    login::Login,
    relay::{self, Relay},
};
use crate::{
    identity::{key_use, ssh_keys, ssh_keys::KnownKey},
    platform::{app::App, requester},
    trail::refusals::{self, Refusal},
};

const MAX_REVERSE_FORWARDS: usize = 16;
const LISTEN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ADDRESS_BYTES: usize = 255;
const MAX_VARIABLES: usize = 64;
const MAX_VARIABLE_BYTES: usize = 8192;
const OPEN_WINDOW: u32 = 1 << 20;
/// The smallest window that russh still refills. With 1, russh stops for good.
const SHUT_WINDOW: u32 = 2;

pub struct Connection {
    app: Arc<App>,
    peer: SocketAddr,
    logged_in: Option<oneshot::Sender<Arc<Login>>>,
    login: Option<Arc<Login>>,
    /// The attempt to record if the client leaves without having logged in.
    failed: Option<FailedAttempt>,
    channels: Channels,
    pub outputs: Outputs,
    /// The task of each reverse forward, by port.
    reverse_forwards: HashMap<u32, AbortOnDropHandle<()>>,
}

struct FailedAttempt {
    name: String,
    fingerprint: String,
    key: Option<KnownKey>,
}

/// A client offers keys until one is taken, so only a connection that ends without a login was refused.
impl Drop for Connection {
    fn drop(&mut self) {
        let Some(FailedAttempt { name, fingerprint, key }) =
            self.failed.take().filter(|_| self.login.is_none())
        else {
            return;
        };
        let requester = requester::Requester::at(self.peer.ip(), None);
        let app = self.app.clone();
        tokio::spawn(requester::scope(Some(requester.clone()), async move {
            // Anyone can offer a public key, so the attempt is not put down to the key's user.
            let why = key.map_or("no key that was offered is known".to_owned(), |key| {
                format!(
                    "the key of {} has expired or waits to be adopted, or that user is suspended",
                    key.user_name
                )
            });
            let text = format!("as {}: {why}", quoted(&name));
            let refusal = Refusal {
                kind: Detail::Ssh,
                action: "login.refused",
                text,
                session: None,
                fingerprint: Some(fingerprint),
            };
            refusals::record(&app, &requester, refusal).await;
        }));
    }
}

impl Connection {
    pub fn new(app: Arc<App>, peer: SocketAddr, logged_in: oneshot::Sender<Arc<Login>>) -> Self {
        let (login, channels, outputs, reverse_forwards) = Default::default();
        Self {
            app,
            peer,
            logged_in: Some(logged_in),
            login,
            failed: None,
            channels,
            outputs,
            reverse_forwards,
        }
    }

    /// The key with its fingerprint, if the key lets a user in.
    async fn valid(
        &mut self,
        name: &str,
        key: &PublicKey,
    ) -> anyhow::Result<Option<(KnownKey, String)>> {
        let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
        match ssh_keys::find(&self.app.db, &fingerprint).await? {
            Some(key) if key.is_valid => return Ok(Some((key, fingerprint))),
            // A key that is known says more than those that were offered after it.
            None if self.failed.as_ref().is_some_and(|failed| failed.key.is_some()) => {}
            key => self.failed = Some(FailedAttempt { name: name.to_owned(), fingerprint, key }),
        }
        Ok(None)
    }

    /// Changes the process that a channel has not started yet. Says whether the change was made.
    fn prepare(&self, id: ChannelId, change: impl FnOnce(&mut Process) -> bool) -> bool {
        let mut all = self.channels.all();
        all.get_mut(&id)
            .and_then(|slot| slot.waiting.as_mut())
            .is_some_and(|(_, process)| change(process))
    }

    fn start(&self, id: ChannelId, command: Command, session: &mut Session) -> anyhow::Result<()> {
        let waiting = self.channels.all().get_mut(&id).and_then(|slot| slot.waiting.take());
        let Some(((client, process), login)) = waiting.zip(self.login.clone()) else {
            return answer(session, id, false);
        };
        let handle = session.handle();
        self.channels.start(id, |input, guest| {
            self.outputs.add(id, guest.clone(), session);
            Relay { login, client, handle, input, guest }.run(Process { command, ..process })
        });
        answer(session, id, true)
    }

    async fn forward(
        &self,
        channel: Channel<Msg>,
        address: Address,
        reply: ChannelOpenHandle,
    ) -> anyhow::Result<()> {
        match self.login.clone() {
            Some(login)
                if !self.channels.is_full() && address.to_string().len() <= MAX_ADDRESS_BYTES =>
            {
                let (_, client) = channel.split();
                self.channels.start(client.id(), |input, guest| {
                    forward::local(login, address, (client, reply), input, guest)
                });
            }
            _ => reply.reject(ChannelOpenFailure::ResourceShortage).await,
        }
        Ok(())
    }

    fn control(&self, id: ChannelId, control: Control) {
        if let Some(slot) = self.channels.all().get(&id) {
            slot.guest.send_control(control);
        }
    }
}

fn answer(session: &mut Session, id: ChannelId, is_granted: bool) -> anyhow::Result<()> {
    Ok(if is_granted { session.channel_success(id) } else { session.channel_failure(id) }?)
}

fn size(sides: [u32; 4]) -> TerminalSize {
    let [columns, rows, width, height] = sides.map(|count| count.try_into().unwrap_or(u16::MAX));
    TerminalSize::new(columns, rows).with_pixels(width, height)
}

impl Handler for Connection {
    type Error = anyhow::Error;

    async fn auth_publickey_offered(
        &mut self,
        name: &str,
        offer: PublicKeyOffer<'_>,
    ) -> anyhow::Result<Auth> {
        Ok(self.valid(name, offer.public_key).await?.map_or_else(Auth::reject, |_| Auth::Accept))
    }

    /// Any known key gets in, whatever the name. The connection's first channel then learns whether there
    /// is such a session, in words that a refused login could not carry.
    async fn auth_publickey(
        &mut self,
        name: &str,
        key: VerifiedPublicKey<'_>,
    ) -> anyhow::Result<Auth> {
        let Some((key, fingerprint)) = self.valid(name, key.public_key).await? else {
            return Ok(Auth::reject());
        };
        requester::identify(&key.user_name, key.id.0);

        let login =
            self.login.insert(Arc::new(Login::new(self.app.clone(), name, fingerprint, self.peer)));
        self.logged_in.take().map(|logged_in| logged_in.send(login.clone()));
        // The login's event is being recorded meanwhile.
        key_use::note(&self.app.db, key.id.0, self.peer.ip()).await?;
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        if self.channels.is_full() {
            reply.reject(ChannelOpenFailure::ResourceShortage).await;
            return Ok(());
        }
        // Input comes through the callbacks below. An unread queue here would block the connection.
        let (_, client) = channel.split();
        let id = client.id();
        self.channels.all().entry(id).or_default().waiting = Some((client, Process::default()));
        reply.accept().await;
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        self.forward(channel, Address::Tcp(host.to_owned(), port.try_into().unwrap_or(0)), reply)
            .await
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        channel: Channel<Msg>,
        path: &str,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        self.forward(channel, Address::Unix(path.to_owned()), reply).await
    }

    /// The client may send on a channel that we opened before our task has heard that the channel is open.
    async fn channel_open_confirmation(
        &mut self,
        id: ChannelId,
        _: u32,
        _: u32,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        self.channels.all().entry(id).or_default();
        Ok(())
    }

    /// The one request that waits for the VM, as its answer must say whether the port was bound.
    async fn tcpip_forward(
        &mut self,
        address: &str,
        port: &mut u32,
        session: &mut Session,
    ) -> anyhow::Result<bool> {
        self.reverse_forwards.retain(|_, forward| !forward.is_finished());
        let has_room = self.reverse_forwards.len() < MAX_REVERSE_FORWARDS
            && address.len() <= MAX_ADDRESS_BYTES;
        let (Some(login), Ok(wanted), true) = (self.login.clone(), u16::try_from(*port), has_room)
        else {
            return Ok(false);
        };
        let Ok(Ok(reverse)) =
            timeout(LISTEN_TIMEOUT, Reverse::listen(login, address, wanted)).await
        else {
            return Ok(false);
        };
        *port = reverse.port.into();
        let task = tokio::spawn(requester::inherit(
            reverse.serve(session.handle(), self.channels.clone()),
        ));
        self.reverse_forwards.insert(*port, AbortOnDropHandle::new(task));
        Ok(true)
    }

    async fn cancel_tcpip_forward(
        &mut self,
        _: &str,
        port: u32,
        _: &mut Session,
    ) -> anyhow::Result<bool> {
        Ok(self.reverse_forwards.remove(&port).is_some())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        term: &str,
        columns: u32,
        rows: u32,
        width: u32,
        height: u32,
        modes: &[(Pty, u32)],
        session: &mut Session,
    ) -> anyhow::Result<()> {
        let modes = modes.iter().map(|(opcode, value)| (*opcode as u8, *value)).collect();
        let term = term.chars().filter(char::is_ascii_graphic).take(64).collect();
        let terminal = Terminal { term, size: size([columns, rows, width, height]), modes };
        answer(
            session,
            id,
            self.prepare(id, |process| process.terminal.replace(terminal).is_none()),
        )
    }

    async fn env_request(
        &mut self,
        id: ChannelId,
        name: &str,
        value: &str,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        let is_valid = !name.is_empty()
            && !name.contains(['=', '\0'])
            && !value.contains('\0')
            && name.len() + value.len() <= MAX_VARIABLE_BYTES;
        let set = |process: &mut Process| {
            let has_room = process.env.len() < MAX_VARIABLES;
            process.env.extend(has_room.then(|| (name.to_owned(), value.to_owned())));
            has_room
        };
        answer(session, id, is_valid && self.prepare(id, set))
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> anyhow::Result<()> {
        self.start(id, Command::LoginShell, session)
    }

    async fn exec_request(
        &mut self,
        id: ChannelId,
        line: &[u8],
        session: &mut Session,
    ) -> anyhow::Result<()> {
        self.start(id, Command::Shell(line.to_vec()), session)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        if name == "sftp" {
            self.start(id, Command::Sftp, session)
        } else {
            answer(session, id, false)
        }
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        answer(session, id, false)
    }

    async fn window_change_request(
        &mut self,
        id: ChannelId,
        columns: u32,
        rows: u32,
        width: u32,
        height: u32,
        _: &mut Session,
    ) -> anyhow::Result<()> {
        self.control(id, Control::Resize(size([columns, rows, width, height])));
        Ok(())
    }

    async fn signal(&mut self, id: ChannelId, signal: Sig, _: &mut Session) -> anyhow::Result<()> {
        if let Some(number) = relay::signal_number(&signal) {
            self.control(id, Control::Signal(number));
        }
        Ok(())
    }

    async fn data(
        &mut self,
        id: ChannelId,
        data: &[u8],
        session: &mut Session,
    ) -> anyhow::Result<()> {
        let Some(input) = self.channels.input(id) else { return Ok(()) };
        if input.push(data).is_err() || self.channels.is_overflowing() {
            self.channels.all().remove(&id);
            session.close(id)?;
        } else if input.is_behind() && session.sender_window_size(id) <= SHUT_WINDOW as usize {
            // The client is now sending two bytes at a time, as fast as it can.
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    fn adjust_window(&mut self, _: ChannelId, _: u32) -> u32 {
        if self.channels.is_any_behind() { SHUT_WINDOW } else { OPEN_WINDOW }
    }

    async fn channel_eof(&mut self, id: ChannelId, _: &mut Session) -> anyhow::Result<()> {
        self.channels.input(id).inspect(|input| input.end());
        Ok(())
    }

    async fn channel_close(&mut self, id: ChannelId, _: &mut Session) -> anyhow::Result<()> {
        self.channels.all().remove(&id);
        Ok(())
    }
}
