//! The addresses that git takes for a repository, as the HTTPS address by which a guest reaches that
//! repository. A guest has no key for SSH, and the proxy could not confine one.

use std::fmt;

use url::Url;

use super::{
    git::{GitRequest, GitRule, Repo},
    request::{Body, Request},
};

#[derive(Clone, Debug, PartialEq)]
pub struct RepoAddress {
    /// Has no login, and keeps the letter case of its path.
    url: Url,
    repo: Repo,
}

impl RepoAddress {
    /// Reads what a person has typed, in which the scheme may be left out.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let has_login = text.split('/').next().is_some_and(|start| start.contains('@'));
        if text.contains("://") || has_login {
            Self::absolute(text, None)
        } else if text.starts_with(['.', '/']) {
            None
        } else {
            Self::new(format!("https://{text}").parse().ok()?)
        }
    }

    /// Reads an address in `.gitmodules`. `None` for a folder, or a protocol that no forge speaks.
    pub fn of_submodule(text: &str, superproject: Option<&Self>) -> Option<Self> {
        let text = text.trim();
        let address = if text.starts_with("./") || text.starts_with("../") {
            let folder: Url = format!("{}/", superproject?).parse().ok()?;
            Self::new(folder.join(text).ok()?)
        } else {
            Self::absolute(text, superproject)
        };
        address.filter(Self::is_exact)
    }

    /// Where the repository is now, if its list of refs was redirected to `location`.
    pub fn moved_to(&self, location: &str) -> Option<Self> {
        let mut url = Url::parse(&format!("{self}/info/refs")).ok()?.join(location.trim()).ok()?;
        let path = url.path().strip_suffix("/info/refs")?.to_owned();
        url.set_path(&path);
        url.set_query(None);
        Self::new(url).filter(|new| new.is_exact() && new.repo != self.repo)
    }

    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    /// Whether a rule for `pattern` would cover this repository.
    pub fn matches(&self, pattern: &Repo) -> bool {
        let url = Url::parse(&format!("{self}/git-upload-pack")).ok();
        let fetch = url.and_then(|url| Request::to_url("POST", &url, Body::Query));
        let rule = GitRule::fetching(pattern.clone());
        fetch.is_some_and(|it| GitRequest::of(&it).is_some_and(|git| rule.matches_repo(&it, &git)))
    }

    fn absolute(text: &str, superproject: Option<&Self>) -> Option<Self> {
        let url = match text.split_once(':')? {
            (_, rest) if rest.starts_with("//") => Url::parse(text).ok()?,
            (host, _) if host.contains('/') => return None,
            (host, path) => {
                format!("ssh://{host}/{}", path.trim_start_matches('/')).parse().ok()?
            }
        };
        match url.scheme() {
            "https" => return Self::new(url),
            "http" | "git" | "ssh" | "git+ssh" | "ssh+git" => {}
            _ => return None,
        }
        // The port is another protocol's. GitHub and GitLab also have names for SSH on port 443.
        let host = url.host_str()?.to_ascii_lowercase();
        let host = match host.as_str() {
            "ssh.github.com" => "github.com",
            "altssh.gitlab.com" => "gitlab.com",
            other => other,
        };
        let same_forge = superproject.filter(|it| it.url.host_str() == Some(host));
        let authority = same_forge.map_or(host, |it| it.url.authority());
        Self::new(format!("https://{authority}{}", url.path()).parse().ok()?)
    }

    fn new(mut url: Url) -> Option<Self> {
        url.set_username("").ok()?;
        url.set_password(None).ok()?;
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(&path);
        let repo = url.as_str().parse().ok().filter(|_| url.scheme() == "https")?;
        Some(Self { url, repo })
    }

    /// Whether a rule for the address would cover no other repository.
    fn is_exact(&self) -> bool {
        !self.url.as_str().contains('*')
    }
}

impl fmt::Display for RepoAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn web() -> RepoAddress {
        RepoAddress::parse(" Forge.test:3000/acme/web.git/\r\n").unwrap()
    }

    #[test]
    fn every_form_of_a_submodules_address_becomes_https() {
        for (text, expected) in [
            ("../Lib.git", "forge.test:3000/acme/Lib.git"),
            ("../../other/lib/", "forge.test:3000/other/lib"),
            ("./lib", "forge.test:3000/acme/web.git/lib"),
            ("git@Forge.test:acme/lib.git", "forge.test:3000/acme/lib.git"),
            ("ssh://git@forge.test:2222/acme/lib", "forge.test:3000/acme/lib"),
            ("other.test:/group/sub/lib", "other.test/group/sub/lib"),
            ("git+ssh://git@ssh.github.com:443/acme/lib", "github.com/acme/lib"),
            ("git://other.test/lib", "other.test/lib"),
            ("http://other.test/lib", "other.test/lib"),
            (" HTTPS://me:hunter2@other.test:8443/a/lib ", "other.test:8443/a/lib"),
        ] {
            let address = RepoAddress::of_submodule(text, Some(&web()));
            assert_eq!(address.unwrap().to_string(), format!("https://{expected}"), "{text}");
        }
    }

    #[test]
    fn a_submodules_address_is_never_a_folder_a_command_or_a_pattern() {
        for text in [
            "",
            "/srv/lib",
            "lib/a:b",
            "file:///srv/lib",
            "ext::sh -c x",
            "--upload-pack=x",
            "../*",
            "https://*.test/a/b",
            "https://a.test/b?c",
            "https://a.test",
        ] {
            assert_eq!(RepoAddress::of_submodule(text, Some(&web())), None, "{text}");
        }
        assert_eq!(RepoAddress::of_submodule("../lib", None), None);
    }

    #[test]
    fn a_pattern_matches_whole_segments_at_its_own_port() {
        let matches = |pattern: &str| web().matches(&pattern.parse().unwrap());
        assert!(matches("forge.test:3000/ACME/web") && matches("forge.test:3000/acme/*"));
        assert!(!matches("forge.test/acme/web") && !matches("forge.test:3000/*"));
    }

    #[test]
    fn only_a_redirect_to_another_repositorys_refs_is_a_move() {
        let moved = |location| web().moved_to(location).map(|new| new.to_string());
        let new = moved("/acme/site.git/info/refs?service=git-upload-pack\r");
        assert_eq!(new.unwrap(), "https://forge.test:3000/acme/site.git");
        for location in ["/user/login", "/acme/web/info/refs", "http://a.test/b/info/refs", ""] {
            assert_eq!(moved(location), None, "{location}");
        }
    }
}
