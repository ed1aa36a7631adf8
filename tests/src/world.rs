//! The namespaces that a test lives in.
//!
//! One process is PID 1 of a new PID, mount and network namespace. When it ends, the kernel ends
//! everything else in there and undoes every mount, so even a test that is killed leaves nothing
//! running. Only the world's own view of `/etc` and `~/.ssh` is changed.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{Outcome, eventually, internet, quote};

/// The address of the machine that is laptop, server and host.
pub const SITE: &str = "198.51.100.1";
const COMMAND_LIMIT_SECONDS: &str = "1500";

pub struct World {
    pub folder: PathBuf,
    /// `None` once the world has been left running.
    holder: Option<Child>,
    init: u32,
    variables: Vec<(String, String)>,
}

impl World {
    /// Unless `lasting`, the world ends with this process at the latest.
    pub fn create(name: &str, programs: &Path, lasting: bool) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "the testbed needs root. Run `make test`");
        let folder = Self::folder_of(name);
        Self::destroy(name)?;
        fs::create_dir_all(folder.join("ssh"))?;
        let mut holder = Command::new("unshare");
        holder.args(["--pid", "--net", "--mount-proc", "--fork", "--kill-child"]);
        // With SIGCHLD ignored, the kernel reaps orphans for it.
        holder.args(["env", "--ignore-signal=CHLD"]).args(if lasting {
            &["sleep", "infinity"][..]
        } else {
            &["cat"]
        });
        let holder = holder
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let children = format!("/proc/{0}/task/{0}/children", holder.id());
        let running = || {
            let init: u32 = fs::read_to_string(&children).ok()?.trim().parse().ok()?;
            let program = fs::read_to_string(format!("/proc/{init}/comm")).ok()?;
            (program != "unshare\n").then_some(init)
        };
        let init = eventually(running, Option::is_some).unwrap_or_default();
        fs::write(folder.join("init"), format!("{init} {}", start_time_of(init)?))?;

        let mut world = Self { folder, holder: Some(holder), init, variables: Vec::new() };
        let (path, folder) = (std::env::var("PATH")?, world.folder.display().to_string());
        world.set("PATH", &format!("{}:{path}:/usr/sbin:/sbin", programs.display()))?;
        world.set("HOME", "/root")?;
        world.set("XDG_CONFIG_HOME", &format!("{folder}/config"))?;
        world.set("PADDOCK_DIR", &format!("{folder}/up"))?;
        world.set("TESTBED", &folder)?;
        world.set("TESTBED_CERT", &format!("{folder}/origin.crt"))?;
        world.set("TESTBED_KEY", &format!("{folder}/origin.key"))?;
        internet::start(&world)?;
        Ok(world)
    }

    pub fn folder_of(name: &str) -> PathBuf {
        Path::new("/var/tmp").join(format!("paddock-{name}"))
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
                eventually(is_ours, |is_running| !is_running);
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
        // A child writes it: a fork in another thread would keep our descriptor open, and the
        // kernel does not run a file that is open for writing.
        let (draft, entry) = (self.folder.join("enter.draft"), self.folder.join("enter"));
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
        eventually(|| self.read(file), |content| content.contains(text))
    }

    #[track_caller]
    pub fn wait_until(&self, script: &str) -> String {
        eventually(|| self.run(script), |outcome| outcome.status == 0).ok()
    }

    pub fn on_internet(&self, script: &str) -> Outcome {
        self.run(&format!("nsenter --net=$TESTBED/internet.ns bash -euc {}", quote(script)))
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap_or_default()
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.join(file), content)
            .unwrap_or_else(|error| panic!("{file}: {error}"));
    }

    pub fn show_logs_if_failing(&self) {
        if std::thread::panicking() {
            eprintln!("{}", self.run("tail -n 40 up/logs/*.log").stdout);
        }
    }

    pub fn leave_running(mut self) {
        self.holder = None;
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let Some(mut holder) = self.holder.take() else { return };
        self.show_logs_if_failing();
        kill(self.init);
        let _ = holder.wait();
        let _ = fs::remove_dir_all(&self.folder);
    }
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
