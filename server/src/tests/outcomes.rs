//! What a run comes to, for each thing that can happen in its guests.

use paddock_protocol::{
    guest::Exit,
    host_link::{Desired, Goal},
    run::Cutoff,
};
use serde_json::{Value, json};

use super::harness::{
    HOUR, MINUTE, Paddock, Script, assert_includes, assert_says, eventually, text,
};

const FAILS: Exit = Exit::Code(1);

pub fn warning_codes(run: &Value) -> Vec<String> {
    run["warnings"].as_array().unwrap().iter().map(|warning| text(&warning["code"])).collect()
}

/// Carries a run with a set-up and a check to its end, which must be `outcome`, and returns its report.
async fn report_of(script: Script, outcome: &str) -> Value {
    let paddock = Paddock::start().await;
    paddock.script("night", script);
    paddock.admin.start_run("night", json!({"setup": "install", "check": "test"})).await.ok();
    paddock.admin.report("night", outcome).await
}

#[tokio::test]
async fn a_run_is_checked_apart_and_its_work_outlives_its_session() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    let edited = &["app.sh", ".github/workflows/ci.yml"];
    let script =
        Script { edited, agent_output: "mended\n", check_on_base: FAILS, ..Script::default() };
    paddock.script("night", script);
    admin
        .start_run("night", json!({"check": "test", "session": {"secrets": ["anthropic"]}}))
        .await
        .ok();
    let report = admin.report("night", "succeeded").await;
    let expected = json!({
        "reason": "the command finished, and the check passed",
        "check": {"passed": true, "output": "checking"},
        "baseline": {"passed": false},
        "diffstat": {"files": 2, "insertions": 4, "deletions": 2},
        "risky_files": [{"path": ".github/workflows/ci.yml", "runs_later": "CI file"}],
    });
    assert_includes(&report, expected);
    assert_says(&admin.get("/v1/runs/night/log").await.ok()["text"], "mended");

    let helpers = async || paddock.host().intents().split_off(1);
    let are_gone = |helpers: &Vec<_>| helpers.iter().all(|it: &Desired| it.goal == Goal::Deleted);
    let helpers = eventually(helpers, are_gone).await;
    assert!(
        helpers.len() >= 2 && helpers.iter().all(|it| it.spec.secrets.is_empty()),
        "{helpers:#?}"
    );
    admin.remove("night").await.ok();
    assert_says(&admin.get("/v1/runs/night/diff").await.ok(), "app.sh");
    assert_says(&admin.get("/v1/runs/night/bundle").await.ok(), &text(&report["head_commit"]));
}

#[tokio::test]
async fn an_ended_runs_session_has_no_egress_until_it_is_resumed() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.start_run("night", json!({"session": {"allow": ["a.test"]}})).await.ok();
    assert_says(&admin.report("night", "succeeded").await["reason"], "there was no check");
    assert_eq!(admin.state("night").await, "paused");
    let allowed = || json!(paddock.host().intent("night").spec.policy.allow);
    admin.post("/v1/sessions/night/exec", json!({"argv": ["true"]})).await.ok();
    assert_eq!(allowed(), json!([]));
    admin.change("night", "resume").await.ok();
    eventually(async || allowed().to_string(), |rules| rules.contains("a.test")).await;
}

#[tokio::test]
async fn a_claim_of_success_counts_for_nothing_against_the_check() {
    let script = Script { agent_output: "All tests pass\n", check: FAILS, ..Script::default() };
    let report = report_of(script, "failed").await;
    assert_says(&report["reason"], "the check failed");
    assert_includes(&report, json!({"check": {"passed": false, "exit_code": 1}, "warnings": []}));
}

#[tokio::test]
async fn an_agent_that_fails_is_not_redeemed_by_its_check() {
    let script = Script { agent_status: Some(3), agent_output: "no luck\n", ..Script::default() };
    let report = report_of(script, "failed").await;
    assert_eq!(report["reason"], "the command ended with status 3\nno luck");
    assert_includes(&report, json!({"check": {"passed": true}, "diffstat": {"files": 1}}));
}

