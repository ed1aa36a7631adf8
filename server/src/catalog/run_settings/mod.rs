//! Agents' profiles and the price table. A team's own version hides the built-in version.

mod profiles;

use std::sync::OnceLock;

use paddock_protocol::{
    Name, TeamId,
    api::{Document, User},
    event,
    run::prices::{Price, Prices},
};
use paddock_text::config;
use serde::de::DeserializeOwned;
use sqlx::PgPool;

pub use self::profiles::Profile;
use super::entries;
use crate::{
    error::{Error, Result, RunError},
    trail,
};

pub const PROFILE: &str = "profile";
/// The kind of the price table, and also its name.
pub const PRICES: &str = "prices";
/// The name of the fallback price, which is of the same kind. It is stored apart, so that a team
/// which sets one still gets each release's built-in table.
pub const FALLBACK: &str = "fallback";

const BUILT_IN: &[(&str, &str, &str)] = &[
    (PROFILE, "claude", include_str!("defaults/claude.toml")),
    (PROFILE, "codex", include_str!("defaults/codex.toml")),
    (PROFILE, "gemini", include_str!("defaults/gemini.toml")),
    (PROFILE, "opencode", include_str!("defaults/opencode.toml")),
    (PRICES, PRICES, include_str!("defaults/prices.toml")),
];

pub async fn list(db: &PgPool, team: TeamId, kind: &str) -> Result<Vec<Document>> {
    let mut all = sqlx::query_as!(
        Document,
        r#"select name, source, false as "built_in!" from run_documents where team_id = $1 and kind = $2"#,
        team.0,
        kind
    )
    .fetch_all(db)
    .await?;
    let built_in = BUILT_IN.iter().filter(|(its_kind, ..)| *its_kind == kind);
    all.extend(built_in.map(|(_, name, source)| Document {
        name: name.to_string(),
        source: source.to_string(),
        built_in: true,
    }));
    all.sort_by(|first, second| first.name.cmp(&second.name));
    all.dedup_by(|later, earlier| later.name == earlier.name);
    Ok(all)
}

pub async fn find(db: &PgPool, team: TeamId, kind: &str, name: &str) -> Result<Document> {
    let all = list(db, team, kind).await?;
    let known = all.iter().map(|document| document.name.as_str()).collect::<Vec<_>>().join(", ");
    all.into_iter().find(|document| document.name == name).ok_or_else(|| {
        Error::from(RunError::SettingNotFound {
            kind: kind.to_string(),
            name: name.to_string(),
            known: known.to_string(),
        })
    })
}

pub async fn profile(db: &PgPool, team: TeamId, name: &Name) -> Result<Profile> {
    parse(&find(db, team, PROFILE, name.as_str()).await?.source)
}

pub async fn prices(db: &PgPool, team: TeamId) -> Result<Prices> {
    // Every intent carries its team's prices, so the built-in table is parsed only once.
    static BUILT_IN_PRICES: OnceLock<Result<Prices>> = OnceLock::new();
    let documents = list(db, team, PRICES).await?;
    let named = |name| documents.iter().find(|document| document.name == name);
    let table = named(PRICES).ok_or_else(|| Error::internal("there is no built-in price table"))?;
    let mut prices: Prices = match table.built_in {
        true => BUILT_IN_PRICES.get_or_init(|| parse(&table.source)).clone()?,
        false => parse(&table.source)?,
    };
    if let Some(fallback) = named(FALLBACK) {
        prices.fallback = Some(parse(&fallback.source)?);
    }
    Ok(prices)
}

/// Saves a team's document, or with no `source` goes back to the built-in version. Runs that have started
/// keep what they had.
pub async fn set(
    db: &PgPool,
    user: &User,
    team: TeamId,
    (kind, name): (&str, &str),
    source: Option<&str>,
) -> Result<()> {
    source.map(|source| check(kind, name, source)).transpose()?;
    let mut tx = db.begin().await?;
    sqlx::query!(
        "with removed as (delete from run_documents where (team_id, kind, name) = ($1, $2, $3) and $4::text is null)
         insert into run_documents select $1, $2, $3, $4 where $4 is not null
         on conflict (team_id, kind, name) do update set source = $4",
        team.0,
        kind,
        name,
        source,
    )
    .execute(&mut *tx)
    .await?;
    let action = format!("{kind}.{}", if source.is_some() { "set" } else { "delete" });
    trail::administration(
        &mut tx,
        Some(team),
        event::Action::new(&user.name, &action, Some(name.to_owned())),
    )
    .await?;
    Ok(tx.commit().await?)
}

fn check(kind: &str, name: &str, source: &str) -> Result<()> {
    if (kind, name) == (PRICES, FALLBACK) {
        return parse::<Price>(source)?.check().map_err(Error::invalid);
    } else if kind == PRICES {
        return parse::<Prices>(source)?.check().map_err(Error::invalid);
    }
    let profile: Profile = parse(source)?;
    entries::check("variable", &profile.env).and(profile.check().map_err(Error::invalid))
}

fn parse<T: DeserializeOwned>(source: &str) -> Result<T> {
    config::parse(source.as_bytes()).map_err(|error| Error::invalid(error.to_string()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_is_built_in_would_be_accepted_from_a_user() {
        for (kind, name, source) in super::BUILT_IN {
            let checked = super::check(kind, name, source);
            assert!(checked.is_ok(), "{name}: {checked:?}");
        }
    }
}
