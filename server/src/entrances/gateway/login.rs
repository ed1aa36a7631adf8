//! Who is on a connection, and which session they mean: `NAME`, `NAME+TERMINAL` or `new`. The login
//! `paddock` means no session.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use paddock_protocol::{
    Name, SessionId,
    api::{CONSOLE_LOGIN, CreateSession, User},
    event::{self, Detail},
    guest::{Channel, Target},
    text::quoted,
};
use tokio::sync::OnceCell;

use crate::{
    error::{AccessError, Error, ErrorKind, Result, SessionError},
    identity::{authorization::Action, caller, ssh_keys, users},
    platform::{app::App, changes::Change, requester},
    sessions::{
        self, StoredSession,
        create::create,
        guest::{Attachment, abridged},
        lookup,
        settling::until_started,
    },
    trail,
    trail::refusals::{self, Refusal},
};

const LISTED_NAMES: i64 = 20;

pub struct Login {
    pub app: Arc<App>,
    pub peer: SocketAddr,
    pub name: String,
    fingerprint: String,
    /// The session is chosen once, so that a later channel cannot land in a new session of that name.
    session: OnceCell<Result<SessionId>>,
    /// A message for the first channel that can show text.
    greeting: Mutex<Option<String>>,
}

/// One channel's permission to use the session.
pub struct Admitted<'a> {
    login: &'a Login,
    pub user: User,
    pub stored: StoredSession,
}

impl Login {
    pub fn new(app: Arc<App>, name: &str, fingerprint: String, peer: SocketAddr) -> Self {
        app.metrics.ssh_connections.add(1, &[]);
        Self {
            app,
            peer,
            name: name.to_owned(),
            fingerprint,
            session: OnceCell::new(),
            greeting: Mutex::default(),
        }
    }

    pub fn terminal(&self) -> Result<Option<Name>> {
        let named = self.name.split_once('+').map(|(_, terminal)| terminal.parse());
        named.transpose().map_err(|error| Error::invalid(format!("{error}")))
    }

    pub fn is_console(&self) -> bool {
        self.name.eq_ignore_ascii_case(CONSOLE_LOGIN)
    }

    /// Whether the next channel that is admitted makes a session.
    pub fn would_create(&self) -> bool {
        let name = self.name.split(['+', '.']).next().unwrap_or_default();
        name.eq_ignore_ascii_case("new") && !self.session.initialized()
    }

    pub fn take_greeting(&self) -> Option<String> {
        self.greeting.lock().ok()?.take()
    }

    /// Checks the key and the role. The check is made again for every channel, since a connection can
    /// outlast a key or a role.
    pub async fn admit(&self) -> Result<Admitted<'_>> {
        let user = self.user().await?;
        let enter = async || {
            let entered = self.enter(&user).await;
            if let Err(error) = &entered {
                self.record_refusal("login.refused", error).await;
            }
            entered
        };
        let id = self.session.get_or_init(enter).await.clone()?;
        let stored =
            sessions::find(&self.app.db, &user, &id.to_string(), |it| Action::Use(it.team)).await?;
        Ok(Admitted { login: self, user, stored })
    }

    /// Records the login, even if no channel follows, and returns when the login is no longer allowed.
    /// Only a channel makes the session of `new`, since only a channel says what the client wants.
    pub async fn until_revoked(&self) -> Error {
        let check = || async {
            if self.is_console() || self.would_create() {
                return self.user().await.map(drop);
            }
            // With a wrong name the connection stays, so that a channel can be told why.
            match (self.admit().await, self.session.get()) {
                (Err(_), Some(Err(_))) => self.user().await.map(drop),
                (admitted, _) => admitted.map(drop),
            }
        };
        caller::until_refused(&self.app, |change| change == Change::Access, check).await
    }

    pub async fn user(&self) -> Result<User> {
        let key = ssh_keys::find(&self.app.db, &self.fingerprint).await?.filter(|key| key.is_valid);
        users::load(&self.app.db, key.ok_or(AccessError::SshKeyGone)?.user).await
    }

    /// Records an error that denies the user something, or that tells a login of no such session.
    pub async fn record_refusal(&self, action: &'static str, error: &Error) {
        let is_wrong_name =
            matches!(error.kind(), ErrorKind::Session(SessionError::LoginNotFound { .. }));
        let Some(requester) = requester::current().filter(|_| error.is_denial() || is_wrong_name)
        else {
            return;
        };
        let refusal = Refusal {
            kind: Detail::Ssh,
            action,
            text: format!("as {}: {error}", quoted(&self.name)),
            session: error.session(),
            fingerprint: Some(self.fingerprint.clone()),
        };
        refusals::record(&self.app, &requester, refusal).await;
    }

    async fn enter(&self, user: &User) -> Result<SessionId> {
        if self.is_console() {
            return Err(Error::invalid(
                "this login only runs commands. `ssh paddock@gateway help` lists them, and a session that is called paddock is `paddock.TEAM`",
            ));
        }
        let reference = self.name.split('+').next().unwrap_or_default();
        let (name, team) =
            reference.split_once('.').map_or((reference, None), |(name, team)| (name, Some(team)));
        let id = if name.eq_ignore_ascii_case("new") {
            let team = team
                .map(str::parse)
                .transpose()
                .map_err(|error| Error::invalid(format!("{error}")))?;
            let id =
                create(&self.app, user, CreateSession { team, ..CreateSession::default() }, None)
                    .await?;
            let name = until_started(&self.app, user, id).await?.name;
            let greeting = format!(
                "created {name}. Log in as {name} to come back, and end it with `paddock rm {name}`"
            );
            self.greeting.lock().into_iter().for_each(|mut slot| *slot = Some(greeting.clone()));
            id
        } else {
            match sessions::find(&self.app.db, user, reference, |it| Action::Use(it.team)).await {
                Err(error) if error.is_not_found() => {
                    return Err(self.wrong_name(user, reference).await?);
                }
                found => found?.session.id,
            }
        };
        self.record(
            user,
            Some(id),
            "login",
            Some(&format!("from {}", self.peer.ip()).into_bytes()),
        )
        .await?;
        Ok(id)
    }

    async fn wrong_name(&self, user: &User, reference: &str) -> Result<Error> {
        let yours = match lookup::names(&self.app.db, user, LISTED_NAMES).await? {
            names if names.is_empty() => "You have none".to_owned(),
            names => format!("You have {}", names.join(", ")),
        };
        Ok(Error::from(SessionError::LoginNotFound {
            reference: quoted(reference),
            yours: yours.to_string(),
        }))
    }

    /// With no session, only admins see the event.
    pub async fn record(
        &self,
        user: &User,
        session: Option<SessionId>,
        action: &str,
        detail: Option<&[u8]>,
    ) -> Result<()> {
        let action = event::Action {
            key: Some(self.fingerprint.clone()),
            ..event::Action::new(&user.name, action, detail.map(abridged))
        };
        trail::record_now(&self.app.db, session, Detail::Ssh(action)).await
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        self.app.metrics.ssh_connections.add(-1, &[]);
    }
}

impl Admitted<'_> {
    pub async fn record(&self, action: &str, detail: Option<&[u8]>) -> Result<()> {
        self.login.record(&self.user, Some(self.stored.session.id), action, detail).await
    }

    /// Records `action` in the trail, and then attaches to `target`.
    pub async fn open(
        self,
        action: &str,
        detail: Option<&[u8]>,
        target: Target,
        channel: Channel,
    ) -> Result<Attachment> {
        self.record(action, detail).await?;
        Ok(Attachment::start(self.login.app.clone(), self.user.name, self.stored, target, channel))
    }
}