#[tokio::test]
async fn a_check_that_runs_out_of_time_has_not_passed() {
    let report = report_of(Script { check: Exit::TimedOut, ..Script::default() }, "failed").await;
    assert_says(&report["reason"], "the check took more than 3600 s");
    assert_includes(&report["check"], json!({"passed": false, "exit_code": null}));
}

#[tokio::test]
async fn a_check_that_passes_only_with_the_agents_tests_needs_review() {
    let script =
        Script { deleted: &["tests/app.sh"], check_with_base_tests: FAILS, ..Script::default() };
    let report = report_of(script, "needs_review").await;
    assert_says(&report["reason"], "the check passes only with the agent's tests");
    assert_eq!(warning_codes(&report), ["tests_removed", "protected_changed"]);
}

#[tokio::test]
async fn changed_tests_are_no_obstacle_if_the_bases_pass_too() {
    let report =
        report_of(Script { edited: &["tests/app.sh"], ..Script::default() }, "succeeded").await;
    assert_eq!(report["check_with_base_tests"]["passed"], true);
}

#[tokio::test]
async fn tests_that_the_task_is_meant_to_change_are_not_put_back() {
    let paddock = Paddock::start().await;
    let script =
        Script { edited: &["tests/app.sh"], check_with_base_tests: FAILS, ..Script::default() };
    paddock.script("night", script);
    paddock.admin.start_run("night", json!({"check": "test", "unprotect": ["tests/*"]})).await.ok();
    let report = paddock.admin.report("night", "succeeded").await;
    assert_eq!(report["check_with_base_tests"], Value::Null);
}

#[tokio::test]
async fn a_run_that_changes_nothing_is_judged_by_the_base_commit() {
    let report =
        report_of(Script { edited: &[], check_on_base: FAILS, ..Script::default() }, "failed")
            .await;
    assert_eq!(warning_codes(&report), ["baseline_failed", "no_change"]);
    assert_eq!(report["head_commit"], Value::Null);
}

#[tokio::test]
async fn a_new_dependency_that_fails_the_set_up_needs_review() {
    let script =
        Script { edited: &["requirements.txt"], second_setup_status: 1, ..Script::default() };
    assert_says(&report_of(script, "needs_review").await["reason"], "the set-up fails with those");
}

#[tokio::test]
async fn a_result_in_doubt_needs_review() {
    let doubts: [(&[&str], &str); 3] = [
        (&["unfinished rebase"], "it left a rebase unfinished"),
        (&["candidate other"], "it is not plain which commit is the result"),
        (&["unsaved large.bin"], "large.bin could not be saved"),
    ];
    for (save_notes, words) in doubts {
        let report = report_of(Script { save_notes, ..Script::default() }, "needs_review").await;
        assert_says(&report["reason"], words);
    }
}

#[tokio::test]
async fn a_helper_saves_what_the_sessions_own_vm_cannot() {
    let script = Script { save_error: Some("out of memory"), ..Script::default() };
    let report = report_of(script, "succeeded").await;
    assert_includes(&report, json!({"save_error": null, "diffstat": {"files": 1}}));
}

#[tokio::test]
async fn work_that_cannot_be_saved_fails_the_run_and_only_force_deletes_it() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let error = Some("the disk is damaged");
    paddock.script("night", Script { save_error: error, rescue_error: error, ..Script::default() });
    admin.start_run("night", json!({"check": "test"})).await.ok();
    let report = admin.report("night", "failed").await;
    assert_says(&report["reason"], "its work could not be saved: the disk is damaged");
    assert_eq!(warning_codes(&report), ["unsaved_work"]);
    admin.remove("night").await.refused("busy", "paddock rm --force night");
    admin.delete("/v1/sessions/night?force=true").await.ok();
}

#[tokio::test]
async fn a_failure_before_the_agent_starts_leaves_no_session() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let fail_with = async |script: Script, words: &str| {
        paddock.script("night", script);
        admin.start_run("night", json!({"setup": "install"})).await.ok();
        assert_says(&admin.report("night", "failed").await["reason"], words);
        admin.until_session("night", "deleted").await;
        let again = admin.post("/v1/runs/night/continue", json!({})).await;
        again.refused("not_continuable", "before it was set up");
    };
    fail_with(Script { clone_status: 128, ..Script::default() }, "the clone ended with status 128")
        .await;
    fail_with(Script { setup_status: 22, ..Script::default() }, "set-up ended with status 22")
        .await;
    paddock.host().fail_snapshots(Some("the store is full"));
    fail_with(Script::default(), "the store is full").await;
}

