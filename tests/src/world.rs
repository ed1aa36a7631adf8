//! The namespaces that a test lives in.
//!
//! One process is PID 1 of a new PID, mount and network namespace. When it ends, the kernel ends
//! everything else in there and undoes every mount, so even a test that is killed leaves nothing
//! running. That process's parent then removes the world's files. Only the world's own view of `/etc`
//! and `~/.ssh` is changed.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Once,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result, ensure};

use crate::{Outcome, eventually, logs, quote};

/// The address of the machine that is laptop, server and host.
pub const SITE: &str = "198.51.100.1";
const COMMAND_LIMIT_SECONDS: &str = "1500";
const PARENT_FOLDER: &str = "/var/tmp";
/// Runs its arguments as PID 1, and removes the folder `$0` once they have ended. With SIGCHLD
/// ignored, the kernel reaps orphans for PID 1.
const HOLDER: &str = r#"unshare --pid --net --mount-proc --fork --kill-child env --ignore-signal=CHLD "$@"
    rm -rf "$0""#;

pub struct World {
    pub folder: PathBuf,
    /// `None` once the world has been left running.
    holder: Option<Child>,
    init: u32,
    variables: Vec<(String, String)>,
}

impl World {
    /// Makes the namespaces, with no mock internet yet. Unless `detached`, the world ends with this
    /// process at the latest.
    pub(crate) fn empty(name: &str, programs: &Path, detached: bool) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "the testbed needs root. Run `make test`");
        let folder = Self::folder_of(name);
        Self::destroy(name)?;
        fs::create_dir_all(folder.join("ssh"))?;
        let mut holder = Command::new("sh");
        // `cat` ends when this process does, however that happens, since its input is then closed.
        let init: &[&str] = if detached { &["sleep", "infinity"] } else { &["cat"] };
        holder.args(["-c", HOLDER]).arg(&folder).args(init);
        let holder = holder
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let running = || {
            let init = only_child_of(only_child_of(holder.id())?)?;
            let program = fs::read_to_string(format!("/proc/{init}/comm")).ok()?;
            (program != "unshare\n").then_some(init)
        };
        let init = eventually(running, Option::is_some).unwrap_or_default();
        fs::write(folder.join("init"), format!("{init} {}", start_time_of(init)?))?;

        let mut world = Self { folder, holder: Some(holder), init, variables: Vec::new() };
        let path = std::env::var("PATH")?;
        let folder = world.folder.display().to_string();
        world.set("PATH", &format!("{}:{path}:/usr/sbin:/sbin", programs.display()))?;
        world.set("HOME", "/root")?;
        world.set("XDG_STATE_HOME", &format!("{folder}/laptop-state"))?;
        world.set("XDG_CONFIG_HOME", &format!("{folder}/config"))?;
        world.set("PADDOCK_DIR", &format!("{folder}/up"))?;
        world.set("TESTBED", &folder)?;
        world.set("TESTBED_CERT", &format!("{folder}/origin.crt"))?;
        world.set("TESTBED_KEY", &format!("{folder}/origin.key"))?;

        Ok(world)
    }

    /// A name that no other world has, and that tells which process made the world.
    pub fn unique_name() -> String {
        static MADE: AtomicU32 = AtomicU32::new(0);
        static SWEEP: Once = Once::new();
        SWEEP.call_once(remove_abandoned_folders);
        format!("test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed))
    }

    pub fn folder_of(name: &str) -> PathBuf {
        Path::new(PARENT_FOLDER).join(format!("paddock-{name}"))
    }

    /// Ends a world that was left running, and removes its files.
    pub fn destroy(name: &str) -> Result<()> {
        let folder = Self::folder_of(name);
        let recorded = fs::read_to_string(folder.join("init")).unwrap_or_default();
        if let Some((init, started)) = recorded.split_once(' ') {
            let init = init.parse()?;
            let is_ours = || start_time_of(init).is_ok_and(|found| found == started);
            if is_ours() {
                // On KVM, sessions have cgroups, which no namespace takes with it.
                let _ = Command::new(folder.join("enter")).args(["paddock", "down"]).output();
                kill(init);
                eventually(|| folder.exists(), |exists| !exists);
            }
        }
        if folder.exists() {
            fs::remove_dir_all(&folder)
                .with_context(|| format!("cannot remove {}", folder.display()))?;
        }
        Ok(())
    }

    /// Sets a variable for every later command.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        self.variables.push((name.to_owned(), value.to_owned()));
        let exports: String = self
            .variables
            .iter()
            .map(|(name, value)| format!("export {name}={}\n", quote(value)))
            .collect();
        let script = include_str!("enter.sh")
            .replace("# EXPORTS\n", &exports)
            .replace("INIT_STARTED", &start_time_of(self.init)?)
            .replace("INIT_PID", &self.init.to_string());
        // A child process writes the script: a fork in another thread would keep our descriptor
        // open, and the kernel does not run a file that is open for writing.
        let draft = self.folder.join("enter.draft");
        let entry = self.folder.join("enter");
        fs::write(&draft, script)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o700))?;
        ensure!(
            Command::new("cp").arg(draft).arg(entry).status()?.success(),
            "cannot write the entry script"
        );
        Ok(())
    }

    /// A bash script on the laptop.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new(self.folder.join("enter"));
        command.args(["timeout", COMMAND_LIMIT_SECONDS, "bash", "-euo", "pipefail", "-c", script]);
        command.current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    pub fn run(&self, script: &str) -> Outcome {
        let output =
            self.command(script).output().unwrap_or_else(|error| panic!("{script}: {error}"));
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Outcome {
            command: script.to_owned(),
            status: output.status.code().unwrap_or(-1),
            stdout,
            stderr,
        }
    }

    /// Starts a script that goes on until the world ends, with its output in `NAME.log` and its pid
    /// in `NAME.pid`.
    pub fn background(&self, name: &str, script: &str) {
        let script = quote(&format!("echo $$ >{name}.pid; exec {script}"));
        self.run(&format!("setsid -f bash -c {script} >{name}.log 2>&1 </dev/null")).ok();
    }

    #[track_caller]
    pub fn wait_for_text(&self, file: &str, text: &str) -> String {
        self.wait_for_file(file, |content| content.contains(text))
    }

    /// Waits for a file to exist and to have good content, which it returns.
    #[track_caller]
    pub fn wait_for_file(&self, file: &str, is_good: impl Fn(&str) -> bool) -> String {
        let look = || self.try_read(file);
        eventually(look, |content| content.as_deref().is_ok_and(&is_good)).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_until(&self, script: &str) -> String {
        eventually(|| self.run(script), |outcome| outcome.status == 0).ok()
    }

    pub fn on_internet(&self, script: &str) -> Outcome {
        self.run(&format!("nsenter --net=$TESTBED/internet.ns bash -euc {}", quote(script)))
    }

    /// A missing file fails the test, since it would satisfy any assertion that something is absent.
    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        self.try_read(file).unwrap_or_else(|error| panic!("{file}: {error}"))
    }

    fn try_read(&self, file: &str) -> std::io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.folder.join(file))?).into_owned())
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.join(file), content)
            .unwrap_or_else(|error| panic!("{file}: {error}"));
    }

    pub fn leave_running(mut self) {
        self.holder = None;
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let Some(mut holder) = self.holder.take() else { return };
        if std::thread::panicking() {
            logs::report(&self.folder);
        }
        kill(self.init);
        let _ = holder.wait();
    }
}

/// A power cut ends a world's holder too, and so leaves the world's files.
fn remove_abandoned_folders() {
    for entry in fs::read_dir(PARENT_FOLDER).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let maker = name.strip_prefix("paddock-test-").and_then(|rest| rest.split_once('-'));
        let maker = maker.and_then(|(pid, _)| pid.parse().ok());
        if maker.is_some_and(|pid| start_time_of(pid).is_err()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn only_child_of(pid: u32) -> Option<u32> {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?.trim().parse().ok()
}

/// Tells our PID 1 from whatever gets its pid later.
fn start_time_of(pid: u32) -> Result<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields: Vec<&str> = stat.split(' ').collect();
    ensure!(fields[2] != "Z", "the process has ended");
    Ok(fields[21].to_owned())
}

fn kill(pid: u32) {
    if let Some(pid) = rustix::process::Pid::from_raw(pid as i32) {
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
    }
}
