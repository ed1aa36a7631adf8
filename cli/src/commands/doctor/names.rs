//! The names of what one run of the doctor makes. They are chosen first, so that Ctrl-C can delete it all.

use anyhow::Result;
use paddock_client::{api::Client, error::unless_missing};
use paddock_protocol::{Name, api::User};
use uuid::Uuid;

use crate::commands::sessions;

pub struct Names {
    pub session: Name,
    pub fork: Name,
    pub small_session: Name,
    pub secret: Name,
}

impl Names {
    pub fn random() -> Result<Self> {
        let stem = format!("doctor-{}", &Uuid::new_v4().simple().to_string()[..8]);
        Ok(Self {
            session: stem.parse()?,
            fork: format!("{stem}-fork").parse()?,
            small_session: format!("{stem}-small").parse()?,
            secret: stem.parse()?,
        })
    }

    /// Deletes whatever has one of these names.
    pub async fn delete_all(&self, client: &Client) -> Result<()> {
        let client = in_own_team(client).await?;
        for session in [&self.fork, &self.small_session, &self.session] {
            unless_missing(sessions::delete(&client, session.as_str(), false).await)?;
        }
        unless_missing(client.delete(&["secrets", self.secret.as_str()]).await).map(drop)
    }
}

/// The team in which the doctor makes things.
pub async fn own_team(client: &Client) -> Result<Option<Name>> {
    let user: User = client.get(&["me"]).await?;
    Ok(user.teams.first().and_then(|membership| membership.team.parse().ok()))
}

pub async fn in_own_team(client: &Client) -> Result<Client> {
    Ok(Client::new(client.login.clone())?.in_team(own_team(client).await?))
}
