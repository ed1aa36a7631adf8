//! What a system call did. The key of the call's rule names the action, and after `@` which
//! arguments are descriptors and, after `m`, a mode.
//!
//! The kernel logs a path as the process wrote it, and programs such as `rm -r` write paths
//! relative to an open folder. So the log also has the opening of folders, which is remembered
//! here.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
};

use paddock_protocol::{
    event::{Detail, Exec, File, FileOp, GuestProcess, Socket, System},
    text::{escape_bytes, is_plain},
};

use super::syscall::{Arguments, Fields, Name, Role, Syscall};

const AT_FDCWD: u32 = -100i32 as u32;
const MAX_PATH_BYTES: usize = 8192;
/// The limit for each of the two generations of descriptors.
const MAX_REMEMBERED_BYTES: usize = 128 * 1024;

#[derive(Default)]
pub struct Interpreter {
    /// Open files, by pid and descriptor. Closing is not logged, so the older half is forgotten as
    /// the newer fills.
    newer: HashMap<(u32, u32), Opened>,
    older: HashMap<(u32, u32), Opened>,
    newer_bytes: usize,
    /// sudo becomes root several times over.
    last_to_become_root: Option<u32>,
}

#[derive(Clone)]
struct Opened {
    inode: u64,
    path: Vec<u8>,
}

impl Interpreter {
    pub fn interpret(&mut self, mut call: Syscall) -> Option<Detail> {
        if let Some(arguments) = call.arguments.take() {
            return Some(Detail::Exec(exec(&call, &arguments)));
        }
        let key = match &call.key[..] {
            b"" => implied_key(&call)?,
            key => str::from_utf8(key).ok()?,
        };
        let (action, positions) = key.split_once('@').unwrap_or((key, ""));
        let (descriptors, mode) = positions.split_once('m').unwrap_or((positions, ""));
        let register = |positions: &str, nth| {
            call.registers.get(positions.chars().nth(nth)?.to_digit(4)? as usize).copied()
        };
        let path =
            |name: Option<&Name>, nth| Some(self.resolve(&call, name?, register(descriptors, nth)));
        let by = GuestProcess { pid: call.pid, uid: call.uid, exe: show(&call.exe) };
        let created = call.first(Role::Created);
        let existing = call.first(Role::Other);

        let (op, name) = match action {
            "open" | "create" if created.is_some() => (FileOp::Create, created),
            // A folder that is opened for writing is where a file without a name is made.
            "open" | "write" => (FileOp::Write, existing.filter(|name| !name.is_folder)),
            "read" => (FileOp::Read, existing),
            "delete" => (FileOp::Delete, call.first(Role::Deleted)),
            "rename" => (FileOp::Rename, call.first(Role::Deleted)),
            "chmod" => (FileOp::Chmod, existing),
            "chown" => (FileOp::Chown, existing),
            "folder" => {
                self.remember(&call, Opened { inode: existing?.inode, path: path(existing, 0)? });
                return None;
            }
            "copy" => {
                self.remember(&call, self.opened(call.pid, register(descriptors, 0)?)?.clone());
                return None;
            }
            "connect" => return socket(&call.object, by).map(Detail::Socket),
            "become_root" if self.last_to_become_root == Some(call.pid) => return None,
            "become_root" | "load_module" | "unload_module" | "mount" | "unmount" => {
                let target = path(call.names.iter().find(|name| !name.text.is_empty()), 0)
                    .or(Some(call.object.clone()))
                    .filter(|target| !target.is_empty());
                if action == "become_root" {
                    self.last_to_become_root = Some(call.pid);
                }
                return Some(Detail::System(System {
                    op: action.to_owned(),
                    target: target.as_deref().map(show),
                    by,
                }));
            }
            _ => return None,
        };
        let full = path(name, 0)?;
        let to = path(created.filter(|_| op == FileOp::Rename), 1);
        let mode = register(mode, 0).map(|mode| format!("{:o}", mode & 0o7777));
        let file = File { op, path: show(&full), to: to.as_deref().map(show), mode, by };
        if action == "open" {
            self.remember(&call, Opened { inode: name?.inode, path: full });
        }
        Some(Detail::File(file))
    }

