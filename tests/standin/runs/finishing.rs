//! Attempts, instructions, artifacts, receipts and schedules, through the CLI.

use paddock_tests::{Testbed, quote};
use serde_json::json;

use super::{AWAIT_GO, shared, shell, warning_codes};

/// Each attempt adds a line, and the check wants three.
const WORK: &str = r#"echo "$PADDOCK_ATTEMPT: $(tail -n 1 "${PADDOCK_CHECK_OUTPUT-/dev/null}")" >>tries
    mkdir -p 'shots/a b'; echo shots >.gitignore; echo "try $PADDOCK_ATTEMPT" >'shots/a b/é.png'
    ln -sf /etc/passwd shots/link.png; truncate -s 65M shots/film.png"#;
const CHECK: &str =
    r#"mkdir coverage; cp tries coverage; echo "has $(wc -l <tries)"; test $(wc -l <tries) = 3"#;

#[test]
fn a_run_tries_until_its_check_passes_and_leaves_artifacts_and_a_receipt_that_cosign_accepts() {
    let bed = shared();
    bed.start_run("tries", "--attempts 0 --check true -- true").fails_with(&["from 1 to 50"]);
    let flags =
        format!("--attempts 5 --artifact '*.png' --artifact coverage --check {}", quote(CHECK));
    bed.start_run("tries", &format!("{flags} {}", shell(WORK))).ok();
    let report = bed.report("tries", "succeeded");
    assert_eq!(
        (&report["attempt"], warning_codes(&report)),
        (&json!(3), vec!["artifacts_missing"])
    );
    let opening = bed.run("paddock report").ok();
    assert!(
        opening.starts_with("Ready to review:\n") && opening.contains("Next: paddock pr tries"),
        "{opening}"
    );

    bed.run("paddock rm tries").ok();
    assert_eq!(
        bed.run("paddock artifacts tries out").ok(),
        "out/coverage/tries\nout/shots/a b/é.png"
    );
    assert_eq!(
        bed.run("cat out/coverage/tries out/shots/*/*").ok(),
        "1: \n2: has 1\n3: has 2\ntry 3"
    );

    // The pull request's own commands, as a reviewer would paste them.
    bed.run("paddock pr tries").ok();
    let body =
        bed.run("grep '\"POST\".*/pulls' calls.log | tail -n 1").json()["body"]["body"].take();
    let blocks =
        body.as_str().unwrap().split("```sh\n").skip(1).filter_map(|it| it.split("```").next());
    let commands = blocks.collect::<String>();
    let cosign = Testbed::programs().with_file_name("cosign/bin");
    let with_cosign = |script: &str| bed.run(&format!("PATH={}:$PATH\n{script}", cosign.display()));
    let verified = with_cosign(&commands);
    assert!(verified.stderr.contains("Verified OK"), "{verified:#?}");
    assert!(verified.ok().contains(report["head_commit"].as_str().unwrap()));
    let by_cosign = commands.lines().last().unwrap();
    let of_patch = format!("{} work.patch", by_cosign.split(" --digestAlg").next().unwrap());
    with_cosign(&format!("paddock diff tries >work.patch; {of_patch}")).ok();
    with_cosign(&format!("echo >>work.patch; {of_patch}")).fails_with(&["no matching subject"]);
    bed.run(&format!("paddock verify receipt.json --commit {}", report["base_commit"]))
        .fails_with(&["is for the commit"]);
    bed.run("PADDOCK_URL=https://127.0.0.1:1 paddock verify receipt.json --key audit.pem").ok();
    bed.run(r#"sed 's/"payload":"eyJf/"payload":"eyJg/' receipt.json >forged.json; paddock verify forged.json"#)
        .fails_with(&["does not verify"]);
}

#[test]
fn an_agent_at_work_shows_its_diff_takes_an_instruction_and_can_ask_what_is_left() {
    let bed = shared();
    let agent = r#"curl -sSf https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" \
        -d '{"model": "claude-opus-5-5", "max_tokens": 100}' >/dev/null; read -r line; eval "$line""#;
    let command = json!(["sh", "-c", agent]);
    bed.write(
        "obey.toml",
        format!("secret = 'anthropic'\ncommand = {command}\nresume = {command}"),
    );
    bed.run("paddock profile set obey obey.toml").ok();
    let task = format!("echo new >notes.txt; echo draft >untracked; {AWAIT_GO}");
    let flags = "--agent obey --budget 2 --timeout 1h --allow www.origin.test";
    bed.start_run("told", &format!("{flags} --prompt {}", quote(&task))).ok();
    bed.wait_until(
        "cd web; paddock diff told >../so-far; grep +draft ../so-far; git apply --check ../so-far",
    );

    bed.run("paddock tell told 'curl -sS http://self.paddock.internal/ >left.json'").ok();
    let report = bed.report("told", "succeeded");
    assert!(report["attempt"] == 1 && report["diffstat"]["files"] == 3, "{report:#}");
    assert!(!report["denied"].to_string().contains("paddock.internal"), "{report:#}");
    let left = bed.run("cd web; paddock pull told >&2; git show agent/told:left.json").json();
    assert!((3000..3600).contains(&left["seconds_left"].as_i64().unwrap()), "{left}");
    assert_eq!((&left["budget_usd"], &left["spent_usd"]), (&json!(2.0), &report["cost_usd"]));
    assert_eq!(bed.count_actions("told", "run.tell"), 1);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_schedule_keeps_the_options_that_were_trusted_and_its_run_can_be_repeated() {
    let bed = super::testbed();
    bed.write(
        "web/paddock.toml",
        "repo = '.'\npr = true\ncheck = 'test -e new'\ncpus = 1\nmemory = '512M'",
    );
    let set = |flags: &str| {
        bed.run(&format!("cd web; paddock schedule set nightly {flags} -- touch new"))
    };
    set("--cron '0 22 * * *'").fails_with(&["paddock trust"]);
    bed.run("cd web; paddock trust").ok();
    set("--cron '0 0 30 2 *'").fails_with(&["never fires"]);
    set("--cron '0 22 * * *' --tz Mars").fails_with(&["not a time zone"]);
    set("--cron '* * * * *' --tz Europe/Berlin --until 07:00").ok();
    bed.write("web/paddock.toml", "check = 'false'");
    bed.wait_until("paddock runs | grep nightly-1");
    bed.run("paddock schedule ls | grep nightly-; paddock schedule show nightly | grep 07:00; paddock schedule rm nightly").ok();
    let report = bed.report("nightly-1", "succeeded");
    assert!(
        report["pull_request"].is_string()
            && report["deadline"].as_str().unwrap().ends_with(":00:00Z"),
        "{report:#}"
    );
    assert_eq!(bed.run("paddock rerun nightly-1").ok(), "nightly-1-rerun-1");
    assert_ne!(
        bed.report("nightly-1-rerun-1", "succeeded")["pull_request"],
        report["pull_request"]
    );
}
