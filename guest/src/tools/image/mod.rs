//! Makes someone else's image fit for sessions, without running any of the image's programs.

mod ownership;
mod users;

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io::{Read, stdin},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use paddock_protocol::{guest::TemplateSettings, text::quoted};
use serde::Deserialize;
use serde_json::Value;

use self::ownership::WORKSPACE;
use crate::{
    account::Account,
    atomic_file,
    auditd::rules::SENSITIVE_PATHS,
    identity,
    image_config::{self, DEFAULT_USER, ImageConfig},
    services, sudo,
};

const PROFILE: &str = "/etc/profile.d/00-paddock.sh";
const START_SCRIPT: &str = "To start a service at boot, put a script in /etc/paddock/start.d";
/// The keys of a configuration that a session does not use, each with its instruction and with advice.
const UNUSED: &[(&str, &str, &str)] = &[
    ("Entrypoint", "ENTRYPOINT", START_SCRIPT),
    ("Cmd", "CMD", "Sessions run the commands that they are given"),
    ("ExposedPorts", "EXPOSE", "`paddock port` reaches any port"),
    ("Volumes", "VOLUME", "The folder is part of the disk, unless `--volume` names it"),
    ("Healthcheck", "HEALTHCHECK", "Nothing checks a session's health"),
    ("StopSignal", "STOPSIGNAL", "A stop sends SIGTERM"),
];

/// An OCI image's configuration, in which any key may be null.
#[derive(Deserialize)]
struct Document {
    config: Option<BTreeMap<String, Value>>,
}

/// The configuration is on the input, or else has come with the image's files.
pub fn adopt() -> Result<()> {
    let mut document = Vec::new();
    stdin().read_to_end(&mut document)?;
    if document.is_empty() {
        document = fs::read(image_config::FILE)?;
    }
    let config = read_config(&document).context("the image's configuration is not understood")?;
    config.save()?;

    identity::rewrite_files()?;
    // A number that the image names must not become the agent's. A name may come with a later step.
    users::add_if_numeric(&config.user, config.variable("HOME"))?;
    if Account::find(DEFAULT_USER).is_err() {
        users::add_agent()?;
    }
    let agent = users::prepare(DEFAULT_USER)?;
    ownership::give(WORKSPACE.as_ref(), &agent)?;
    for (folder, mode) in [("/root", 0o700), ("/tmp", 0o1777)] {
        if fs::create_dir(folder).is_ok() {
            fs::set_permissions(folder, Permissions::from_mode(mode))?;
        }
    }
    // The rules are written even if sudo is missing, since a step may install sudo.
    sudo::permit(sudo::AGENT_RULES, &agent)
}

fn read_config(document: &[u8]) -> Result<ImageConfig> {
    let mut keys = serde_json::from_slice::<Document>(document)?.config.unwrap_or_default();
    keys.retain(|_, value| !["null", "[]", "{}", "\"\""].contains(&value.to_string().as_str()));
    for (_, instruction, advice) in UNUSED.iter().filter(|(key, ..)| keys.contains_key(*key)) {
        println!("The image's {instruction} is not used. {advice}.");
    }
    let mut config: ImageConfig = serde_json::from_value(keys.into_iter().collect())?;
    let folders = config.variable("PATH").unwrap_or_default().split(':');
    let works_in_roots_home = folders
        .chain(config.variable("HOME"))
        .chain([config.working_dir.as_str()])
        .any(|folder| Path::new(folder).starts_with("/root"));
    if config.user.is_empty() && works_in_roots_home {
        println!("The image keeps its work in /root and names no USER, so its user is root.");
        config.user = "root".to_owned();
    }
    Ok(config)
}

/// Lets a step's user write the folder that the step starts in.
pub fn give_workspace(user: &str) -> Result<()> {
    users::add_if_numeric(user, None)?;
    let account = image_config::find_account(user)?;
    if account.uid.is_root() { Ok(()) } else { ownership::give(WORKSPACE.as_ref(), &account) }
}

