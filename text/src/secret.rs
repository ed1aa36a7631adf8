//! Secrets in words.

use paddock_protocol::api::Secret;

/// Who may grant a secret.
pub fn grantors(secret: &Secret) -> String {
    match &secret.grantors {
        _ if secret.personal => format!("{} (personal)", secret.creator),
        None => "any member".to_owned(),
        Some(users) => users
            .iter()
            .fold("the team's owners".to_owned(), |text, user| format!("{text}, {user}")),
    }
}
