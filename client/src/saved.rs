//! What the client keeps in the user's configuration folder.

use std::{
    fs,
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use paddock_text::config;
use paddock_trust::tls::Fingerprint;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use url::Url;

#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub url: Url,
    pub token: String,
    pub fingerprint: Option<Fingerprint>,
}

impl Login {
    pub fn path() -> Result<PathBuf> {
        Ok(folder()?.join("login.toml"))
    }

    /// The saved login, overridden by the environment.
    pub fn current() -> Result<Self> {
        let url = variable("PADDOCK_URL")
            .map(|url| parse_url(&url).map_err(|error| anyhow!("PADDOCK_URL: {error}")));
        let url = url.transpose()?;
        // The saved token and pin belong to the saved server, and must go to no other.
        let saved = Self::path().map_or(Ok(None), |path| read_toml::<Self>(&path))?;
        let saved = saved.filter(|saved| url.as_ref().is_none_or(|url| *url == saved.url));
        let fingerprint = variable("PADDOCK_FINGERPRINT")
            .map(|text| text.parse().map_err(|error| anyhow!("PADDOCK_FINGERPRINT: {error}")));
        // A script whose token has gone missing must not act with the saved login's rights.
        let saved_token = match std::env::var_os("PADDOCK_TOKEN") {
            Some(_) => Err(anyhow!(
                "PADDOCK_TOKEN is empty. Set it to a key, or unset it to use the saved login"
            )),
            None => saved.as_ref().map(|saved| saved.token.clone()).context(
                "there is no token for PADDOCK_URL. Set PADDOCK_TOKEN, or run `paddock login`",
            ),
        };
        Ok(Self {
            url: url
                .or(saved.as_ref().map(|saved| saved.url.clone()))
                .context("you are not logged in. Run `paddock login URL`, or start a server with `paddock install` or `paddock up`")?,
            fingerprint: fingerprint.transpose()?.or(saved.as_ref().and_then(|saved| saved.fingerprint)),
            token: variable("PADDOCK_TOKEN").map_or(saved_token, Ok)?,
        })
    }

    /// Saves a login that the user has not asked for by name, and so keeps any other login beside
    /// it.
    pub fn save_keeping_other(&self) -> Result<()> {
        let path = Self::path()?;
        if let Ok(Some(other)) = read_toml::<Self>(&path)
            && other.token != self.token
        {
            let kept = path.with_added_extension("before");
            fs::rename(&path, &kept)?;
            crate::output::note(&format!(
                "Your login to {} is replaced. It is kept in {}.",
                other.url,
                kept.display()
            ));
        }
        self.save()
    }

    pub fn save(&self) -> Result<()> {
        write_private(&Self::path()?, &toml::to_string(self)?)
    }
}

/// An address without a scheme means HTTPS.
pub fn parse_url(text: &str) -> Result<Url, String> {
    let text = text.trim();
    let whole = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let url = Url::parse(&whole)
        .map_err(|error| format!("{error}. Write one like https://example.com:7420"))?;
    paddock_trust::tls::check_server_url(&url).map(|()| url)
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn home() -> Result<PathBuf> {
    std::env::home_dir().context("there is no home folder. Set HOME")
}

pub fn folder() -> Result<PathBuf> {
    xdg_folder("XDG_CONFIG_HOME", ".config")
}

pub fn xdg_folder(name: &str, under_home: &str) -> Result<PathBuf> {
    let base = match variable(name) {
        Some(folder) => std::path::absolute(folder)?,
        None => home()?.join(under_home),
    };
    Ok(base.join("paddock"))
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || anyhow::Ok(config::parse(&fs::read(path)?)?);
    path.exists().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
}

pub fn make_private_folder(folder: &Path) -> Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot create {}", folder.display()))
}

/// Replaces a file in one step, readable by its owner only.
pub fn write_private(path: &Path, content: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().context("it is in no folder")?;
        make_private_folder(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(content.as_bytes())?;
        draft.as_file().sync_all()?;
        anyhow::Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
