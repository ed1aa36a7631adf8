//! A filter on sessions or runs, in the form that queries take. A name that is wrong is refused, and never matches
//! nothing in silence.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    api::{ListFilter, User, from_wire_name},
    duration::check_seconds,
    text::quoted,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sqlx::PgPool;
use uuid::Uuid;

use crate::{
    error::{Error, Result},
    identity::{authorization::Action, teams, users, visibility::Visibility},
    platform::clock,
};

pub struct Selection {
    /// The teams that the user can see and has asked for. `None` means all teams.
    pub teams: Option<Vec<Uuid>>,
    /// Every user who has had the name.
    pub owners: Option<Vec<Uuid>>,
    /// An object for each label.
    pub labels: Vec<Value>,
    pub created_before: Option<DateTime<Utc>>,
}

impl Selection {
    pub async fn of(db: &PgPool, user: &User, filter: &ListFilter) -> Result<Self> {
        check_seconds("older_than_seconds", filter.older_than_seconds).map_err(Error::invalid)?;
        if filter.labels.iter().any(|(key, value)| key.contains('\0') || value.contains('\0')) {
            return Err(Error::invalid("a label has no NUL"));
        }
        let teams = match &filter.team {
            Some(name) => Some(vec![teams::find(db, user, name.as_str(), Action::View).await?.0]),
            None => Visibility::of(user).teams,
        };
        let mut owners = None;
        if let Some(name) = &filter.owner {
            let ids = sqlx::query_scalar!("select id from users where name = $1", name.as_str())
                .fetch_all(db)
                .await?;
            owners =
                Some(Some(ids).filter(|ids| !ids.is_empty()).ok_or_else(|| users::missing(name))?);
        }
        Ok(Self {
            teams,
            owners,
            labels: filter.labels.iter().map(|(key, value)| json!({key: value})).collect(),
            created_before: filter
                .older_than_seconds
                .map(|seconds| clock::now() - TimeDelta::seconds(seconds.into())),
        })
    }
}

/// `known` lists the states for a person.
pub fn parse_states<T: DeserializeOwned>(filter: &ListFilter, known: &str) -> Result<Vec<T>> {
    let parse = |text: &String| {
        from_wire_name(&text.trim().to_ascii_lowercase().replace('-', "_"))
            .map_err(|_| Error::invalid(format!("{} is not a state. Use {known}", quoted(text))))
    };
    filter.states.iter().map(parse).collect()
}
