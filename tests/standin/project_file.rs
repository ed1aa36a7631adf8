//! What a cloned repository can have `paddock run` do.

use paddock_tests::Testbed;
use serde_json::json;

#[test]
fn a_project_file_grants_only_what_was_trusted_and_only_to_its_own_repository() {
    let bed = Testbed::shared();
    bed.start_providers();
    let in_web = |script: &str| bed.run(&format!("cd web; {script}"));
    let start = |name: &str, flags: &str| {
        in_web(&format!(
            "paddock run {name} --cpus 1 --memory 512M --uncommitted leave {flags} -- true"
        ))
    };
    let granted = |name: &str| bed.run(&format!("paddock show {name} --json")).ok();
    let keys = "repo = '.'\nsecrets = ['openai']\npolicy = 'p.toml'\ndeny = ['no.a.test']\n";
    bed.write("web/paddock.toml", keys);
    bed.write("web/p.toml", "allow = ['yes.a.test']");

    start("untrusted", "").fails_with(&["openai", "yes.a.test", "paddock trust"]);
    let trusted = bed.run("paddock trust web --json").json();
    assert_eq!(trusted["grants"]["secrets"], json!(["openai"]));
    bed.write("web/paddock.toml", format!("{keys}setup = 'true'"));
    start("own", "").ok();
    assert!(granted("own").contains("openai") && granted("own").contains("yes.a.test"));

    bed.run("git clone -q web other").ok();
    start("other", "--repo ../other").ok();
    let other = granted("other");
    assert!(!other.contains("openai") && !other.contains("yes.a.test"), "{other}");
    assert!(other.contains("no.a.test"), "{other}");

    bed.write("web/p.toml", "mode = 'observe'");
    start("changed", "").fails_with(&["has changed", "observe"]);
    let answer = |word: &str| {
        in_web(&format!("echo {word} | script -qec 'paddock run --budget 0 -- true' /dev/null"))
    };
    answer("n").fails_with(&["Trust these keys?", "nothing was started"]);
    // The server's refusal shows that the request was sent.
    answer("y").fails_with(&["a budget goes from"]);
    start("accepted", "--budget 0").fails_with(&["a budget goes from"]);
    in_web("paddock trust --revoke").ok();
    start("revoked", "").fails_with(&["not trusted yet"]);
    for name in ["own", "other"] {
        bed.report(name, "succeeded");
    }
}

#[test]
fn nothing_but_the_repository_that_was_named_is_sent() {
    let bed = Testbed::shared();
    bed.run("git init -q web; git init -q private; mkdir web/sdk; echo key >private/key").ok();
    bed.run("cd web; ln -s ../private/key task.md; ln -s ../private lib").ok();
    let top = bed.run("realpath web").ok();
    for (script, words) in [
        ("paddock run --repo ./sdk -- true", ["inside the repository", &top]),
        ("cd sdk; paddock run --repo . -- true", ["inside the repository", &top]),
        ("paddock run --repo lib -- true", ["link out of the checkout", "private"]),
        ("paddock run --repo . --prompt-file task.md -- cat", ["link out of", "private/key"]),
        ("echo \"repo = '../private'\" >paddock.toml; paddock trust", ["outside", "private"]),
        ("paddock run -- true", ["outside the checkout", "private"]),
    ] {
        bed.run(&format!("cd web; {script}")).fails_with(&words);
    }
}
