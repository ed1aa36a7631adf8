//! A process gets what sshd and PAM would give it, by every way in.

use paddock_tests::{Testbed, eventually, quote};

/// Each takes a script for `sh`, and prints that script's output.
const WAYS_IN: [&str; 5] = [
    r#"ssh s@gateway "sh -c ${1@Q}""#,
    r#"ssh -qtt s@gateway "sh -c ${1@Q}""#,
    r#"echo "sh -c ${1@Q} >/tmp/said 2>&1; exit" | ssh -qtt s@gateway >/dev/null; ssh s@gateway cat /tmp/said"#,
    r#"paddock exec s -- sh -c "$1""#,
    r#"paddock attach s $(paddock exec s --background -- sh -c "$1")"#,
];

#[track_caller]
fn assert_prints_by_every_way_in(bed: &Testbed, script: &str, expected: &str) {
    for way in WAYS_IN {
        let printed = bed.run(&format!("set -- {}; {{ {way}; }} 2>&1", quote(script))).ok();
        assert_eq!(printed.replace('\r', "").trim(), expected, "{way}");
    }
}

fn wait_until_no_sleep_is_left(bed: &Testbed) {
    eventually(|| bed.ssh("s", "pgrep -ax sleep").stdout, String::is_empty);
}

#[test]
fn streams_limits_and_variables_are_the_same_by_every_way_in() {
    let bed = Testbed::shared();
    bed.create_session("s", "--env PATH=/opt/own:/usr/bin:/bin --env BOTH=session");
    let settings = r#"printf 'export ADDED="a b"\r\nBOTH=file\n' | sudo tee -a /etc/environment
        echo '@agent - stack 4096' | sudo tee /etc/security/limits.d/own.conf"#;
    bed.ssh("s", settings).ok();
    assert_prints_by_every_way_in(
        &bed,
        "echo x >/dev/stderr && true >>/dev/stdout </dev/stdin",
        "x",
    );

    let facts = r#"echo "$ADDED" $BOTH ${PATH%%:*} $(stat -c '%U %a' $XDG_RUNTIME_DIR) $(ulimit -s) \
        $(ulimit -n) $(sudo sh -c 'ulimit -n') $(sudo su - agent -c 'ulimit -n')"#;
    let files = bed.ssh("s", "ulimit -Hn").ok().parse::<u64>().unwrap().min(65_536);
    let expected = format!("a b session /opt/own agent 700 4096 {files} {files} {files}");
    assert_prints_by_every_way_in(&bed, facts, &expected);
}

#[test]
fn each_step_of_a_run_writes_to_dev_stderr_and_a_server_outlives_the_set_up() {
    let bed = Testbed::shared();
    bed.start_providers();
    let say = |step| format!("echo {step}$((6 * 7)) >/dev/stderr");
    let setup = quote(&format!("{}; sleep 600 & echo $! >/tmp/server", say("setup")));
    let agent =
        quote(&format!("{} && kill -0 $(cat /tmp/server) && echo new >notes.txt", say("agent")));
    bed.start_run(
        "r",
        &format!("--setup {setup} --check {} -- sh -c {agent}", quote(&say("check"))),
    )
    .ok();
    bed.report("r", "succeeded");
    let log = bed.run("paddock logs r").ok();
    assert!(["setup42", "agent42", "check42"].iter().all(|said| log.contains(said)), "{log}");
}

#[test]
fn any_terminal_and_locale_work_even_in_an_image_that_has_none() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let probe = "perl -e 1; bash -c 'x=é; echo ${#x}'
        echo $TERM $(tput colors) $COLORTERM $(locale charmap) $LC_TERMINAL; [ $SSH_TTY = $(tty) ]";
    let log_in = |variables: &str| {
        let login = bed.run(&format!("env {variables} ssh -qtt s@gateway {}", quote(probe)));
        login.ok().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let laptop =
        "TERM=xterm-ghostty COLORTERM=24bit LANG=de_DE.UTF-8 LC_ALL=fr_FR.UTF-8 LC_TERMINAL=own";
    let working = "1 xterm-256color 256 24bit UTF-8 own";
    assert_eq!(log_in(laptop), working);
    let kept = "ssh -o SetEnv=LC_TIME=en_US.UTF-8 s@gateway printenv LC_TIME
        paddock exec s --env LANG=de_DE.UTF-8 -- printenv LANG";
    assert_eq!(bed.run(kept).ok(), "en_US.UTF-8\nde_DE.UTF-8");

    bed.ssh("s", "sudo rm -rf /usr/lib/locale /usr/share/terminfo /lib/terminfo").ok();
    assert_eq!(log_in(laptop), working);
    assert_eq!(log_in("-u COLORTERM TERM=screen LC_CTYPE=UTF-8"), "1 screen 8 UTF-8");
}

#[test]
fn a_terminal_has_its_size_in_pixels() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let on_terminal = "import fcntl, os, struct, subprocess, sys, termios
_, terminal = os.openpty()
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack('4H', 30, 100, 800, 600))
subprocess.run(sys.argv[1:], stdin=terminal, check=True)";
    let size = "import fcntl, struct, termios
print(*struct.unpack('4H', fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))))";
    bed.write("on_terminal.py", on_terminal);
    bed.write("size.py", size);
    bed.run("scp size.py s@gateway:").ok();
    for client in ["ssh -qt s@gateway", "paddock exec --tty s --"] {
        let printed = bed.run(&format!("python3 on_terminal.py {client} python3 size.py")).ok();
        assert_eq!(printed.trim(), "30 100 800 600", "{client}");
    }
}

