//! `policy`.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use paddock_client::{
    api::{Client, Precondition},
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{
        ChoosePolicy, NamedPolicy, PolicyChoice, PresetRules, RestorePolicy, SetPolicy, wire_name,
    },
    policy::{Body, Decision, GitRequest, Policy, PresetGrant, RefChange, Request},
};
use paddock_text::config;
use reqwest::Method;
use serde_json::{Value, json};
use url::Url;

use super::{InTeam, completion};

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Save a new version of a policy. Sessions that follow it change at once
    Set {
        /// The policy's name
        name: Name,
        /// The TOML file to read [default: NAME.toml]
        file: Option<PathBuf>,
        /// Refuse if the policy exists
        #[arg(long)]
        new: bool,
        /// Refuse unless this is still the newest version
        #[arg(long, value_name = "VERSION", conflicts_with = "new")]
        if_version: Option<i64>,
    },
    /// Bring back an earlier version of a policy, as a new version
    Restore {
        /// The policy's name
        name: Name,
        /// The version, from `paddock policy ls NAME`
        version: i64,
        /// Refuse unless this is still the newest version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<i64>,
    },
    /// List policies, or the versions of one
    Ls {
        /// List the versions of this policy
        name: Option<Name>,
    },
    /// Print a policy
    Show {
        /// The policy's name
        name: Name,
        /// Print this version [default: the newest]
        #[arg(long)]
        version: Option<i64>,
    },
    /// Delete a policy that no session follows
    Rm {
        /// The policy's name
        name: Name,
    },
    /// Choose the policy of new sessions that name none
    Default {
        /// The policy's name
        #[arg(required_unless_present = "none")]
        name: Option<Name>,
        /// Have no default policy
        #[arg(long, conflicts_with = "name")]
        none: bool,
    },
    /// Choose the policy that no session of the team can exceed
    Ceiling {
        /// The policy's name
        #[arg(required_unless_present = "none")]
        name: Option<Name>,
        /// Have no ceiling policy
        #[arg(long, conflicts_with = "name")]
        none: bool,
    },
    /// Validate a policy, and say which rule decides a URL. Exits with 1 if the URL is denied or asked about
    Check(Check),
    /// Print the smallest policy that allows what a session did
    Suggest {
        /// The session's name
        #[arg(value_name = "SESSION", add = completion::sessions())]
        name: String,
    },
}

#[derive(Args)]
pub struct Check {
    /// A TOML file, or one of the team's policies
    #[arg(value_name = "FILE|NAME")]
    policy: String,
    /// What to ask about, such as https://example.com/path, db.example.com:5432, or URL#TOOL for an MCP tool
    url: Option<String>,
    /// Ask about a request with this method
    #[arg(long, short = 'X', default_value = "GET", requires = "url")]
    method: String,
    /// Take the URL for a repository, and ask about pushing this branch
    #[arg(long, value_name = "BRANCH", requires = "url")]
    push: Option<String>,
}

