//! Sessions' names, and how people refer to a session, to its run, or to the session of a snapshot.

use paddock_protocol::Name;
use uuid::Uuid;

#[derive(Debug, PartialEq)]
pub enum Reference {
    Id(Uuid),
    /// `name` or `name.team`.
    Name {
        name: Name,
        team: Option<Name>,
    },
}

impl Reference {
    /// `None` for text that is neither an id nor a valid name.
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(id) = text.trim().parse() {
            return Some(Self::Id(id));
        }
        Some(match text.split_once('.') {
            Some((name, team)) => {
                Self::Name { name: name.parse().ok()?, team: Some(team.parse().ok()?) }
            }
            None => Self::Name { name: text.parse().ok()?, team: None },
        })
    }

    pub fn id(&self) -> Option<Uuid> {
        if let Self::Id(id) = self { Some(*id) } else { None }
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::Name { name, .. } = self { Some(name.as_str()) } else { None }
    }

    pub fn team(&self) -> Option<&str> {
        if let Self::Name { team: Some(team), .. } = self { Some(team.as_str()) } else { None }
    }
}

pub fn generate_name(prefix: &str) -> String {
    format!("{prefix}-{}", hex::encode(rand::random::<[u8; 4]>()))
}
