//! Scripts as processes in a guest. Arguments are passed as such, and never become part of a script.

#[cfg(test)]
mod tests;

use paddock_protocol::guest::{Command, Process};

/// Every guest has the toolbox, and so these programs, whatever its image holds.
const BUSYBOX: &str = "/run/paddock/toolbox/usr/bin/busybox";
const TOOLBOX_BASH: &str = r#"libraries=$(echo /run/paddock/toolbox/usr/lib/*-linux-gnu)
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" /run/paddock/toolbox/usr/bin/bash "$@""#;
const STRICT: &str = concat!(
    include_str!("strict/pipes.sh"),
    include_str!("strict/statements.sh"),
    include_str!("strict/main.sh"),
);

fn process<'a>(words: impl IntoIterator<Item = &'a str>) -> Process {
    Process {
        command: Command::Argv(words.into_iter().map(String::from).collect()),
        ..Process::default()
    }
}

/// A script of Paddock's own, for a POSIX shell.
pub fn script(text: &str, arguments: &[&str]) -> Process {
    process(["sh", "-c", text, "paddock-run"].into_iter().chain(arguments.iter().copied()))
}

/// A script of Paddock's own that needs no program of the image. The script has BusyBox as `$0`.
pub fn busybox_script(text: &str, arguments: &[&str]) -> Process {
    process([BUSYBOX, "sh", "-c", text, BUSYBOX].into_iter().chain(arguments.iter().copied()))
}

/// A script of Paddock's own for bash.
pub fn bash_script(text: &str, arguments: &[&str]) -> Process {
    let bash = format!("unset BASH_ENV LD_PRELOAD\n{TOOLBOX_BASH}");
    let words = [BUSYBOX, "sh", "-c", &bash, "paddock-run", "-c", text, "paddock-run"];
    process(words.into_iter().chain(arguments.iter().copied()))
}

/// A script of Paddock's own for bash, run as root in a mount namespace that `prelude` sets up. The
/// prelude is given `scratch`, and then the command to run.
pub fn as_root_in_namespace(
    prelude: &str,
    scratch: &str,
    text: &str,
    arguments: &[&str],
) -> Process {
    let namespace =
        [BUSYBOX, "unshare", "--mount", BUSYBOX, "sh", "-c", prelude, "paddock-run", scratch];
    // The agent may have put programs of its own earlier on the path.
    let bash = format!("unset BASH_ENV LD_PRELOAD; PATH=/usr/bin:/bin:$PATH\n{TOOLBOX_BASH}");
    let bash = [BUSYBOX, "sh", "-c", &bash, "paddock-run", "-c", text, "paddock-run"];
    let words = namespace.into_iter().chain(bash).chain(arguments.iter().copied());
    Process { user: Some("root".to_owned()), cwd: Some("/".to_owned()), ..process(words) }
}

/// A user's script, which fails if any of its commands does.
pub fn strict(text: &str) -> Process {
    bash(&strict_options(text), text)
}

fn strict_options(text: &str) -> [&'static str; 4] {
    // `$BASH_SOURCE` is empty here. A script that finds `$0` different takes itself for a library, and
    // runs nothing.
    let name = if text.contains("BASH_SOURCE") { "" } else { "bash" };
    // The user's script starts on line 1, so errors give that script's own line numbers.
    ["-c", r#"eval "$1"; eval "$__script""#, name, STRICT]
}

/// Fails if a user's script has a syntax error, and runs none of the script.
pub fn syntax_check(text: &str) -> Process {
    bash(&["-n", "-O", "extglob", "-c"], text)
}

fn bash(options: &[&str], text: &str) -> Process {
    let bash = format!(
        r#"if bash -c '[ "$BASH_VERSINFO" -ge 5 ]' 2>/dev/null; then exec bash "$@"; fi; {TOOLBOX_BASH}"#
    );
    let text = text.replace("\r\n", "\n");
    process([&[BUSYBOX, "sh", "-c", &bash, "paddock-run"], options, &[&text]].concat())
}
