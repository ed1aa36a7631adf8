//! The built-in secrets that are tokens for a forge.

use paddock_protocol::policy::SecretGrant;
use url::Url;

/// Each secret, with the public forge that it goes to by default, and its variables. GitHub's API is left
/// out, as it can move branches where git rules do not look.
pub const BUILT_IN: &[(&str, &str, &[&str])] = &[
    ("github", "github.com", &["GITHUB_TOKEN", "GH_TOKEN"]),
    ("gitlab", "gitlab.com", &["GITLAB_TOKEN"]),
    ("gitea", "gitea.com", &["GITEA_TOKEN"]),
    ("forgejo", "codeberg.org", &["FORGEJO_TOKEN"]),
    ("codeberg", "codeberg.org", &["FORGEJO_TOKEN"]),
];

pub fn is_built_in(secret: &str) -> bool {
    SecretGrant::FORGE_SECRETS.contains(&secret)
}

/// The user name that git sends beside a token. GitHub needs its own name for an app's token, and GitLab for an
/// OAuth token. For any other token, each forge ignores the name.
pub fn git_user(secret: &str, address: &str) -> &'static str {
    let host = address.trim_start_matches("https://").split('/').next().unwrap_or_default();
    if secret == "gitlab" || host.starts_with("gitlab.") { "oauth2" } else { "x-access-token" }
}

/// The command that gives the team a token for the repository at this HTTPS address.
pub fn how_to_set(repo: &str) -> String {
    let url = Url::parse(repo).ok();
    let host = url.as_ref().and_then(Url::host_str).unwrap_or("github.com");
    let port = url.as_ref().and_then(Url::port).map_or(String::new(), |port| format!(":{port}"));
    let to = format!("{host}{port}");
    if let Some((name, ..)) = BUILT_IN.iter().find(|(_, public, _)| *public == to) {
        return format!("`paddock secret set {name}`");
    }
    match BUILT_IN.iter().find(|(name, ..)| host.contains(name)) {
        Some((name, ..)) => format!("`paddock secret set {name} --to {to}`"),
        None => format!(
            "`paddock secret set gitea --to {to}`, or the same with `gitlab`, `forgejo` or `github` for that forge"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_confines_every_built_in_token() {
        assert_eq!(
            Vec::from_iter(BUILT_IN.iter().map(|(name, ..)| *name)),
            SecretGrant::FORGE_SECRETS
        );
    }

    #[test]
    fn a_hint_names_the_forges_own_secret() {
        for (repo, command) in [
            ("https://github.com/a/b", "github`"),
            ("https://codeberg.org/a/b", "forgejo`"),
            ("https://me:hunter2@gitlab.a.test:8443/a/b", "gitlab --to gitlab.a.test:8443`"),
            ("https://git.a.test/a/b", "gitea --to git.a.test`, or"),
        ] {
            assert!(
                how_to_set(repo).starts_with(&format!("`paddock secret set {command}")),
                "{repo}"
            );
        }
    }
}