#[test]
fn exec_returns_while_a_daemon_goes_on_and_loses_no_late_output() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let daemon = "(until [ -e go ]; do sleep 0.1; done; echo late && touch alive) & echo started";
    assert_eq!(
        bed.run(&format!("paddock exec s --timeout 2s -- sh -c '{daemon}'")).ok(),
        "started"
    );
    bed.ssh("s", "touch go; until [ -e alive ]; do sleep 0.1; done").ok();
    let filtered = "paddock exec s -- bash -c 'exec > >(cat | cat); head -c 3M /dev/zero'";
    assert_eq!(bed.run(&format!("{filtered} | (sleep 3; wc -c)")).ok(), (3 << 20).to_string());
}

#[test]
fn a_command_whose_output_ssh_has_closed_gets_sigpipe_and_keeps_its_status() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    // OpenSSH closes the whole channel by itself once its input has ended too.
    let script = r#"mkfifo open; exec <>open; set +e
        ssh s@gateway 'yes; [ $? = 141 ] && exit 7' | head -n 1; echo "ssh: $?"
        ssh -fNM -S master s@gateway >/dev/null 2>&1
        for n in 1 2; do ssh -S master s@gateway true; ssh -S master s@gateway yes $n | head -n 1; done
        ssh -qtt s@gateway yes | head -c 1; ssh -q -S master -O exit s@gateway"#;
    assert_eq!(bed.run(&format!("exec 2>&1; {script}")).ok(), "y\nssh: 7\n1\n2\ny");
}

#[test]
fn a_timeout_and_a_kill_end_the_whole_tree_and_nothing_else() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.ssh("s", "nohup tail -f /dev/null >/dev/null 2>&1 &").ok();
    bed.write(
        "tree",
        "setsid sleep 601 & sudo env -i setsid -f sleep 602 >/dev/null 2>&1; timeout 600 sleep 603; true",
    );
    bed.run("scp tree s@gateway:").ok();
    assert_eq!(bed.run("paddock exec s --timeout 2s -- sh tree").status, 124);
    wait_until_no_sleep_is_left(&bed);
    for flags in ["", "--signal TERM", "--signal KILL"] {
        let job = bed.run("paddock exec s --background -- sh tree").ok();
        bed.wait_until("ssh s@gateway pgrep -cx sleep | grep 3");
        bed.run(&format!("paddock kill s {job} {flags}")).ok();
        wait_until_no_sleep_is_left(&bed);
    }
    let ended = "paddock exec s -b --name ended -- sh -c 'setsid -f sleep 604 >/dev/null 2>&1'";
    bed.run(&format!("{ended}; paddock attach s ended; paddock kill s ended")).ok();
    wait_until_no_sleep_is_left(&bed);
    bed.ssh("s", "pgrep -x tail").ok();
}

#[test]
fn a_tilde_is_the_home_folder_and_other_paths_start_in_the_workspace() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let copies = r#"echo hi >f
        scp f 's@gateway:~/by-scp'; scp -O f 's@gateway:~/by-old-scp'; scp f 's@gateway:~agent/by-name'
        scp f 's@gateway:~'; rsync f 's@gateway:~/by-rsync'; paddock cp f 's:~/by-cp'
        scp 's@gateway:~/by-cp' back; cmp f back; scp f s@gateway:relative; paddock cp f 's:./~/plain'"#;
    bed.run(copies).ok();
    let upload = "/v1/sessions/s/files/content?path=~/by-api";
    assert_eq!(bed.api("$PADDOCK_TOKEN", "PUT", upload, "--data-binary @f").0, 204);
    assert_eq!(
        bed.ssh("s", "echo $(ls ~) : $(LC_ALL=C ls) : $(ls ./~)").ok(),
        "by-api by-cp by-name by-old-scp by-rsync by-scp f : relative ~ : plain"
    );
    assert_eq!(bed.run("paddock exec s --user root --cwd '~' -- pwd").ok(), "/root");
}

#[test]
fn a_sessions_name_blocks_no_account_and_a_reverse_forward_answers_on_both_loopbacks() {
    let bed = Testbed::shared();
    bed.create_session("redis", "--reverse-forwarding");
    bed.ssh("redis", "sudo useradd --system redis").ok();
    let fetch = "curl -sSfo /dev/null 127.0.0.1:9000 && curl -sSfo /dev/null [::1]:9000";
    bed.run(&format!("ssh -R 9000:www.origin.test:80 redis@gateway '{fetch}'")).ok();
    let everywhere = fetch.replace("9000", "9001");
    bed.run(&format!("ssh -R '*:9001:www.origin.test:80' redis@gateway '{everywhere}'")).ok();
}

#[test]
fn a_silent_client_is_kept_and_a_vanished_one_is_dropped() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.signal("server", "KILL");
    bed.run(
        "sed 's/^ssh_timeout_seconds.*/ssh_timeout_seconds = 2/' up/run/server.toml >quick.toml",
    )
    .ok();
    bed.background("server", "paddock serve --config quick.toml");
    bed.wait_until("ssh s@gateway true");
    bed.write("libssh2.py", include_str!("libssh2.py"));
    assert_eq!(bed.run("python3 libssh2.py s 6").ok(), "8388608 b's\\n'");

    bed.log_in("idle", "s@gateway");
    bed.log_in("busy", "s@gateway");
    bed.type_into("busy", "while sleep 0.2; do echo $((6 * 7)); done", "42");
    let unplug = "chain in { type filter hook input priority 0; tcp dport 2222 drop; }";
    bed.run(&format!("nft 'table inet unplugged {{ {unplug}; }}'")).ok();
    let states = || bed.run("paddock ps s | awk 'NR > 1 { print $3 }' | xargs").ok();
    eventually(states, |states| states == "running running");
}
