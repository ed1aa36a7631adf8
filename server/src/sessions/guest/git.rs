//! Whose commits git makes in a session.

use paddock_protocol::{
    api::CommitIdentity,
    git_identity::{GitIdentities, GitIdentity},
    guest::{JobRequest, Target},
};
use sqlx::PgPool;

use crate::{error::Result, identity::git, sessions::stored::StoredSession};

/// Gives a new process the identities of the session's owner and of `person`, who starts the process. A builder
/// gets neither, since its disk is for others. A run sets its own identity, for its session and its checks.
pub async fn add_identities(
    db: &PgPool,
    stored: &StoredSession,
    person: Option<&str>,
    target: &mut Target,
) -> Result<()> {
    let (Target::Process(process)
    | Target::Terminal { process, .. }
    | Target::NewJob { process, .. }
    | Target::Jobs(JobRequest::Start { process, .. })) = target
    else {
        return Ok(());
    };
    let is_runs = stored.run.is_some() && stored.fork_of.is_none();
    if is_runs && person.is_none() {
        return Ok(());
    }
    let visitor = sqlx::query_scalar!(
        r#"select u.id as "id?" from sessions s
           left join users u on u.name = $2 and u.removed_at is null and u.id <> s.owner_id
           where s.id = $1 and not s.is_builder"#,
        stored.session.id.0,
        person,
    );
    let Some(visitor) = visitor.fetch_optional(db).await? else { return Ok(()) };
    let mut identities = GitIdentities::default();
    if !is_runs {
        let CommitIdentity { name, email, .. } = git::load(db, stored.owner).await?;
        identities.owner = Some(GitIdentity { name, email });
    }
    if let Some(visitor) = visitor {
        let CommitIdentity { user, name, email, .. } = git::load(db, visitor.into()).await?;
        identities.visitor = user.parse().ok().map(|user| (user, GitIdentity { name, email }));
    }
    process.git = Some(Box::new(identities));
    Ok(())
}