    fn resolve(&self, call: &Syscall, name: &Name, descriptor: Option<u32>) -> Vec<u8> {
        let base = match descriptor {
            _ if name.text.starts_with(b"/") => &[][..],
            None | Some(AT_FDCWD) => &call.cwd,
            Some(descriptor) => {
                // The descriptor may since have been closed, and its number used again.
                let mut parents =
                    call.names.iter().filter(|name| name.role == Role::Parent).peekable();
                let is_checkable = parents.peek().is_some() && !name.text.contains(&b'/');
                let is_current = |opened: &&Opened| match name.text.is_empty() {
                    true => opened.inode == name.inode,
                    false => !is_checkable || parents.any(|parent| parent.inode == opened.inode),
                };
                self.opened(call.pid, descriptor)
                    .filter(is_current)
                    .map_or(&b"?"[..], |opened| &opened.path)
            }
        };
        join(base, &name.text)
    }

    fn opened(&self, pid: u32, descriptor: u32) -> Option<&Opened> {
        self.newer.get(&(pid, descriptor)).or_else(|| self.older.get(&(pid, descriptor)))
    }

    fn remember(&mut self, call: &Syscall, opened: Opened) {
        let cost = |opened: &Opened| opened.path.len() + 64;
        if self.newer_bytes > MAX_REMEMBERED_BYTES {
            self.older = std::mem::take(&mut self.newer);
            self.newer_bytes = 0;
        }
        self.newer_bytes += cost(&opened);
        self.newer_bytes -=
            self.newer.insert((call.pid, call.result), opened).as_ref().map_or(0, cost);
    }
}

/// No rule matches the opening of a credential file, which the guest's agent has the kernel log. An
/// opening for writing has its own rule, so an opening without a key is a read.
fn implied_key(call: &Syscall) -> Option<&'static str> {
    const X86_64: u32 = 0xc000_003e;
    const I386: u32 = 0x4000_0003;
    const OPENAT2: u32 = 437;
    match (call.arch, call.number) {
        _ if !call.has_succeeded => None,
        // open
        (X86_64, 2) | (I386, 5) => Some("read"),
        // openat
        (X86_64, 257) | (I386, 295) | (_, OPENAT2) => Some("read@0"),
        _ => None,
    }
}

/// Links are not followed, since only the guest could.
fn join(base: &[u8], name: &[u8]) -> Vec<u8> {
    let mut parts: Vec<&[u8]> = Vec::new();
    let (root, base) = base.strip_prefix(b"?").map_or((&b""[..], base), |rest| (b"?", rest));
    for part in base.split(|byte| *byte == b'/').chain(name.split(|byte| *byte == b'/')) {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    let mut path = [root, b"/", &parts.join(&b'/')].concat();
    path.truncate(MAX_PATH_BYTES);
    path
}

fn show(bytes: &[u8]) -> String {
    if is_plain(bytes) { String::from_utf8_lossy(bytes).into_owned() } else { escape_bytes(bytes) }
}

fn exec(call: &Syscall, arguments: &Arguments) -> Exec {
    let escaped = !arguments.kept.iter().chain([&call.exe, &call.cwd]).all(|text| is_plain(text));
    let show = |bytes: &Vec<u8>| if escaped { escape_bytes(bytes) } else { show(bytes) };
    Exec {
        argv: arguments.kept.iter().map(show).collect(),
        argc: arguments.count,
        exe: show(&call.exe),
        cwd: show(&call.cwd),
        uid: call.uid,
        euid: call.euid,
        pid: call.pid,
        ppid: call.ppid,
        truncated: arguments.truncated || arguments.kept.len() < arguments.count as usize,
        escaped,
    }
}

fn socket(sockaddr: &[u8], by: GuestProcess) -> Option<Socket> {
    let (&[family, 0, high, low], rest) = sockaddr.split_first_chunk()? else { return None };
    let address = match family {
        2 => IpAddr::from(*rest.first_chunk::<4>()?),
        10 => Ipv6Addr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    match u16::from_be_bytes([high, low]) {
        // C libraries connect to port 0 to ask for a route, which sends nothing.
        0 => None,
        port @ 53 => Some(Socket { destination: "resolver".to_owned(), port, by }),
        port => Some(Socket { destination: address.to_string(), port, by }),
    }
}

/// Says why a change to the audit system is a gap. Loading the rules at boot is no gap.
pub fn tampering<'a>(fields: impl Fields<'a>) -> Option<&'static str> {
    let mut is_removal = false;
    let mut has_failed = false;
    for field in fields {
        is_removal |= field == (b"op", b"remove_rule");
        has_failed |= field == (b"res", b"0");
    }
    match (has_failed, is_removal) {
        (true, _) => Some("something in the guest tried to change its audit rules"),
        (_, true) => Some("a sensitive folder was removed or moved, and is no longer watched"),
        _ => None,
    }
}