pub fn configure(settings: TemplateSettings) -> Result<()> {
    let TemplateSettings { systemd, path, sensitive_paths, user, workdir } = settings;
    let mut config = ImageConfig::load();
    config.user = user.unwrap_or(config.user);
    config.working_dir = workdir.unwrap_or(config.working_dir);
    let account = settle_user(&mut config)?;
    config.save()?;

    watch(sensitive_paths, &account)?;
    match systemd {
        Some(true) => {
            ensure!(
                services::find_systemd().is_some(),
                "the image has no systemd. Install it in a step"
            );
            atomic_file::replace(services::WANTS_SYSTEMD, "", 0o644)?;
        }
        Some(false) => drop(fs::remove_file(services::WANTS_SYSTEMD)),
        None => {}
    }
    if let Some(path) = path.as_deref().or(config.variable("PATH")) {
        atomic_file::replace(
            PROFILE,
            format!("export PATH='{}'\n", path.replace('\'', r"'\''")),
            0o644,
        )?;
    }
    Ok(())
}

/// Gives the sessions' user an account that can log in, the folders to work in, and sudo.
fn settle_user(config: &mut ImageConfig) -> Result<Account> {
    users::add_if_numeric(config.user(), config.variable("HOME"))?;
    let account = users::prepare(config.user())
        .context("cannot set up the template's user. Add that user in a step, or set `user`")?;
    // Docker's default is the root folder, and some builders write that default out.
    if config.working_dir == "/" {
        config.working_dir.clear();
    }
    if !config.working_dir.is_empty() {
        let folder = Path::new("/").join(&config.working_dir);
        config.working_dir = folder.display().to_string();
        if !ownership::give_working_folder(&folder, &account)? {
            let folder = quoted(&std::mem::take(&mut config.working_dir));
            println!("{} cannot enter {folder}, so that folder is not used.", account.name);
        }
    }
    ownership::give(WORKSPACE.as_ref(), &account)?;
    if account.name != DEFAULT_USER {
        sudo::permit(sudo::USER_RULES, &account)?;
    }
    if sudo::install_if_missing()? {
        println!("The image has no sudo, so it gets a small one of Paddock's.");
    }
    if config.variable("HOME").is_some_and(|home| home != account.home) {
        println!("The image's HOME is not used. The user's home is {}.", account.home);
    }
    let folder = if config.working_dir.is_empty() { WORKSPACE } else { &config.working_dir };
    println!("Commands run as {}, in {folder}.", account.name);
    Ok(account)
}

/// The usual sensitive paths cover only the homes of root and the agent.
fn watch(mut paths: Vec<String>, account: &Account) -> Result<()> {
    if !account.uid.is_root() && account.name != DEFAULT_USER {
        let in_home = [".ssh/", ".aws/", ".netrc", ".git-credentials"];
        paths.extend(in_home.map(|path| format!("{}/{path}", account.home)));
    }
    let inherited = atomic_file::read(SENSITIVE_PATHS)?;
    paths.retain(|path| !inherited.lines().any(|line| line == path));
    if paths.is_empty() {
        return Ok(());
    }
    atomic_file::replace(SENSITIVE_PATHS, inherited + &paths.join("\n") + "\n", 0o644)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_without_a_user_is_roots_only_if_it_works_in_roots_home() {
        for (config, user) in [
            (json!(null), "agent"),
            (json!({"User": "", "Env": null, "Labels": null, "WorkingDir": "/rootless"}), "agent"),
            (json!({"WorkingDir": "/root/app"}), "root"),
            (json!({"Env": ["PATH=/root/.cargo/bin:/bin"]}), "root"),
            (json!({"User": "1:2", "WorkingDir": "/root"}), "1:2"),
        ] {
            let document = json!({"config": config}).to_string();
            assert_eq!(read_config(document.as_bytes()).unwrap().user(), user, "{config}");
        }
    }
}
