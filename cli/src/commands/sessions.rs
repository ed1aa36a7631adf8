//! Creating, listing, pausing, stopping and deleting sessions.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use paddock_client::{
    api::{Client, WAIT_LIMIT},
    output::{self, Format},
};
use paddock_protocol::{
    DiskRate, Mebibytes, Name,
    api::{AttachVolume, CreateSession, Labels, Resize, Session, SessionState, Sharing, wire_name},
    policy::{Preset, RepoRefs, Rule},
};
use reqwest::Method;

use super::{
    access,
    arguments::{parse_duration, parse_pair, whole_seconds},
    note_if_overtaken, policies,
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
    /// Let the session download from a preset's destinations, such as github or npm
    #[arg(long, value_name = "NAME")]
    preset: Vec<Preset>,
    /// Let the session reach a destination: example.com, '*.example.org' or db.example.com:5432
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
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
    pub fn request(self) -> Result<CreateSession> {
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
            policy: self.policy.as_deref().map(policies::choose).transpose()?,
            secrets: self.secret,
            presets: self.preset,
            allow: self.allow,
            deny: self.deny,
            passthrough: self.passthrough,
            push: self.push,
            reverse_forwarding: self.reverse_forwarding,
            env: self.env.into_iter().collect(),
            labels: self.label.into_iter().collect(),
            host_labels: Labels(self.on.into_iter().collect()),
        })
    }

    pub async fn run(self, format: Format) -> Result<()> {
        let session = Client::logged_in()?.create_session(&self.request()?).await?;
        note_if_overtaken(&session, SessionState::Running);
        format.show(&session, |session| output::line(&session.name))
    }
}

#[derive(Args)]
pub struct List {
    /// Include deleted sessions
    #[arg(long, short)]
    all: bool,
}

impl List {
    pub async fn run(self, format: Format) -> Result<()> {
        let sessions: Vec<Session> =
            Client::logged_in()?.all(&["sessions"], &[("all", self.all)]).await?;
        if sessions.is_empty() && !format.json {
            output::note("There are no sessions. Start one with `paddock create`.");
            return Ok(());
        }
        let headings = ["NAME", "TEAM", "STATE", "CPUS", "MEMORY", "DISK", "OWNER", "CREATED"];
        format.list(&sessions, headings, |session| {
            [
                session.name.clone(),
                session.team.clone(),
                state(session),
                session.size.cpus.to_string(),
                session.size.memory.to_string(),
                session.size.disk.to_string(),
                session.owner.clone(),
                output::local_time(session.created_at),
            ]
        })
    }
}

fn state(session: &Session) -> String {
    let exists = session.state != SessionState::Deleted;
    let remarks = [
        (exists && !session.host_online, " (host offline)"),
        (exists && session.archived, " (archived)"),
        (!session.audit_healthy, " (audit unhealthy)"),
    ];
    let remarks = remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark));
    wire_name(&session.state) + &remarks.collect::<String>()
}

pub async fn show(name: &str, format: Format) -> Result<()> {
    let session: Session = Client::logged_in()?.get(&["sessions", name]).await?;
    format.show(&session, |session| {
        let labels = session.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let span = |seconds: Option<u32>| {
            seconds.map_or(String::new(), |seconds| {
                humantime::format_duration(Duration::from_secs(seconds.into())).to_string()
            })
        };
        let volumes = session.volumes.iter().map(|mount| {
            format!(
                "{}{}:{}",
                if mount.volume.is_some() { "" } else { "a copy of " },
                mount.name,
                mount.path
            )
        });
        let rows = [
            ("name", session.name.clone()),
            ("id", session.id.to_string()),
            ("state", state(session)),
            ("detail", session.detail.clone().unwrap_or_default()),
            ("team", session.team.clone()),
            ("owner", session.owner.clone() + if session.private { " (private)" } else { "" }),
            ("template", session.template.clone()),
            ("size", session.size.to_string()),
            ("volumes", volumes.collect::<Vec<_>>().join(", ")),
            ("policy", session.policy_name.clone().unwrap_or_default()),
        ];
        let later_rows = [
            ("secrets", session.secrets.join(" ")),
            ("env", session.env.keys().cloned().collect::<Vec<_>>().join(" ")),
            ("labels", labels.collect::<Vec<_>>().join(" ")),
            ("pauses after", span(session.idle_seconds)),
            ("checkpoints every", span(session.checkpoint_seconds)),
            ("expires", session.expires_at.map(output::local_time).unwrap_or_default()),
            (if session.archived { "last host" } else { "host" }, session.host.clone()),
            ("only on", session.host_labels.to_string()),
            ("created", output::local_time(session.created_at)),
        ];
        let filled = rows.into_iter().chain(access::describe(&session.policy)).chain(later_rows);
        let filled = filled.filter(|(_, value)| !value.is_empty());
        output::table(filled.map(|(label, value)| [label.to_owned(), value]));
    })
}

/// A change of a session's state.
#[derive(Clone, Copy, PartialEq)]
pub enum Transition {
    Pause,
    Resume,
    Stop,
    Start,
}

pub async fn change(name: &str, transition: Transition, size: Size, format: Format) -> Result<()> {
    let (route, doing) = match transition {
        Transition::Pause => ("pause", "Pausing"),
        Transition::Resume => ("resume", "Resuming"),
        Transition::Stop => ("stop", "Stopping"),
        Transition::Start => ("start", "Starting"),
    };
    let resize = Resize::from(size);
    let session: Session = Client::logged_in()?
        .post_and_wait(format!("{doing} {name}"), &["sessions", name, route], &resize)
        .await?;
    // The other changes fail when a later request overtakes them.
    if transition == Transition::Stop {
        note_if_overtaken(&session, SessionState::Stopped);
    }
    format.show(&session, |session| output::line(&session.name))
}

pub async fn set_private(name: &str, private: bool, format: Format) -> Result<()> {
    format.show(
        &Client::logged_in()?
            .put::<Session>(&["sessions", name, "sharing"], &Sharing { private })
            .await?,
        |_| {},
    )
}

pub async fn delete(client: &Client, name: &str, force: bool) -> Result<Session> {
    client
        .fetch(
            client
                .request(Method::DELETE, &["sessions", name])
                .query(&[("wait", true), ("force", force)])
                .timeout(WAIT_LIMIT),
        )
        .await
}
