//! A person who has nothing but OpenSSH.

use paddock_tests::Testbed;
use serde_json::json;

#[test]
fn openssh_alone_manages_sessions_and_runs() {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.run(
        "ssh-keygen -q -t ed25519 -N '' -f own_key; paddock key host >own_hosts
         paddock user create dev --team default; paddock key add own_key.pub --user dev",
    )
    .ok();
    let port = bed.run("ssh -G gateway | sed -n 's/^port //p'").ok();
    let address = bed.run("ssh -G gateway | sed -n 's/^hostname //p'").ok();
    bed.write(
        "own_config",
        format!("Hostname {address}\nPort {port}\nIdentityFile own_key\nUserKnownHostsFile own_hosts\nBatchMode yes\n"),
    );
    let console = |command: &str| bed.run(&format!("ssh -F own_config paddock@gateway {command}"));

    console("create s --cpus 1 --memory 512M --label a=1").ok();
    assert_eq!(console("allow s a.test --json").json()["policy"]["allow"], json!(["a.test"]));
    console("quarantine add s").ok();
    console("allow s b.test").fails_with(&["quarantine"]);
    bed.event("s", json!({"action": "request.refused", "actor": "dev"}));
    console("quarantine rm s").ok();
    console("pause s").ok();
    assert_eq!(console("ls --label a=1 --state paused --json").json()[0]["owner"], "dev");
    console("rm s").ok();
    console("show none").fails_with(&["none"]);
    assert_eq!(console("frobnicate").status, 2);

    console(
        "run r --repo github.com/acme/web --memory 512M -- sh -c \"'echo said; echo new >file'\"",
    )
    .ok();
    console("wait r").ok();
    for (command, words) in
        [("runs", "succeeded"), ("report r", "file"), ("logs r", "said"), ("diff r", "+new")]
    {
        let printed = console(command).ok();
        assert!(printed.contains(words), "{command}: {printed}");
    }
    bed.event("r", json!({"kind": "api", "actor": "dev", "address": "127.0.0.1"}));

    let count_sessions = || bed.sql("select count(*) from sessions");
    let before = count_sessions();
    for copy in ["scp -F own_config", "scp -O -F own_config", "rsync -e 'ssh -F own_config'"] {
        bed.run(&format!("{copy} own_hosts new@gateway:")).fails_with(&["new"]);
    }
    assert_eq!(count_sessions(), before);

    bed.run("paddock server-key rotate ssh").ok();
    console("ls").fails_with(&["Host key verification failed"]);
    bed.run("paddock key host >own_hosts; paddock ssh-config; ssh paddock@gateway ls").ok();
    console("ls").ok();
    bed.run("paddock user suspend dev").ok();
    assert_eq!(console("ls").status, 255);
    bed.wait_until("paddock audit --kind ssh --verdict denied | grep suspended");
}
