//! Gives Java and Chromium the CAs just before they start.
//!
//! Either program can be unpacked anywhere and at any time, and neither has a variable that would do.
//! Chromium has none. Java announces `JAVA_TOOL_OPTIONS` on every start, and a keystore named there
//! hides what users add with keytool. So fanotify holds each `execve` until this thread has looked at
//! the program. The kernel is then told to skip that file, unless the file is Java or Chromium.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io::{BufRead, BufReader, Read, Seek, SeekFrom},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result};
use procfs::{FromRead, process::Syscall};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
};

use super::{
    authorities::Authorities,
    containers,
    stores::{Store, keystore, nss},
    system::NSS_DATABASE,
};
use crate::{account::Account, sys::fanotify::ExecGate, volumes};

/// Every build of Chromium has one of these files beside its program, Playwright's and Electron too.
const CHROMIUM_FILES: &[&str] = &["icudtl.dat", "headless_lib_data.pak"];
const MAX_VARIABLES: u64 = 4096;

/// Returns once launches are held. If the thread ends, the kernel lets them all go ahead.
pub fn start() -> Result<JoinHandle<()>> {
    let gate = ExecGate::open().context("cannot watch for Java and Chromium")?;
    let mounts = File::open("/proc/self/mountinfo")?;
    watch_disks(&gate);
    Ok(thread::spawn(move || {
        if let Err(error) = serve(&gate, &mounts) {
            eprintln!("Java and Chromium are no longer given the CAs: {error:#}");
        }
    }))
}

/// Runs again at each change of mounts, since systemd mounts `/tmp` after the agent has started.
fn watch_disks(gate: &ExecGate) {
    for folder in volumes::mount_points().chain(["/tmp".into()]) {
        if let Err(error) = File::open(&folder).and_then(|disk| gate.watch_filesystem_of(&disk))
            && folder.exists()
        {
            eprintln!("cannot watch {} for Java and Chromium: {error}", folder.display());
        }
    }
}

fn serve(gate: &ExecGate, mounts: &File) -> Result<()> {
    loop {
        let mut ready = [PollFd::new(gate, PollFlags::IN), PollFd::new(mounts, PollFlags::PRI)];
        retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[1].revents().is_empty() {
            watch_disks(gate);
        }
        while let Some((thread, program)) = gate.next()? {
            let process = PathBuf::from(format!("/proc/{thread}"));
            if path_in_guest(&process, &program).is_some_and(|path| !prepare(&process, &path)) {
                let _ = gate.ignore(&program);
            }
            // Allowing fails for a process that was killed while it waited.
            let _ = gate.allow(&program);
        }
    }
}

/// The program's path. `None` in a container or a chroot, whose files may be on their way
/// into an image.
fn path_in_guest(process: &Path, program: &File) -> Option<PathBuf> {
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let descriptor = PathBuf::from(format!("/proc/self/fd/{}", program.as_raw_fd()));
    let path = fs::read_link(&descriptor).ok()?;
    let is_in_guest = identity(&process.join("root")) == identity("/".as_ref());
    (is_in_guest && identity(&path) == identity(&descriptor)).then_some(path)
}

/// Returns whether the program is worth a look at its next launch too.
fn prepare(process: &Path, program: &Path) -> bool {
    let Some(folder) = program.parent() else { return false };
    let java_home = folder.parent().filter(|_| folder.ends_with("bin"));
    let keystores: BTreeSet<PathBuf> = keystore::IN_JAVA_HOME
        .iter()
        .filter_map(|keystore| java_home?.join(keystore).canonicalize().ok())
        .collect();
    let prepared = if !keystores.is_empty() {
        keystores.iter().try_for_each(|keystore| add(Store::Keystore, keystore))
    } else if CHROMIUM_FILES.iter().any(|file| folder.join(file).exists()) {
        prepare_chromium(process)
    } else if program == Path::new(containers::WRAPPER) {
        // runc's own instructions install runc over the wrapper. Engines ask for its version first.
        return containers::wrap_runtimes().is_err();
    } else {
        // Debian runs Java once during its installation, before there is a keystore.
        return program.ends_with("bin/java");
    };
    if let Err(error) = prepared {
        eprintln!("cannot give {} the CAs: {error:#}", program.display());
    }
    true
}

fn add(store: Store, path: &Path) -> Result<()> {
    store.add(path, &Authorities::installed()?).map(drop)
}

fn prepare_chromium(process: &Path) -> Result<()> {
    let user = fs::metadata(process)?;
    let home = match pending_home(process) {
        Some(home) => home,
        None => {
            Account::with_uid("/".as_ref(), user.uid()).context("the user has no home")?.home.into()
        }
    };
    // Under `sudo -E`, root must leave nothing in a user's home that the user cannot open.
    let owner = if user.uid() == 0 { fs::metadata(&home)? } else { user };
    let modules = nss::ensure_modules_file(&home, owner.uid(), owner.gid())?;
    add(Store::NssModules(NSS_DATABASE.into()), &modules.canonicalize()?)
}

/// The `HOME` that the program is about to get. Until `execve` returns, `environ` shows the caller's.
fn pending_home(process: &Path) -> Option<PathBuf> {
    let call = Syscall::from_file(process.join("syscall")).ok()?;
    let Syscall::Blocked { argument_registers: [_path, _argv, envp, ..], .. } = call else {
        return None;
    };
    let mut memory = File::open(process.join("mem")).ok()?;
    for index in 0..MAX_VARIABLES {
        let mut pointer = [0; 8];
        memory.read_exact_at(&mut pointer, envp.checked_add(8 * index)?).ok()?;
        memory.seek(SeekFrom::Start(u64::from_ne_bytes(pointer))).ok()?;
        // The null pointer that ends the list cannot be read.
        let variable = BufReader::new((&memory).take(4096)).split(0).next()?.ok()?;
        if let Some(home) = variable.strip_prefix(b"HOME=") {
            return Some(PathBuf::from(OsStr::from_bytes(home))).filter(|home| home.is_absolute());
        }
    }
    None
}
