//! A request that an agent makes of its own accord, such as for updates or telemetry.

use std::{fmt, str::FromStr};

use crate::{policy::Hostname, text::quoted};

/// A destination, or a destination and the start of a path. With a path, the destination may be `*`, which
/// stands for any destination and any folder there, since a mirror can be mounted anywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct CallHome {
    destination: Option<Hostname>,
    path: Option<String>,
}

impl CallHome {
    /// `path` is `None` for a connection.
    pub fn matches(&self, destination: &str, path: Option<&str>) -> bool {
        let path = path.unwrap_or_default().to_ascii_lowercase();
        let listed = self.path.as_deref().unwrap_or_default().to_ascii_lowercase();
        match &self.destination {
            Some(name) => name.as_str() == destination && path.starts_with(&listed),
            None => path.contains(&listed),
        }
    }
}

impl FromStr for CallHome {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || {
            format!("write the call home {} like example.com or example.com/updates", quoted(text))
        };
        let written = text.trim();
        let (name, path) = written.split_at(written.find('/').unwrap_or(written.len()));
        if !path.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid());
        }
        let path = (path.len() > 1).then(|| path.to_owned());
        let destination = match name {
            "*" if path.is_some() => None,
            name => Some(name.parse().map_err(|_| invalid())?),
        };
        Ok(Self { destination, path })
    }
}

impl fmt::Display for CallHome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.destination.as_ref().map_or("*", Hostname::as_str);
        write!(f, "{name}{}", self.path.as_deref().unwrap_or_default())
    }
}

crate::serde_as_text!(CallHome);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_home_covers_only_what_it_names() {
        let call = |text: &str| text.parse::<CallHome>().unwrap();
        assert!(call(" Home.Test ").matches("home.test", None));
        assert!(!call("home.test").matches("my.home.test", Some("/")));
        assert!(call("*/a%2fb").matches("any.test", Some("/a%2Fb/latest")));
        assert!(call("*/a%2fb").matches("any.test", Some("/mirror/npm/a%2fb")));
        assert!(!call("home.test/updates").matches("home.test", Some("/upload/updates")));
        assert!(!call("home.test/updates").matches("home.test", None));
        for invalid in ["", "*", "*/", "https://home.test", "home.test/a b"] {
            assert!(invalid.parse::<CallHome>().is_err(), "{invalid}");
        }
    }
}
