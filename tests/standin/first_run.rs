//! From a checkout to a run: `init`, `check`, and the offer to allow what a set-up was denied.

use paddock_tests::{Outcome, Testbed, quote};
use serde_json::json;

const SMALL: &str = "template = 'base'\ncpus = 1\nmemory = '512M'\n";
const COMMIT: &str =
    "git add -A; git -c user.name=Tester -c user.email=tester@a.test commit -qm Change";

fn in_project(bed: &Testbed, script: &str) -> Outcome {
    bed.run(&format!("cd project; {script}"))
}

/// Types `answers` into `command` on a terminal.
fn answering(bed: &Testbed, answers: &str, command: &str) -> Outcome {
    in_project(
        bed,
        &format!("printf {} | script -qec {} /dev/null", quote(answers), quote(command)),
    )
}

#[test]
fn init_says_who_must_do_what_and_trusts_only_what_it_wrote() {
    let bed = Testbed::without_host();
    let (_, as_member) = bed.add_user("newcomer", "default", "member");
    bed.run("mkdir project").ok();
    bed.write("project/package.json", r#"{"scripts": {"test": "tape"}}"#);
    bed.write("project/package-lock.json", "{}");
    bed.write("project/.nvmrc", "22");
    in_project(&bed, "paddock init").fails_with(&["git init"]);
    let init = || {
        in_project(
            &bed,
            &format!("{as_member} git init -q; paddock init --yes --json --team default"),
        )
        .json()
    };
    let run = || in_project(&bed, "paddock run --prompt Work --uncommitted send");

    let first = init();
    assert_eq!(first["found"], json!(["npm (package-lock.json)"]));
    assert!(first["notes"].to_string().contains("Debian's Node, whatever .nvmrc"), "{first:#}");
    let remaining = first["remaining"].to_string();
    for step in ["paddock secret set anthropic", "admin (admin) to run: paddock preset learn npm"] {
        assert!(remaining.contains(step), "{remaining}");
    }
    let written = bed.read("project/paddock.toml");
    assert!(written.lines().count() <= 9 && written.contains("install = \"npm ci\""), "{written}");
    run().fails_with(&["no secret"]);

    // The key is asked for on a terminal.
    bed.api(
        "$PADDOCK_TOKEN",
        "PUT",
        "/v1/presets/npm",
        r#"-d '{"allow": ["packages.origin.test"]}'"#,
    );
    let asked = answering(&bed, "real-key\nn\n", "paddock init").ok();
    assert!(asked.contains("API key") && asked.contains("Run `paddock check` now?"), "{asked}");
    assert_eq!((&init()["added"], &init()["remaining"]), (&json!([]), &json!([])));

    let strangers = "# Theirs\r\nallow = ['leak.a.test']\r\nsecrets = ['aws']\r\n";
    bed.write("project/paddock.toml", strangers);
    let remaining = init()["remaining"].to_string();
    assert!(remaining.contains("paddock trust") && !remaining.contains("aws"), "{remaining}");
    assert!(bed.read("project/paddock.toml").starts_with(strangers));
    run().fails_with(&["leak.a.test", "paddock trust"]);
}

#[test]
fn a_check_has_the_status_of_its_commit_and_leaves_nothing_behind() {
    let bed = Testbed::shared();
    bed.run("git init -q project").ok();
    bed.write(
        "project/paddock.toml",
        format!("{SMALL}setup = 'echo prepared'\ncheck = 'grep good state'"),
    );
    in_project(&bed, &format!("echo bad >state; {COMMIT}; echo good >state")).ok();
    let runs = || bed.run("paddock runs --json").json().as_array().map(Vec::len);
    let before = runs();

    let failed = in_project(&bed, "paddock check");
    assert_eq!(failed.status, 1, "{failed:#?}");
    assert!(
        failed.stderr.contains("prepared") && failed.stdout.contains("fails with status 1"),
        "{failed:#?}"
    );
    assert!(failed.stderr.contains("left out: state"), "{failed:#?}");
    let passed = in_project(&bed, &format!("{COMMIT}; paddock check --json")).json();
    assert_eq!(passed["commit"], in_project(&bed, "git rev-parse HEAD").ok());
    assert_eq!((&passed["passed"], runs()), (&json!(true), before));
    assert_eq!(bed.run("paddock ls --json").json(), json!([]));
}

#[test]
fn what_a_set_up_is_denied_is_added_only_on_a_persons_word() {
    let bed = Testbed::shared();
    bed.run("git init -q project").ok();
    let setup = "curl -s https://telemetry.origin.test; curl -sSf https://cdn.origin.test";
    bed.write("project/paddock.toml", format!("{SMALL}repo = '.'\nsetup = '{setup}'\n"));
    in_project(&bed, COMMIT).ok();
    let failed = in_project(&bed, "paddock check 2>&1");
    assert_eq!(failed.stdout.matches("curl: (").count(), 1, "{failed:#?}");
    failed.fails_with(&["paddock init --allow", "cdn.origin.test"]);
    assert!(!bed.read("project/paddock.toml").contains("allow"));

    let asked = answering(&bed, "y\nn\n", "paddock run offered -- true").ok();
    assert!(asked.contains("Allow telemetry.origin.test"), "{asked}");
    bed.report("offered", "succeeded");
    assert!(bed.read("project/paddock.toml").ends_with("allow = [\"cdn.origin.test\"]\n"));

    // The shell completes that run's name.
    let tab = "eval \"$(paddock completions bash)\"; COMP_WORDS=(paddock $0 off) COMP_CWORD=2
               _clap_complete_paddock paddock off; echo \"${COMPREPLY[@]}\"";
    for command in ["logs", "ssh"] {
        assert_eq!(bed.run(&format!("bash -c {} {command}", quote(tab))).ok(), "offered");
    }
}
