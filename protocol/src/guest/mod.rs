//! The link to the agent inside a VM.
//!
//! Each connection starts with the agent's [`Hello`], carries one [`Request`], and gets one
//! [`Reply`]. Two requests then go on to stream. Connections are cheap and die with every snapshot
//! and daemon restart; whatever must last longer lives in the agent, behind a [`Channel`].
//!
//! ```text
//! caller                   agent
//!    |<------ Hello ---------|
//!    |------- Request ------>|
//!    |<------ Reply ---------|   most connections end here
//!    |<== audit log =========|   after FollowAudit
//!    |<== a channel ========>|   after Attach
//! ```
//!
//! Snapshots preserve old agents for as long as they are kept. So a message may gain a field only if
//! an agent can safely skip that field, and anything more is a [`Feature`].

mod channel;
mod features;
mod frame;
mod paths;
mod tool;

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    time::{Duration, SystemTime},
};

pub use channel::{Channel, Closed, Item};
pub use features::{Feature, Features};
pub use frame::{Frame, FrameCodec, Link, MAX_CHUNK, Pipe};
pub use paths::HomePath;
use serde::{Deserialize, Serialize};
pub use tool::*;

use crate::{ChannelId, Name, SessionId, git_identity::GitIdentities};

pub const VERSION: u32 = 1;
pub const SIGKILL: u8 = 9;
/// In cells, for a screen that is kept in memory.
pub const LARGEST_SIDE: u16 = 500;
pub const VSOCK_PORT: u32 = 1024;
pub const HEARTBEAT: Duration = Duration::from_secs(4);
/// What a probe VM prints on its console once it has booted.
pub const PROBE_MARKER: &str = "paddock: the probe has booted";
/// Where the host puts a copy of its own agent, in a guest whose agent does not install the trust.
pub const LENT_AGENT: &str = "/run/paddock/lent-agent";
/// Exists once that copy has installed the trust.
pub const RETROFITTED: &str = "/run/paddock/retrofitted";
/// An SSH client sets this variable to have SFTP start in the home folder, and not in the workspace.
pub const SFTP_AT_HOME: &str = "PADDOCK_SFTP_AT_HOME";

/// Every VM has the same addresses, so a clone needs no renumbering.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 2);
/// IPv6 leads nowhere. It has a route so that attempts reach the host and are recorded.
pub const GATEWAY_V6: &str = "fd70:6164::1";
const ADDRESS_V6: &str = "fd70:6164::2";

/// Linux's numbers for the signals that RFC 4254 names.
#[rustfmt::skip]
pub const SIGNALS: &[(u8, &str)] = &[
    (1, "HUP"), (2, "INT"), (3, "QUIT"), (4, "ILL"), (6, "ABRT"), (8, "FPE"), (9, "KILL"),
    (10, "USR1"), (11, "SEGV"), (12, "USR2"), (13, "PIPE"), (14, "ALRM"), (15, "TERM"),
];

