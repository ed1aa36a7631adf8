//! What auditd records. The rules are locked until the next boot.
//!
//! A rule's key tells the host what the call did and, after `@`, which of its arguments matter:
//! descriptors by position, and a mode after `m`. So the host needs no table of system calls, and
//! reads the log of an old agent as that agent meant it.

use std::{
    fmt::Write,
    fs,
    os::unix::fs::{DirBuilderExt, MetadataExt, chown},
    path::Path,
};

/// The login id of the agent and its tools, which are not audited. Every other process
/// has its user's id.
pub const UNAUDITED: u32 = u32::MAX - 1;
/// The file that lists a template's own sensitive paths, one to a line.
pub const SENSITIVE_PATHS: &str = "/etc/paddock/sensitive-paths";

const DEFAULT_SENSITIVE_PATHS: &str = "/etc/shadow /root/.ssh/ /home/agent/.ssh/ /home/agent/.aws/ \
    /home/agent/.netrc /home/agent/.git-credentials /workspace/.env";

/// Calls that succeeded, with their further conditions and their key. The first match wins.
#[rustfmt::skip]
const CALLS: &[(&str, &str, &str)] = &[
    ("execve,execveat", "", "exec"),
    // O_WRONLY, O_RDWR or O_CREAT.
    ("open", "-F a1&0x43", "open"),
    ("openat", "-F a2&0x43", "open@0"),
    ("creat", "", "open"),
    ("truncate", "", "write"),
    ("mkdir,mknod,link,symlink", "", "create"),
    ("mkdirat,mknodat", "", "create@0"),
    ("symlinkat", "", "create@1"),
    ("linkat", "", "create@2"),
    ("unlink,rmdir", "", "delete"),
    ("unlinkat", "", "delete@0"),
    ("rename", "", "rename"),
    ("renameat,renameat2", "", "rename@02"),
    ("chmod", "", "chmod@m1"),
    ("fchmod", "", "chmod@0m1"),
    // 452 is fchmodat2.
    ("fchmodat,452", "", "chmod@0m2"),
    ("chown,lchown", "", "chown"),
    ("fchown,fchownat", "", "chown@0"),
    // auditctl widens this rule to every call that writes, so the rule comes after the others.
    ("openat2", "-F perm=w", "open@0"),
    // These three make no events. They tell the host which folder a later call is relative to.
    ("open", "-F filetype=dir", "folder"),
    ("openat,openat2", "-F filetype=dir", "folder@0"),
    ("fcntl", "-F a1=0x406", "copy@0"),
    ("setuid,setreuid,setresuid", "-F a0=0", "become_root"),
    ("init_module,finit_module", "", "load_module"),
    ("delete_module", "", "unload_module"),
    ("mount", "", "mount"),
    ("move_mount", "", "mount@2"),
    ("umount2", "", "unmount"),
];

pub fn text() -> String {
    let mut rules =
        format!("-b 8192\n-a always,exclude -F msgtype=LOGIN\n-a never,exit -F auid={UNAUDITED}\n");
    for arch in ["b64", "b32"] {
        let start = format!("exit -F arch={arch} -S");
        let _ = writeln!(rules, "-a never,{start} open,openat,openat2 -F filetype=character");
        let _ = writeln!(rules, "-a never,{start} bind,ftruncate,fallocate");
        for (calls, condition, key) in CALLS {
            let _ = writeln!(rules, "-a always,{start} {calls} {condition} -F success=1 -k {key}");
        }
        // A `connect` that does not block reports failure, and then goes on to connect.
        for family in [libc::AF_INET, libc::AF_INET6] {
            let _ = writeln!(rules, "-a always,{start} connect -F saddr_fam={family} -k connect");
        }
    }
    // From here on a rule that is refused must not keep the rest from being locked.
    rules.push_str("-i\n");
    let from_template = fs::read_to_string(SENSITIVE_PATHS).unwrap_or_default();
    for path in DEFAULT_SENSITIVE_PATHS.split_whitespace().chain(from_template.split_whitespace()) {
        if let Some(watch) = watch_filter(path) {
            let _ =
                writeln!(rules, "-a always,exit -F arch=b64 -S open {watch} -F success=1 -k read");
            let _ = writeln!(
                rules,
                "-a always,exit -F arch=b64 -S openat,openat2 {watch} -F success=1 -k read@0"
            );
        }
    }
    rules + "-e 2\n"
}

/// The kernel can watch a file that does not exist yet, but not such a folder. So a missing folder is made.
fn watch_filter(path: &str) -> Option<String> {
    let parent = fs::metadata(Path::new(path).parent()?).ok()?;
    let Some(folder) = path.strip_suffix('/') else { return Some(format!("-F path={path}")) };
    if fs::DirBuilder::new().mode(0o700).create(folder).is_ok() {
        chown(folder, Some(parent.uid()), Some(parent.gid())).ok()?;
    }
    Path::new(folder).is_dir().then(|| format!("-F dir={folder}"))
}