#[tokio::test]
async fn a_run_that_reaches_its_deadline_has_timed_out_and_keeps_its_work() {
    let paddock = Paddock::start().await;
    paddock.start_endless_run(&paddock.admin, "night", json!({})).await;
    paddock.advance(8 * HOUR - MINUTE).await;
    assert_eq!(paddock.admin.run("night").await["state"], "running");
    paddock.advance(MINUTE).await;
    let run = paddock.tick_until_run("night", "ended").await;
    assert_includes(&run, json!({"outcome": "timed_out", "diffstat": {"files": 1}}));
}

#[tokio::test]
async fn a_run_that_its_host_finds_stalled_says_for_how_long() {
    let paddock = Paddock::start().await;
    paddock
        .start_endless_run(&paddock.admin, "night", json!({"limits": {"stall_seconds": 90}}))
        .await;
    assert_eq!(paddock.host().intent("night").spec.run.unwrap().stall_seconds, Some(90));
    paddock.host().cut_off("night", Cutoff::Stalled);
    assert_says(&paddock.admin.report("night", "stalled").await["reason"], "for 90 s");
}

#[tokio::test]
async fn a_cancelled_run_is_saved_unchecked_and_can_be_continued() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let go_on = async || admin.post("/v1/runs/night/continue", json!({})).await;
    paddock.start_endless_run(admin, "night", json!({"check": "test"})).await;
    go_on().await.refused("not_continuable", "has not ended");
    admin.cancel("night").await;
    let report = admin.report("night", "cancelled").await;
    assert_includes(&report, json!({"diffstat": {"files": 1}, "check": {"exit_code": null}}));

    paddock.script("night", Script { edited: &["app.sh", "more.sh"], ..Script::default() });
    go_on().await.ok();
    let report = admin.report("night", "succeeded").await;
    assert_includes(
        &report,
        json!({"attempt": 2, "diffstat": {"files": 2}, "check": {"passed": true}}),
    );
}

#[tokio::test]
async fn a_run_whose_session_is_stopped_is_interrupted_and_saved_from_its_disk() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.start_endless_run(admin, "night", json!({})).await;
    admin.change("night", "stop").await.ok();
    assert_eq!(admin.report("night", "interrupted").await["diffstat"]["files"], 1);
    assert_eq!(admin.state("night").await, "stopped");
}

#[tokio::test]
async fn work_is_saved_as_it_goes() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.start_endless_run(admin, "night", json!({})).await;
    admin.get("/v1/runs/night/bundle").await.refused("no_work", "has saved no work yet");
    paddock.advance(5 * MINUTE).await;
    let run =
        paddock.tick_until(async || admin.run("night").await, |it| it["saved_at"].is_string());
    assert_eq!(run.await["state"], "running");
    admin.get("/v1/runs/night/bundle").await.ok();
}

#[tokio::test]
async fn a_bundle_that_the_object_store_has_lost_is_said_to_be_missing() {
    let paddock = Paddock::start().await;
    paddock.admin.start_run("night", json!({})).await.ok();
    paddock.admin.report("night", "succeeded").await;
    std::fs::remove_dir_all(paddock.config.state_dir.join("objects/v1/runs")).unwrap();
    let answer = paddock.admin.get("/v1/runs/night/bundle").await;
    answer.refused("no_work", "missing from the object store");
}

#[tokio::test]
async fn a_diff_that_the_object_store_has_lost_is_said_to_be_missing() {
    let paddock = Paddock::start().await;
    paddock.admin.start_run("night", json!({})).await.ok();
    paddock.admin.report("night", "succeeded").await;
    std::fs::remove_dir_all(paddock.config.state_dir.join("objects/v1/runs")).unwrap();
    let answer = paddock.admin.get("/v1/runs/night/diff").await;
    answer.refused("no_work", "missing from the object store");
}
