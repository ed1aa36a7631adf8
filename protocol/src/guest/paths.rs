//! The paths that a caller names in a guest. No shell reads them, so the agent expands `~` itself.

use super::{Command, Process, Tool};

/// A path that starts at a home folder: `~`, `~/rest`, `~user` or `~user/rest`.
#[derive(Debug, PartialEq, Eq)]
pub struct HomePath<'a> {
    /// `None` for the process's own user.
    pub user: Option<&'a str>,
    /// Empty, or starts with a slash.
    pub rest: &'a str,
}

impl<'a> HomePath<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let path = path.strip_prefix('~')?;
        let (user, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let is_user =
            user.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        is_user.then_some(Self { user: Some(user).filter(|user| !user.is_empty()), rest })
    }
}

impl Process {
    /// The working folder, and the paths that a tool acts on.
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let of_tool = match &mut self.command {
            Command::Tool(
                Tool::Unpack { path, .. }
                | Tool::Pack { path, .. }
                | Tool::Read { path, .. }
                | Tool::Write { path, .. }
                | Tool::Stat { path, .. }
                | Tool::List { path, .. }
                | Tool::MakeFolder { path, .. }
                | Tool::Remove { path, .. }
                | Tool::Sync { path, .. }
                | Tool::Watch { path, .. },
            ) => vec![path],
            Command::Tool(Tool::Move { from, to }) => vec![from, to],
            _ => Vec::new(),
        };
        self.cwd.iter_mut().chain(of_tool)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leading_tilde_with_a_users_name_or_none_is_a_home() {
        assert_eq!(HomePath::parse("~"), Some(HomePath { user: None, rest: "" }));
        assert_eq!(HomePath::parse("~/a/~"), Some(HomePath { user: None, rest: "/a/~" }));
        let named = HomePath { user: Some("www-data"), rest: "/a" };
        assert_eq!(HomePath::parse("~www-data/a"), Some(named));
        for plain in ["./~", "a~", "/~/a", "~$report.docx", "~~", ""] {
            assert_eq!(HomePath::parse(plain), None, "{plain}");
        }
    }
}