impl InTeam<PolicyCommand> {
    pub async fn run(self, format: Format) -> Result<u8> {
        // A file can be checked without a server.
        let client = || Ok(Client::logged_in()?.in_team(self.team.clone()));
        match self.command {
            PolicyCommand::Check(check) => return check.run(client, format).await,
            PolicyCommand::Set { name, file, new, if_version } => {
                let (source, _) = read(&file.unwrap_or_else(|| format!("{name}.toml").into()))?;
                let client = client()?;
                let precondition = if new {
                    Precondition::Absent
                } else {
                    version_precondition(&client, &name, if_version).await?
                };
                let request =
                    client.request_if(precondition, Method::PUT, &["policies", name.as_str()]);
                format
                    .show(&client.fetch(request.json(&SetPolicy { source })).await?, print_version)
            }
            PolicyCommand::Restore { name, version, if_version } => {
                let client = client()?;
                let precondition = version_precondition(&client, &name, if_version).await?;
                let path = ["policies", name.as_str(), "restore"];
                let request = client.request_if(precondition, Method::POST, &path);
                let saved = client.fetch(request.json(&RestorePolicy { version })).await?;
                format.show(&saved, print_version)
            }
            PolicyCommand::Ls { name } => {
                let path = name
                    .as_ref()
                    .map_or(vec!["policies"], |name| vec!["policies", name.as_str(), "versions"]);
                format.list(
                    &client()?.all(&path, &()).await?,
                    ["NAME", "VERSION", "AUTHOR", "SAVED", ""],
                    |policy: &NamedPolicy| {
                        let roles = [(policy.default, "default"), (policy.ceiling, "ceiling")]
                            .into_iter()
                            .filter_map(|(is, role)| is.then_some(role));
                        let default = roles.collect::<Vec<_>>().join(", ");
                        [
                            policy.name.clone(),
                            policy.version.to_string(),
                            policy.author.clone(),
                            output::local_time(policy.created_at),
                            default,
                        ]
                    },
                )
            }
            PolicyCommand::Show { name, version } => {
                let versions: Vec<NamedPolicy> =
                    client()?.all(&["policies", name.as_str(), "versions"], &()).await?;
                let found = versions
                    .iter()
                    .find(|saved| version.is_none_or(|version| version == saved.version));
                let found = found.with_context(|| {
                    format!("there is no such version. `paddock policy ls {name}` lists them")
                })?;
                format.show(found, |found| {
                    found.source.lines().for_each(|line| output::line(&line.replace('\t', "    ")))
                })
            }
            PolicyCommand::Rm { name } => client()?.delete(&["policies", name.as_str()]).await,
            PolicyCommand::Default { name, .. } => {
                client()?.replace(&["default-policy"], &ChoosePolicy { name }).await
            }
            PolicyCommand::Ceiling { name, .. } => {
                client()?.replace(&["ceiling-policy"], &ChoosePolicy { name }).await
            }
            PolicyCommand::Suggest { name } => {
                let policy: Value = client()?.get(&["sessions", &name, "suggested-policy"]).await?;
                let text = as_toml(&policy)?;
                format.show(&policy, |_| text.lines().for_each(output::line))
            }
        }?;
        Ok(0)
    }
}

fn print_version(policy: &NamedPolicy) {
    output::line(&format!("{}, version {}", policy.name, policy.version));
}

async fn version_precondition(
    client: &Client,
    name: &Name,
    version: Option<i64>,
) -> Result<Precondition> {
    let Some(version) = version else { return Ok(Precondition::Unconditional) };
    let (newest, unchanged) =
        client.get_tagged::<NamedPolicy>(&["policies", name.as_str()]).await?;
    ensure!(
        newest.version == version,
        "{name} is at version {}, by {}, so nothing was saved. `paddock policy show {name}` prints it",
        newest.version,
        newest.author,
    );
    Ok(unchanged)
}

/// A policy as TOML, without the keys that have their defaults.
pub fn as_toml(policy: &Value) -> Result<String> {
    let mut keys = policy.as_object().cloned().unwrap_or_default();
    let defaults = serde_json::to_value(Policy::default())?;
    keys.retain(|key, value| key == "allow" || *value != defaults[key]);
    keys.values_mut()
        .filter_map(Value::as_object_mut)
        .for_each(|table| table.retain(|_, value| !value.is_null()));
    Ok(toml::to_string_pretty(&keys)?)
}

fn read(file: &Path) -> Result<(String, Policy)> {
    let read = || {
        let source = config::read(File::open(file)?)?;
        let policy: Policy = config::parse(source.as_bytes())?;
        policy.check().map_err(|fault| anyhow!(fault))?;
        anyhow::Ok((source, policy))
    };
    read().with_context(|| format!("cannot use {}", file.display()))
}