/// The guest's side of the network, as input for `ip -batch`.
///
/// The kernel's own link-local address would appear a second or two after the boot, once it had been
/// checked for duplicates. Chromium takes that for a new network, and fails the page that it is loading.
pub fn network_script() -> String {
    format!(
        "link set lo up\n\
         link set eth0 addrgenmode none\n\
         link set eth0 up\n\
         address add fe80::2/64 dev eth0 nodad\n\
         address add {ADDRESS}/30 dev eth0\n\
         route add default via {GATEWAY}\n\
         address add {ADDRESS_V6}/64 dev eth0 nodad\n\
         route add default via {GATEWAY_V6}\n"
    )
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    /// Whether the agent has Java, Chromium and containers trust [`Identity::trusted_cas`] too.
    #[serde(default)]
    pub installs_trust: bool,
    #[serde(default)]
    pub features: Features,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Identify(Identity),
    /// Brings the guest's clock towards the host's, which shows this time.
    AdjustClock(SystemTime),
    /// Writes cached data to the disks.
    Sync,
    /// Waits, for this long at most, until what the image starts at boot has started.
    Settle(Duration),
    /// Ends all processes, leaves the disk clean and exits the VM.
    PowerOff,
    /// Streams auditd's log from this byte, as data frames, for as long as the connection lasts.
    /// [`Reply::Heartbeat`] comes among them.
    FollowAudit {
        offset: u64,
    },
    /// Asks how long auditd's log is, once auditd has caught up.
    MeasureAudit,
    /// Asks how much memory holds nothing, not even a cache.
    MeasureMemory,
    /// Asks whether a job is running, or anyone has been connected since the last time.
    IsBusy,
    /// Asks after the jobs whose names start with `prefix`, and sends them any `signal`.
    Jobs {
        prefix: String,
        signal: Option<u8>,
    },
    Attach(Box<Attach>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    /// The channel is attached, and the agent has its input up to this offset.
    Attached {
        received: u64,
    },
    Length(u64),
    FreeMemory(crate::Mebibytes),
    Busy(bool),
    Jobs {
        output_bytes: u64,
        is_running: bool,
    },
    /// `trouble` says why records are not reaching the log, and `lost` how many more the kernel has dropped.
    Heartbeat {
        trouble: Option<String>,
        lost: u32,
    },
    Refused(String),
    /// A refusal because what was named does not exist.
    Missing(String),
}

/// What makes a clone of a snapshot a machine of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub session: SessionId,
    pub hostname: Name,
    pub time: SystemTime,
    pub entropy: [u8; 32],
    /// Certificates to trust beside the image's own, as PEM.
    pub trusted_cas: String,
    /// Where each of the session's volumes belongs, in the order of their disks.
    pub volumes: Vec<String>,
    /// The VM is no session. It boots only so that sessions can be restored from its snapshot.
    #[serde(default)]
    pub is_template: bool,
    /// The VM is resumed from memory that may hold connections to the outside, whose other ends are gone.
    #[serde(default)]
    pub has_lost_connections: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attach {
    pub channel: ChannelId,
    /// The caller has the channel's output up to this offset.
    pub received: u64,
    /// What to start if the agent does not know the channel. A caller that has been attached before
    /// leaves the target out, so that a rebooted guest never runs a command again.
    pub open: Option<Target>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A process that belongs to the channel.
    Process(Process),
    /// The terminal of this name, or else one that `owner` has left. If there is none, `process`
    /// starts on a new one. The terminal outlives the channel.
    Terminal {
        name: Option<Name>,
        owner: String,
        process: Process,
    },
    /// A job's output from this offset. Without one, a terminal's screen is drawn as it is now.
    Job {
        name: Name,
        offset: Option<u64>,
    },
    /// Starts a job, and follows it from its first byte.
    NewJob {
        name: Name,
        owner: String,
        process: Process,
        has_input: bool,
    },
    /// The channel's input goes to the job. The channel ends once the job has all of its input.
    JobInput(Name),
    /// The whole lines of a job's output that no such channel has had yet.
    Unread(Name),
    /// The output is a list of the jobs concerned, as JSON.
    Jobs(JobRequest),
    /// A connection that the agent makes, and so one that starts inside the guest.
    Connect(Address),
    /// Each item of output is a 64-bit number: first the port that was bound, and then one for each
    /// connection, to take with [`Target::Accepted`].
    Listen {
        port: u16,
        everywhere: bool,
    },
    Accepted(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "it only ever sits in a `Target`, which is as large")]
#[serde(rename_all = "snake_case")]
pub enum JobRequest {
    Start {
        name: Option<Name>,
        owner: String,
        process: Process,
        input: Option<String>,
    },
    List,
    Show(Name),
    Signal(Name, u8),
    Resize(Name, TerminalSize),
    EndInput(Name),
    /// Kills the job, and forgets its output.
    Remove(Name),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    Tcp(String, u16),
    Unix(String),
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => f.write_str(path),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub command: Command,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    pub terminal: Option<Terminal>,
    /// The process and all that it has started are killed after this long.
    pub timeout_seconds: Option<u32>,
    /// The process is over when it exits, even if something that it started still holds its
    /// outputs.
    pub leaves_daemons: bool,
    /// Kept with a job, for whoever lists it.
    pub note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git: Option<Box<GitIdentities>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    #[default]
    LoginShell,
    /// A line for the user's shell, as SSH sends it. The line need not be UTF-8.
    Shell(#[serde(with = "base64_bytes")] Vec<u8>),
    Argv(Vec<String>),
    Tool(Tool),
    Sftp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terminal {
    pub term: String,
    pub size: TerminalSize,
    /// Opcodes and values of RFC 4254, section 8.
    pub modes: Vec<(u8, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
    /// For programs that draw pictures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixels: Option<Pixels>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Pixels {
    pub width: u16,
    pub height: u16,
}

impl TerminalSize {
    pub fn new(columns: u16, rows: u16) -> Self {
        Self { columns, rows, pixels: None }
    }

    /// A terminal that does not know its size in pixels gives zeros.
    pub fn with_pixels(self, width: u16, height: u16) -> Self {
        Self { pixels: (width > 0 || height > 0).then_some(Pixels { width, height }), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(u8),
    Signal { number: u8, core_dumped: bool },
    TimedOut,
}

/// Overtakes data, so that a process that does not read its input can still be interrupted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Resize(TerminalSize),
    /// For the process's whole group.
    Signal(u8),
    /// Nobody reads the standard output any more, so the process's next write to it gets SIGPIPE.
    CloseOutput,
}

mod base64_bytes {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
