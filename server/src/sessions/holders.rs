//! Which sessions hold a secret.

use paddock_protocol::{
    TeamId,
    api::{Holder, SecretDetails, User},
};
use sqlx::PgPool;

use crate::{catalog::secrets::StoredSecret, error::Result, identity::visibility::Visibility};

pub async fn describe(
    db: &PgPool,
    user: &User,
    team: TeamId,
    stored: StoredSecret,
) -> Result<SecretDetails> {
    let visibility = Visibility::of(user);
    let rows = sqlx::query!(
        r#"select s.id, s.name, u.name as owner,
                  is_hidden(s.private, s.owner_id, s.team_id, $3, $4) or ($5::uuid is not null and s.key_id is distinct from $5) as "is_hidden!"
           from sessions s join session_access a on a.session_id = s.id join users u on u.id = s.owner_id
           where s.team_id = $1 and s.goal <> 'deleted' and a.access -> 'secrets' ? $2::uuid::text order by s.name"#,
        team.0,
        stored.id,
        visibility.viewer,
        &visibility.limited_teams,
        visibility.only_key,
    );
    let (hidden, shown): (Vec<_>, Vec<_>) =
        rows.fetch_all(db).await?.into_iter().partition(|row| row.is_hidden);
    let holders = shown.into_iter().map(|row| Holder {
        session: row.id.into(),
        name: row.name,
        owner: row.owner,
    });
    Ok(SecretDetails {
        secret: stored.secret,
        holders: holders.collect(),
        hidden_holders: hidden.len() as u64,
    })
}
