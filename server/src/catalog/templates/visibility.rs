//! Who sees a template. The environment of a private session holds that session's files, so it is as private
//! as the session. Every other template is the whole team's.

use paddock_protocol::{
    BuildId, TeamId,
    api::{Template, User},
};
use sqlx::PgPool;

use crate::{
    error::Result,
    identity::authorization::{Action, authorize},
};

struct Hidden {
    name: String,
    builds: Vec<BuildId>,
}

async fn hidden_from(db: &PgPool, user: &User, team: TeamId) -> Result<Vec<Hidden>> {
    let private = sqlx::query!(
        r#"select name, private_to as "owner!", array(select id from builds where template_id = t.id) as "builds!"
           from templates t where team_id = $1 and private_to is not null"#,
        team.0
    );
    let hidden = (private.fetch_all(db).await?.into_iter())
        .filter(|row| {
            authorize(user, Action::ViewPrivate { team, owner: row.owner.into() }).is_err()
        })
        .map(|row| Hidden {
            name: row.name,
            builds: row.builds.into_iter().map(BuildId).collect(),
        });
    Ok(hidden.collect())
}

/// The team's templates that the user may see.
pub async fn list(db: &PgPool, user: &User, team: TeamId) -> Result<Vec<Template>> {
    let mut templates = super::list(db, team).await?;
    let hidden = hidden_from(db, user, team).await?;
    templates.retain(|template| hidden.iter().all(|it| it.name != template.name));
    Ok(templates)
}

/// Fails as if a template that is hidden from the user did not exist.
pub async fn require(db: &PgPool, user: &User, team: TeamId, name: &str) -> Result<()> {
    match hidden_from(db, user, team).await?.iter().any(|it| it.name == name) {
        true => Err(super::missing(name)),
        false => Ok(()),
    }
}

pub async fn hides_build(db: &PgPool, user: &User, team: TeamId, build: BuildId) -> Result<bool> {
    Ok(hidden_from(db, user, team).await?.iter().any(|it| it.builds.contains(&build)))
}
