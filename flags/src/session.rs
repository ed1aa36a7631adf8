//! The flags that describe a new session.

use std::time::Duration;

use clap::Args;
use paddock_protocol::{
    DiskRate, Mebibytes, Name,
    api::{AttachVolume, CreateSession, Labels, PolicyChoice, Resize},
    policy::{AskRule, Preset, RepoRefs, Rule},
};

use crate::{
    limits::Budget,
    values::{parse_duration, parse_pair, whole_seconds},
};

#[derive(Args, Default)]
pub struct Create {
    /// The new session's name [default: a generated one]
    #[arg(help_heading = None)]
    name: Option<Name>,
    /// What is on the session's disk [default: base]
    #[arg(long)]
    template: Option<Name>,
    /// Start from a snapshot instead: NAME:LABEL, a label, or an id
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "template")]
    from: Option<String>,
    /// Boot that snapshot's disk, at any size, and do without its memory
    #[arg(long, requires = "from")]
    disk_only: bool,
    #[command(flatten)]
    size: Size,
    /// Attach a volume, such as cache:/data
    #[arg(long, value_name = "NAME:PATH", value_parser = parse_volume, conflicts_with = "from")]
    volume: Vec<AttachVolume>,
    /// The most that each disk reads and writes in a second, such as 50M
    #[arg(long, value_name = "SIZE")]
    disk_rate: Option<Mebibytes>,
    /// The most operations that each disk does in a second
    #[arg(long, value_name = "N")]
    disk_iops: Option<u32>,
    /// Pause the session after this long with no job running and nobody connected. SSH and exec
    /// wake it
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// Delete the session this long from now
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Take a snapshot this often while the session runs
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    checkpoint: Option<Duration>,
    /// How many checkpoints to keep [default: 3]
    #[arg(long, value_name = "N", requires = "checkpoint")]
    keep: Option<u32>,
    /// One of the team's policies, or a TOML file [default: the team's default]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// Let the session use a secret at that secret's destinations
    #[arg(long, value_name = "NAME")]
    secret: Vec<Name>,
    #[command(flatten)]
    budget: Budget,
    /// Let the session download from a preset's destinations, such as github or npm
    #[arg(long, value_name = "NAME")]
    preset: Vec<Preset>,
    /// Let the session reach a destination: example.com, '*.example.org' or db.example.com:5432
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Have each request to a destination wait for your approval. '*' is any that no other rule names
    #[arg(long, value_name = "RULE")]
    ask: Vec<AskRule>,
    /// Keep the session from a destination, whatever --allow says
    #[arg(long, value_name = "RULE")]
    deny: Vec<Rule>,
    /// Let the session reach a destination without interception, for pinned or client certificates
    #[arg(long, value_name = "RULE")]
    passthrough: Vec<Rule>,
    /// Let the session push to a repository, such as 'github.com/acme/web:agent/*'
    #[arg(long, value_name = "REPO[:BRANCH]")]
    push: Vec<RepoRefs>,
    /// Let `ssh -R` open a way from the session to your machine
    #[arg(long)]
    reverse_forwarding: bool,
    /// Set a variable for every command. The guest can read it
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Give the session a label, to find it by
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    label: Vec<(String, String)>,
    /// Run the session only on a host with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_host_label)]
    on: Vec<(Name, Name)>,
    /// Hide the session from the team's other members
    #[arg(long)]
    private: bool,
    /// The team, if you are in several
    #[arg(long)]
    team: Option<Name>,
}

#[derive(Args, Default)]
pub struct Size {
    /// The number of CPUs
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// The amount of memory, such as 512M or 4G
    #[arg(long, value_name = "SIZE")]
    memory: Option<Mebibytes>,
    /// The disk's size, such as 20G
    #[arg(long, value_name = "SIZE")]
    disk: Option<Mebibytes>,
}

impl From<Size> for Resize {
    fn from(Size { cpus, memory, disk }: Size) -> Self {
        Self { cpus, memory_mib: memory, disk_mib: disk }
    }
}

fn parse_host_label(text: &str) -> Result<(Name, Name), String> {
    let (key, value) = parse_pair(text)?;
    key.parse()
        .and_then(|key| Ok((key, value.parse()?)))
        .map_err(|error: paddock_protocol::NameError| error.to_string())
}

fn parse_volume(text: &str) -> Result<AttachVolume, String> {
    let (name, path) = text.split_once(':').ok_or("write it as NAME:PATH, such as cache:/data")?;
    Ok(AttachVolume {
        name: name.parse().map_err(|error| format!("{error}"))?,
        path: path.to_owned(),
    })
}

impl Create {
    /// `choose_policy` reads `--policy`, which names a file only where there are files.
    pub fn request<E>(
        self,
        choose_policy: impl FnOnce(&str) -> Result<PolicyChoice, E>,
    ) -> Result<CreateSession, E> {
        Ok(CreateSession {
            name: self.name,
            team: self.team,
            private: self.private,
            template: self.template,
            from: self.from,
            disk_only: self.disk_only,
            cpus: self.size.cpus,
            memory_mib: self.size.memory,
            disk_mib: self.size.disk,
            idle_seconds: self.idle.map(whole_seconds),
            ttl_seconds: self.ttl.map(whole_seconds),
            checkpoint_seconds: self.checkpoint.map(whole_seconds),
            checkpoints_kept: self.keep,
            volumes: self.volume,
            disk_rate: DiskRate {
                mib_per_second: self.disk_rate,
                operations_per_second: self.disk_iops,
            },
            policy: self.policy.as_deref().map(choose_policy).transpose()?,
            secrets: self.secret,
            budget_usd: self.budget.budget,
            presets: self.preset,
            allow: self.allow,
            deny: self.deny,
            ask: self.ask,
            passthrough: self.passthrough,
            push: self.push,
            reverse_forwarding: self.reverse_forwarding,
            env: self.env.into_iter().collect(),
            labels: self.label.into_iter().collect(),
            host_labels: Labels(self.on.into_iter().collect()),
        })
    }
}
