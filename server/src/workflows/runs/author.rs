//! Whose name a run's commits carry.

use paddock_protocol::{
    api::{CommitIdentity, StartRun, User},
    git_identity::MAX_CHARS,
};
use sqlx::PgPool;

use crate::{error::Result, identity::git};

/// What the request leaves out comes from the starter's git identity.
pub async fn fill_in(db: &PgPool, user: &User, request: &mut StartRun) -> Result<()> {
    let CommitIdentity { name, email, .. } = git::load(db, user.id).await?;
    request.author_name = usable(request.author_name.as_deref()).or(Some(name));
    request.author_email = usable(request.author_email.as_deref()).or(Some(email));
    Ok(())
}

/// Git drops these characters too, and refuses a name that has nothing else.
fn usable(text: Option<&str>) -> Option<String> {
    let is_kept = |letter: &char| !letter.is_control() && !"<>\u{feff}".contains(*letter);
    let text: String = text?.chars().filter(is_kept).take(MAX_CHARS).collect();
    text.chars().any(char::is_alphanumeric).then(|| text.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::usable;

    #[test]
    fn a_name_cannot_add_to_a_commits_header() {
        assert_eq!(usable(Some(" Tester <x>\r\nparent 0\0 ")).unwrap(), "Tester xparent 0");
        assert_eq!(usable(Some(" <> . ")), None);
    }
}
