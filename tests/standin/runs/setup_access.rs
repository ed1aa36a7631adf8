//! What a run may reach only until its agent starts.

use paddock_tests::{Testbed, quote};

/// Prints what the two destinations and the secret's destination answer.
const PROBE: &str = r#"for name in mirror keys; do
    curl -s -o /dev/null -w '%{http_code} ' -H "Authorization: ${KEY:-none}" https://$name.origin.test/app/$1
done; echo "$1 ${KEY:+with a key}""#;

#[test]
fn the_set_ups_access_ends_before_the_agent_and_its_secrets_never_meet_the_agents_changes() {
    let bed = Testbed::shared();
    bed.start_providers();
    bed.write("web/probe", PROBE);
    bed.run(
        "cd web; echo a >requirements.txt; git add .; git commit -qm Probe; git push -q ../repos/acme/web.git main
         echo real-key | paddock secret set key --to keys.origin.test --env KEY",
    )
    .ok();
    let stream = "[ -z \"${KEY:-}\" ] || { setsid -f sh -c 'curl -sN https://mirror.origin.test/app/events; echo cut=$?' >~/stream 2>&1
                  until grep -q data ~/stream; do sleep 0.1; done; }";
    let setup = quote(&format!("sh probe setup\n{stream}"));
    let agent = quote(
        "sh probe agent; until grep cut= ~/stream; do sleep 0.1; done; echo b >requirements.txt",
    );
    let install = quote("curl -sSf -o /dev/null https://mirror.origin.test/app/install");
    let access = "--setup-allow mirror.origin.test --setup-secret key";
    bed.start_run(
        "night",
        &format!(
            "{access} --install {install} --setup {setup} --check 'sh probe check' -- sh -c {agent}"
        ),
    )
    .ok();
    bed.report("night", "succeeded");
    let probes = bed.run("paddock logs night | grep -E '^[0-9]{3} '").ok();
    let expected = [
        "200 200 setup with a key",
        "403 403 agent",
        "200 403 setup",
        "403 403 check",
        "403 403 check",
    ];
    assert_eq!(Vec::from_iter(probes.lines().map(str::trim)), expected);
    assert_eq!(bed.read("seen.log").matches("real-key").count(), 1);
    assert_eq!(bed.count_actions("night", "session.end_setup"), 1);

    bed.start_run("closed", &format!("--install {install} -- true"))
        .fails_with(&["`--setup-allow`"]);
    let needs_key =
        "--setup-secret key --setup 'test $KEY' --check true -- sh -c 'echo c >requirements.txt'";
    bed.start_run("keyless", needs_key).ok();
    assert!(
        bed.report("keyless", "needs_review")["reason"].to_string().contains("no `--setup-secret`")
    );

    bed.start_run("typo", "--setup-secret absent -- true").fails_with(&["no secret absent"]);
}
