//! The `paddock` command: a client everywhere, and on Linux by default also the two daemons.

mod commands;
#[cfg(daemons)]
mod daemons;
mod help;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use paddock_client::output::{self, Format};
use paddock_flags::{Create, Filter, ListSessions, Size};

use self::commands::{
    InTeam, access, adopt, audit, completion, containment, cp, credentials, doctor, exec, hosts,
    init, install, login, mcp, policies, pools, port, presets, processes, remove, runs, schedules,
    secrets, server_keys,
    sessions::{self, Transition},
    sinks, snapshots, spend, ssh, teams, templates, users, volumes, work,
};
use crate::commands::approvals;

/// Firecracker sandboxes for coding agents, on your own hardware
#[derive(Parser)]
#[command(
    version,
    after_help = "`paddock COMMAND --help` has each command's options and examples.\n\
    NAME is a session's name, `name.team`, or its id.\n\
    PADDOCK_URL, PADDOCK_TOKEN and PADDOCK_FINGERPRINT override the saved login."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print data as JSON
    #[arg(long, global = true)]
    json: bool,
}

// Building every command's arguments takes longer than a request, so only the chosen command is built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Start a server and a host on this machine, with a session to try
    #[cfg(daemons)]
    Up(paddock_local::Up),
    /// Stop what `up` started, keeping the data
    #[cfg(daemons)]
    Down(paddock_local::Location),
    /// Install or upgrade Paddock on a machine that you reach by SSH, and log in to it
    Install(install::Install),
    /// Check this machine, the login and a new VM, and say how to fix what is wrong
    Doctor(doctor::Doctor),
    /// Log in to a server, through the browser or with an API key
    Login(login::Login),
    /// Print a one-time link that signs a browser in, and open it
    Dashboard,
    /// Set up OpenSSH, so that `ssh NAME@gateway` works
    SshConfig(ssh::Configure),
    /// Create a session, and return when it runs
    Create(Create),
    /// List sessions
    Ls(ListSessions),
    /// Show a session
    Show {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Delete sessions and their disks. Their audit trail stays
    Rm(remove::Remove),
    /// Let the rest of the team see and enter a private session
    Share {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Hide a session from the team's other members
    Unshare {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Save a session's memory to disk, and free the host's. SSH and exec wake it
    Pause {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Have a paused session run again
    Resume {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Power a session off, keeping its disk
    Stop {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Boot a stopped or failed session, at another size if need be
    Start {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
        #[command(flatten)]
        size: Size,
    },
    /// Save, list and delete states of sessions
    #[command(subcommand)]
    Snapshot(snapshots::SnapshotCommand),
    /// Put a session back to a snapshot
    Restore(snapshots::Restore),
    /// Copy a session into new ones, with its processes still running
    Fork(snapshots::Fork),
    /// Start a new session that has a copy of a broken one's disk at /rescue
    Rescue(snapshots::Rescue),
    /// Build the disks that sessions start from
    Template(InTeam<templates::TemplateCommand>),
    /// Keep sessions started ahead of need
    Pool(InTeam<pools::PoolCommand>),
    /// Manage disks that outlive sessions
    Volume(InTeam<volumes::VolumeCommand>),
    /// Read this checkout, write its paddock.toml, and get the server ready for its first run
    Init(init::Init),
    /// Try the set-up and the check on the present commit, with no agent. The status is 0 if they pass
    Check(Box<runs::check::Check>),
    /// Start an agent or a command on a repository, and return once it works
    Run(Box<runs::start::Start>),
    /// Put this folder in a session, with an agent or a shell on your terminal
    Work(Box<work::Work>),
    /// Exchange changes between this folder and a session
    Sync(work::SyncFolder),
    /// Show what a checkout's paddock.toml grants, and accept that
    Trust(runs::trust::Trust),
    /// List runs
    Runs(Filter),
    /// Say how a run went, or all of last night's
    Report(runs::ShowReport),
    /// Print a run's output
    Logs(runs::Logs),
    /// Wait for runs to end. The status is 0 only if all have succeeded
    Wait {
        /// The runs' names
        #[arg(required = true, value_name = "NAME", add = completion::runs())]
        names: Vec<String>,
    },
    /// Print a run's changes, also while it works
    Diff {
        /// The run's name
        #[arg(add = completion::runs())]
        name: String,
    },
    /// Fetch a run's work into this checkout, as the branch agent/NAME
    Pull(runs::Pull),
    /// Have the server push a run's work and open a pull request
    Pr(runs::PullRequest),
    /// Have a run that has ended carry on, with a new prompt if you like
    Continue(runs::start::Continue),
    /// Give a run's agent a new instruction while it works
    Tell {
        /// The run's name
        #[arg(add = completion::runs())]
        name: String,
        /// The instruction, or - to read it from standard input
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Start a new run with the task and the options of an earlier one
    Rerun(runs::start::Rerun),
    /// List the files that a run has kept, or copy them to a folder
    Artifacts(runs::artifacts::Artifacts),
    /// Print a run's signed receipt, which `paddock verify` checks
    Receipt {
        /// The run's name
        #[arg(add = completion::runs())]
        name: String,
    },
    /// Have runs start by themselves, at set times
    #[command(subcommand)]
    Schedule(schedules::ScheduleCommand),
    /// Sum up what calls to models have cost
    Spend(spend::ShowSpend),
    /// Change the most that a session may spend on models
    Budget(spend::ChangeBudget),
    /// Stop a run, keeping its work
    Cancel {
        /// The run's name
        #[arg(add = completion::runs())]
        name: String,
    },
    /// Change how agents are installed and started
    Profile(InTeam<runs::settings::ProfileCommand>),
    /// Show or change what models cost
    Prices(InTeam<runs::settings::PricesCommand>),
    /// Be told when a run ends or needs attention
    Webhook(InTeam<runs::settings::WebhookCommand>),
    /// Log in to a session with OpenSSH
    Ssh(ssh::Connect),
    /// Run a command in a session, passing on its input, output and exit status
    Exec(exec::Exec),
    /// List a session's terminals and background processes
    Ps {
        /// The session's name
        #[arg(add = completion::sessions())]
        name: String,
    },
    /// Follow a background process, or return to a terminal
    Attach(processes::Attach),
    /// End a background process or a terminal
    Kill(processes::Kill),
    /// Copy a file or folder into or out of a session
    Cp(cp::Copy),
    /// Forward a session's port to this machine
    Port(port::Port),
    /// Open a session in VS Code
    Code(ssh::Code),
    /// Let a session reach more, and return once its host does
    Allow(access::Allow),
    /// Keep a session from a destination, cutting its connections to it
    Deny(access::Deny),
    /// Sum up what a session was denied
    #[command(visible_alias = "denied")]
    Denials(access::Denied),
    /// List the requests that wait for your approval
    Approvals(approvals::Approvals),
    /// Let a request that waits through, once
    Approve(approvals::Approve),
    /// Refuse a request that waits
    Refuse(approvals::Refuse),
    /// Manage the rules for what sessions may reach
    Policy(InTeam<policies::PolicyCommand>),
    /// Show or learn ready-made sets of destinations, such as npm
    Preset(InTeam<presets::PresetCommand>),
    /// Manage credentials that sessions can use and never read
    Secret(InTeam<secrets::SecretCommand>),
    /// Stop an incident: freeze a session, a user's work, a team or everything
    #[command(subcommand)]
    Quarantine(containment::QuarantineCommand),
    /// Close destinations to every session, whatever its policy says
    #[command(subcommand)]
    Block(containment::BlockCommand),
    /// Show what sessions did, and where they connected
    Audit(audit::Audit),
    /// Check an exported audit trail, or a run's receipt. It needs no server
    Verify(audit::bundle::Verify),
    /// Have the server send the audit trail to a log system
    #[command(subcommand)]
    Sink(sinks::SinkCommand),
    /// Replay what terminals showed
    #[command(subcommand)]
    Recording(audit::recordings::RecordingCommand),
    /// Serve sessions to an agent as MCP tools, on standard input and output
    Mcp(mcp::Mcp),
    /// Manage teams, their members and their quotas
    #[command(subcommand)]
    Team(teams::TeamCommand),
    /// Manage users
    #[command(subcommand)]
    User(users::UserCommand),
    /// Show or set the name and address on your commits
    Me(commands::me::Me),
    /// Manage SSH keys
    #[command(subcommand)]
    Key(credentials::KeyCommand),
    /// Manage API keys
    #[command(subcommand)]
    Token(credentials::TokenCommand),
    /// Rotate the keys with which the server signs
    #[command(subcommand)]
    ServerKey(server_keys::ServerKeyCommand),
    /// Manage the machines that run sessions
    #[command(subcommand)]
    Host(HostCommand),
    /// List or delete stored files that the database does not know
    #[command(subcommand)]
    Orphan(commands::orphans::OrphanCommand),
    /// After a restore from a backup: let held sessions run, or the restored keys work
    Adopt(adopt::Adopt),
    /// Run the server
    #[cfg(daemons)]
    Serve(daemons::Serve),
    /// Back up or restore the server's database, keys and objects
    #[cfg(daemons)]
    #[command(subcommand)]
    Backup(daemons::BackupCommand),
    /// Make a .deb of this very build, and print its path
    #[cfg(daemons)]
    Package {
        /// Write the package to this folder
        #[arg(default_value = ".")]
        folder: std::path::PathBuf,
    },
    /// Stands for the commands that a client lacks, so that it can say why
    #[cfg(not(daemons))]
    #[command(name = "up", aliases = ["down", "serve", "backup", "package"], hide = true)]
    #[command(disable_help_flag = true)]
    NeedsDaemons {
        #[arg(allow_hyphen_values = true)]
        _arguments: Vec<String>,
    },
    /// Print the script with which a shell completes commands, sessions and runs
    #[command(
        after_help = "To load the script, put `eval \"$(paddock completions bash)\"` in ~/.bashrc, \
        the same with `zsh` in ~/.zshrc, or `paddock completions fish | source` in config.fish."
    )]
    Completions {
        /// The shell that loads the script
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
enum HostCommand {
    #[command(flatten)]
    Remote(hosts::HostCommand),
    #[cfg(daemons)]
    #[command(flatten)]
    Local(daemons::HostCommand),
}

fn interface() -> clap::Command {
    help::complete(Arguments::command())
}

fn main() -> ExitCode {
    completion::answer_shell(interface);
    // Only help and errors need the examples, and giving each command its own takes longer than a request.
    let matches =
        Arguments::command().try_get_matches().unwrap_or_else(|_| interface().get_matches());
    let arguments = Arguments::from_arg_matches(&matches);
    let Arguments { command, json } = arguments.unwrap_or_else(|error| error.exit());
    // As with ssh, 255 tells our own failure from the command's.
    let failure = if matches!(command, Command::Attach(_) | Command::Exec(_) | Command::Ssh(_)) {
        255
    } else {
        1
    };
    ExitCode::from(start(command, Format { json }).unwrap_or_else(|error| {
        output::print_error(&error);
        failure
    }))
}

fn start(command: Command, format: Format) -> Result<u8> {
    #[cfg(daemons)]
    if let Command::Host(HostCommand::Local(daemons::HostCommand::Egress { state_dir })) = &command
    {
        // The egress process gives up root before any thread exists, so it starts its own runtime.
        return daemons::egress(state_dir).map(|()| 0);
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let status = runtime.block_on(run(command, format));
    // A read of standard input cannot be cancelled, and must not keep us alive.
    runtime.shutdown_background();
    status
}

async fn run(command: Command, format: Format) -> Result<u8> {
    let change =
        async |name: &str, transition, size| sessions::change(name, transition, size, format).await;
    match command {
        #[cfg(daemons)]
        Command::Up(up) => up.run().await?,
        #[cfg(daemons)]
        Command::Down(location) => paddock_local::down(&location).await?,
        #[cfg(daemons)]
        Command::Serve(serve) => serve.run().await?,
        #[cfg(daemons)]
        Command::Backup(command) => command.run().await?,
        #[cfg(daemons)]
        Command::Package { folder } => {
            output::line(&paddock_packaging::build(&folder, interface()).await?.to_string_lossy())
        }
        #[cfg(not(daemons))]
        Command::NeedsDaemons { .. } => anyhow::bail!(
            "this build is only the client. Run that command on the server. On Linux, `make up` builds the server and the host too"
        ),
        Command::Completions { shell } => completion::print_script(shell)?,
        Command::Install(install) => install.run().await?,
        Command::Doctor(doctor) => return doctor.run(format).await,
        Command::Login(login) => login.run().await?,
        Command::Dashboard => login::dashboard(format).await?,
        Command::SshConfig(configure) => configure.run().await?,
        Command::Create(create) => sessions::create(create, format).await?,
        Command::Ls(list) => sessions::list(list, format).await?,
        Command::Show { name } => sessions::show(&name, format).await?,
        Command::Rm(remove) => return remove.run(format).await,
        Command::Share { name } => sessions::set_private(&name, false, format).await?,
        Command::Unshare { name } => sessions::set_private(&name, true, format).await?,
        Command::Pause { name } => change(&name, Transition::Pause, Size::default()).await?,
        Command::Resume { name } => change(&name, Transition::Resume, Size::default()).await?,
        Command::Stop { name } => change(&name, Transition::Stop, Size::default()).await?,
        Command::Start { name, size } => change(&name, Transition::Start, size).await?,
        Command::Snapshot(command) => command.run(format).await?,
        Command::Restore(restore) => restore.run(format).await?,
        Command::Fork(fork) => fork.run(format).await?,
        Command::Rescue(rescue) => rescue.run(format).await?,
        Command::Template(command) => command.run(format).await?,
        Command::Pool(command) => command.run(format).await?,
        Command::Volume(command) => command.run(format).await?,
        Command::Init(init) => return init.run(format).await,
        Command::Check(check) => return check.run(format).await,
        Command::Work(work) => return work.run(format).await,
        Command::Sync(sync) => sync.run(format).await?,
        Command::Run(start) => return start.run(format).await,
        Command::Trust(trust) => trust.run(format)?,
        Command::Runs(filter) => runs::list(&filter.request(), format).await?,
        Command::Report(report) => report.run(format).await?,
        Command::Logs(logs) => logs.run(format).await?,
        Command::Wait { names } => return runs::wait(&names, format).await,
        Command::Diff { name } => runs::diff(&name).await?,
        Command::Tell { name, text } => runs::tell(&name, text, format).await?,
        Command::Rerun(rerun) => return rerun.run(format).await,
        Command::Artifacts(artifacts) => artifacts.run(format).await?,
        Command::Receipt { name } => audit::receipt::print(&name).await?,
        Command::Schedule(command) => return command.run(format).await,
        Command::Spend(spend) => spend.run(format).await?,
        Command::Budget(budget) => budget.run(format).await?,
        Command::Pull(pull) => pull.run(format).await?,
        Command::Pr(request) => request.run(format).await?,
        Command::Continue(again) => return again.run(format).await,
        Command::Cancel { name } => runs::cancel(&name, format).await?,
        Command::Profile(command) => command.run(format).await?,
        Command::Prices(command) => command.run(format).await?,
        Command::Webhook(command) => command.run(format).await?,
        Command::Ssh(connect) => connect.run().await?,
        Command::Exec(exec) => return exec.run(format).await,
        Command::Ps { name } => processes::list(&name, format).await?,
        Command::Attach(attach) => return attach.run().await,
        Command::Kill(kill) => kill.run().await?,
        Command::Cp(copy) => copy.run().await?,
        Command::Port(port) => port.run(format).await?,
        Command::Code(code) => code.run().await?,
        Command::Allow(allow) => allow.run(format).await?,
        Command::Deny(deny) => deny.run(format).await?,
        Command::Denials(denied) => denied.run(format).await?,
        Command::Approvals(approvals) => approvals.run(format).await?,
        Command::Approve(approve) => approve.run(format).await?,
        Command::Refuse(refuse) => refuse.run(format).await?,
        Command::Policy(command) => return command.run(format).await,
        Command::Preset(command) => command.run(format).await?,
        Command::Secret(command) => command.run(format).await?,
        Command::Quarantine(command) => command.run(format).await?,
        Command::Block(command) => command.run(format).await?,
        Command::Audit(audit) => audit.run(format).await?,
        Command::Verify(verify) => verify.run(format)?,
        Command::Sink(command) => command.run(format).await?,
        Command::ServerKey(command) => command.run(format).await?,
        Command::Recording(command) => command.run(format).await?,
        Command::Mcp(mcp) => mcp.run().await?,
        Command::Team(command) => command.run(format).await?,
        Command::Me(command) => command.run(format).await?,
        Command::User(command) => command.run(format).await?,
        Command::Key(command) => command.run(format).await?,
        Command::Token(command) => command.run(format).await?,
        Command::Orphan(command) => command.run(format).await?,
        Command::Adopt(adopt) => adopt.run(format).await?,
        Command::Host(HostCommand::Remote(command)) => command.run(format).await?,
        #[cfg(daemons)]
        Command::Host(HostCommand::Local(command)) => return command.run(format).await,
    }
    Ok(0)
}