/// Text that is a valid name names a policy. A file's path has a dot or a slash in it.
pub fn choose(text: &str) -> Result<PolicyChoice> {
    match text.parse() {
        Ok(name) => Ok(PolicyChoice::Named(name)),
        Err(_) => Ok(PolicyChoice::Inline(read(text.as_ref())?.1)),
    }
}

impl Check {
    async fn run(self, client: impl Fn() -> Result<Client>, format: Format) -> Result<u8> {
        let mut policy = match choose(&self.policy)? {
            PolicyChoice::Inline(policy) => policy,
            PolicyChoice::Named(name) => config::parse(
                client()?.get::<NamedPolicy>(&["policies", name.as_str()]).await?.source.as_bytes(),
            )?,
        };
        let Some(url) = &self.url else {
            return format.show(&policy, |_| output::line("The policy is valid.")).map(|()| 0);
        };
        for name in policy.presets.clone() {
            let grant = match PresetGrant::fixed(name) {
                Some(fixed) => fixed,
                None => {
                    let all: Vec<PresetRules> = client()?.all(&["presets"], &()).await?;
                    let learned = all.into_iter().find(|rules| rules.name == name.name());
                    let to = learned.and_then(|rules| rules.allow).with_context(|| {
                        format!("{name} has not been learned yet. An admin runs `paddock preset learn {name}`")
                    })?;
                    PresetGrant { name, to }
                }
            };
            policy.grants.presets.push(grant);
        }
        let mut request = self.request(url)?;
        let tool =
            url.split_once('#').map(|(_, tool)| tool.trim()).filter(|_| policy.is_mcp(&request));
        if tool.is_some() {
            request = Request { method: "POST".to_owned(), body: Body::Data, ..request };
        }
        let decision = match (policy.decide_request(&request), &self.push, GitRequest::of(&request))
        {
            (Decision::Allow(_) | Decision::Ask(_), Some(branch), Some(git)) => {
                let prefix = if branch.starts_with("refs/") { "" } else { "refs/heads/" };
                policy.decide_ref(&request, &git, &format!("{prefix}{branch}"), RefChange::Push)
            }
            (decision, ..) => decision,
        };
        let decision = tool
            .map(|tool| policy.decide_tool(&request, tool))
            .into_iter()
            .fold(decision, Decision::stricter);
        let mut presets = policy.grants.presets_at(&request.destination, request.port);
        let why = match &decision {
            Decision::Allow(rule) => {
                let rule = rule.as_deref().unwrap_or_default();
                match presets
                    .find(|(_, own)| own.to_string() == rule && !policy.allow.contains(own))
                {
                    Some((preset, _)) => format!("by {rule}, of the preset {}", preset.name),
                    None => format!("by the rule {rule}"),
                }
            }
            Decision::Ask(rule) => format!("by the rule {rule}"),
            Decision::Observe(denial) | Decision::Deny(denial) => match denial.rule() {
                Some(rule) => format!("by the rule {rule}"),
                None => format!("as {denial}"),
            },
        };
        let (verdict, rule) = decision.summary();
        let word = wire_name(&verdict);
        format.show(&json!({ "verdict": word, "rule": rule }), |_| {
            output::line(&format!("{word}, {why}"))
        })?;
        Ok((!verdict.went_through()).into())
    }

    fn request(&self, text: &str) -> Result<Request> {
        let whole = if text.contains("://") {
            text.trim().to_owned()
        } else {
            format!("https://{}", text.trim())
        };
        let mut url = Url::parse(&whole).with_context(|| format!("{text} is not a URL"))?;
        let mut method = self.method.to_ascii_uppercase();
        if self.push.is_some() {
            method = "POST".to_owned();
            url.set_path(&format!("{}/git-receive-pack", url.path().trim_end_matches('/')));
        }
        let body = match method.as_str() {
            "GET" | "HEAD" => Body::Absent,
            "POST" if url.path().ends_with("/git-upload-pack") => Body::Query,
            _ => Body::Data,
        };
        Request::to_url(&method, &url, body)
            .with_context(|| format!("{text} does not name a destination and a port"))
    }
}
