//! Scripts as processes in a guest. Arguments are passed as such, and never become part of a script.

use paddock_protocol::guest::{Command, Process};

/// Every guest has the toolbox, and so these, whatever its image holds.
const BUSYBOX: &str = "/run/paddock/toolbox/usr/bin/busybox";
const TOOLBOX_BASH: &str = r#"libraries=$(echo /run/paddock/toolbox/usr/lib/*-linux-gnu)
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" /run/paddock/toolbox/usr/bin/bash "$@""#;
const STRICT: &str = include_str!("strict.sh");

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
    bash(&["-c", STRICT, "bash"], text)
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

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[track_caller]
    fn expect(passes: bool, scripts: &[&str]) {
        for script in scripts {
            let done =
                Command::new("bash").args(["-c", super::STRICT, "bash", script]).output().unwrap();
            let complaint = String::from_utf8_lossy(&done.stderr);
            assert_eq!(done.status.success(), passes, "{script}\n{complaint}");
        }
    }

    #[test]
    fn a_command_that_fails_fails_the_script_wherever_it_stands() {
        expect(
            false,
            &[
                "false\ntrue",
                "false; true",
                "false && true\ntrue",
                "! true\ntrue",
                "cat <<END\na\nEND\n\n# Next\nfalse && true\n(true)",
                "false | cat",
                "false | cat | cat >/dev/null 2>&1",
                "false | cat; exit 0",
                "false | cat && echo done",
                "false | cat || exit 1",
                "false | while read -r line; do :; done",
                "(cd / && false | cat)",
                "output=$(false | cat)",
                "tests() { false | cat; }\ntests\ntrue",
                "for i in 1 2; do\n false | cat\ndone",
                "trap 'echo bye' EXIT\nfalse | cat",
                "false | cat || true\nfalse | tee\ntrue",
                "false && echo ok; echo done",
                "tests() {\n false && echo ok\n echo done\n}\ntests",
                "tests() { false; }\ntests && echo ok; echo done",
                "for code in 1 0; do sh -c \"exit $code\" && echo ok; done",
                "for word in a b; do ! echo a | grep -q $word; done",
                "if true; then\n cd /missing && true\n echo\nfi",
                "if",
            ],
        );
    }

    #[test]
    fn what_fails_in_a_plain_shell_still_fails() {
        let tests = "sh -c 'echo FAILED; false'";
        expect(
            false,
            &[
                &format!("! {tests} | grep -q FAILED"),
                &format!("! ({tests} | grep -q FAILED)"),
                &format!("if {tests} | grep -q FAILED; then exit 1; fi"),
                &format!("{tests} | grep -q FAILED && exit 1 || true"),
                "! yes FAILED | grep -q FAILED",
                "test -z \"$(false | cat; echo FAILED)\"",
                "set +e\nfalse | cat\nexit ${PIPESTATUS[0]}",
                "[ -f /missing ] && true",
            ],
        );
    }

    #[test]
    fn ordinary_idioms_pass() {
        expect(
            true,
            &[
                "yes | head -1 && true",
                "! echo ok | grep -q FAILED",
                "echo ok | grep -q FAILED && exit 1\ntrue",
                "[ -f /missing ] && . /missing\ntrue",
                "test \"$(grep x /dev/null | wc -l)\" = 0",
                "false | cat || true\necho a | cat | cat\nfor i in 1; do echo; done",
                "(false | cat) || true; { false | cat; } || :",
                "tests() { false | cat; }\ntests || echo ignored",
                "count=$(false | cat || true)",
                "set +e\nfalse | cat\nfalse\ntest $? = 1",
                "false ||\n true\nif false; then\n echo\nelse\n echo\nfi\necho",
                "eval 'false ||\ntrue'\necho\necho",
                "for code in 1 0; do sh -c \"exit $code\" && break; done",
                "for code in 1 0; do sh -c \"exit $code\" && { echo ok; break; }; done",
                "for name in /missing /; do [ -d $name ] && echo $name; done",
                "false && ready=yes; false && echo ok || echo no; true",
                "probe() { false && true; echo; }\nif probe; then echo; fi; probe || true",
                "if false && true; then exit 1; else echo; fi; while ! true; do :; done",
                "{ false && true; echo; } || true",
                "! false; (false) || echo no",
                "set -uo pipefail\ntrue | cat\ntest $# = 0",
                "[[ abc =~ (b) ]]\ntest ${BASH_REMATCH[1]} = b; : word; test $_ = word",
            ],
        );
    }
}
