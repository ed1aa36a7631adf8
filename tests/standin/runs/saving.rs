//! A run's work is not lost. The save script's own tests have every state of a repository.

use paddock_tests::{Testbed, eventually};
use serde_json::json;

use super::{AWAIT_GO, shared, shell, testbed, warning_codes};

const COMMIT: &str = "echo committed >notes.txt; git commit -qam Edit";

fn pulled(bed: &Testbed, run: &str, branch_and_path: &str) -> String {
    bed.run(&format!("cd web; paddock pull {run} >/dev/null; git show agent/{branch_and_path}"))
        .ok()
}

#[test]
fn a_result_in_doubt_lists_its_candidates_and_pull_brings_them_all() {
    let bed = shared();
    let work = format!(
        "git checkout -qb other; echo theirs >notes.txt; git commit -qam Other; git checkout -q -; {COMMIT}"
    );
    bed.start_run("torn", &shell(&work)).ok();
    let report = bed.report("torn", "needs_review");
    assert!(
        report["reason"].as_str().unwrap().contains("agent/torn, agent/torn.saved/branch-other")
    );
    assert_eq!(pulled(&bed, "torn", "torn:notes.txt"), "committed");
    assert_eq!(pulled(&bed, "torn", "torn.saved/branch-other:notes.txt"), "theirs");
}

#[test]
fn work_is_saved_from_a_full_disk_at_no_cost_to_it_and_while_a_file_keeps_changing() {
    let bed = shared();
    let work = format!(
        "{COMMIT}; echo new >new.txt; head -c 20M /dev/urandom >busy
         while :; do dd if=/dev/urandom of=busy bs=1M count=20 conv=notrunc status=none; done &
         fallocate -l 9G ~/filler; cat /dev/zero >>~/filler; touch /dev/shm/start; {AWAIT_GO}; kill $!
         test -z \"$(find .git -newer /dev/shm/start)\""
    );
    bed.start_run("full", &format!("--allow www.origin.test --save-every 1s {}", shell(&work)))
        .ok();
    bed.wait_until("ssh full@gateway test -e /dev/shm/start");
    let saved_at = || bed.run("paddock report full --json").json()["saved_at"].clone();
    for _ in 0..2 {
        let before = saved_at();
        eventually(saved_at, |now| *now != before);
    }
    bed.write("www/go", "");
    assert_eq!(bed.report("full", "succeeded")["diffstat"]["files"], 3);
    assert_eq!(pulled(&bed, "full", "full:new.txt"), "new");
}

#[test]
fn a_helper_saves_what_the_sessions_own_vm_cannot() {
    let bed = shared();
    let work = format!(
        "git worktree add -q ~/tree; cd ~/tree; {COMMIT}; sudo rm /usr/bin/git /run/paddock/bin/git; {AWAIT_GO}"
    );
    bed.start_run("broken", &format!("--allow www.origin.test --save-every 1s {}", shell(&work)))
        .ok();
    bed.wait_until("paddock report broken | grep 'warning: Work may be only .* git'");
    bed.write("www/go", "");
    assert!(warning_codes(&bed.report("broken", "succeeded")).is_empty());
    assert_eq!(pulled(&bed, "broken", "broken:notes.txt"), "committed");

    bed.start_run("stopped", &shell(&format!("{COMMIT}; echo on; sleep 999"))).ok();
    bed.wait_until("paddock logs stopped | grep -x on");
    bed.run("paddock stop stopped").ok();
    assert_eq!(bed.report("stopped", "interrupted")["diffstat"]["files"], 1);
    assert_eq!(bed.state("stopped"), "stopped");
}

#[test]
fn a_save_that_holds_less_does_not_displace_the_one_before() {
    let bed = shared();
    let work = format!("{COMMIT}; {AWAIT_GO}; rm -rf .git; echo later >notes.txt");
    bed.start_run("razed", &format!("--allow www.origin.test --save-every 1s {}", shell(&work)))
        .ok();
    bed.wait_until("cd web; paddock pull razed && git log agent/razed | grep Edit");
    bed.write("www/go", "");
    assert_eq!(warning_codes(&bed.report("razed", "succeeded")), ["history_lost", "earlier_work"]);
    assert!(bed.run("paddock rm razed; paddock diff razed").ok().contains("-old\n+later"));
    assert_eq!(pulled(&bed, "razed", "razed.saved/earlier:notes.txt"), "committed");
}

#[test]
fn only_force_deletes_work_that_is_not_saved() {
    let bed = shared();
    bed.start_run(
        "moved",
        &format!("--ttl 1h {}", shell(&format!("{COMMIT}; mv ../repo ~; echo on; sleep 999"))),
    )
    .ok();
    bed.wait_until("paddock logs moved | grep -x on");
    bed.run("paddock rm moved").fails_with(&["is cancelled, but", "no folder", "--force"]);
    bed.run("paddock rm moved").fails_with(&["is kept", "--force"]);
    bed.run("paddock diff moved").fails_with(&["could not be saved"]);
    assert_eq!(warning_codes(&bed.report("moved", "cancelled")), ["unsaved_work"]);

    bed.sql("update session_timers set expires_at = now() from sessions where id = session_id and name = 'moved' and goal <> 'deleted'");
    bed.wait_for_state("moved", "stopped");
    bed.run("paddock start moved; ssh moved@gateway mv '~/repo' /workspace; paddock rm moved").ok();
    assert!(bed.run("paddock diff moved").ok().contains("+committed"));
}

#[test]
fn what_a_person_does_in_an_ended_run_is_saved_and_checked_and_the_set_ups_files_are_not_pushed() {
    let bed = testbed();
    let flags = "--setup 'echo TOKEN >.npmrc' --check 'test -e .npmrc && ! grep broken notes.txt'";
    bed.start_run(
        "hand",
        &format!("{flags} {}", shell("git stash -qu; git stash apply -q; echo new >notes.txt; git add -A; git commit -qm All")),
    )
    .ok();
    let first = bed.report("hand", "succeeded");
    assert_eq!(first["setup_files"], json!([".npmrc"]));

    bed.ssh("hand", "cd repo; echo broken >notes.txt; git commit -qam 'By hand'").ok();
    bed.run("paddock pr hand").ok();
    let second = bed.report("hand", "failed");
    assert!(second["reason"].as_str().unwrap().contains("someone changed its work afterwards"));
    let pushed =
        bed.run("git -C repos/acme/web.git log --format='%H %s' --name-only main..agent/hand").ok();
    assert!(
        pushed.starts_with(&format!("{} By hand", second["head_commit"].as_str().unwrap())),
        "{pushed}"
    );
    assert!(!pushed.contains(".npmrc") && bed.read("calls.log").contains("[failed]"), "{pushed}");

    bed.run("! git -C repos/acme/web.git cat-file --batch-all-objects --batch | grep -aq TOKEN")
        .ok();

    bed.ssh("hand", "echo mended >repo/notes.txt").ok();
    assert!(bed.run("paddock diff hand 2>&1").ok().contains("awake since its last save"));
    let diff = bed.run("paddock rm hand; paddock diff hand 2>&1").ok();
    assert!(diff.contains("+mended") && !diff.contains("awake"), "{diff}");
    assert_eq!(bed.report("hand", "succeeded")["ended_at"], first["ended_at"]);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_run_waits_for_a_full_object_store_and_says_so() {
    let bed = testbed();
    let work = shell(&format!("head -c 1M /dev/urandom >large; {AWAIT_GO}"));
    bed.run("mount -t tmpfs -o size=64k small up/server/objects").ok();
    for name in ["patient", "cancelled"] {
        bed.start_run(name, &format!("--allow www.origin.test {work}")).ok();
    }
    bed.write("www/go", "");
    for name in ["patient", "cancelled"] {
        bed.wait_until(&format!("paddock report {name} | grep 'why.*object store'"));
    }
    bed.wait_until("(paddock doctor --no-vm || true) | grep 'runs: run .*No space left'");
    assert!(bed.run("paddock cancel cancelled").ok().contains("only on the session's disk"));
    bed.run("paddock rm cancelled").fails_with(&["object store", "--force"]);

    bed.run("mount -o remount,size=64m up/server/objects").ok();
    bed.report("patient", "succeeded");
    assert_eq!(bed.count_actions("patient", "session.stop"), 0);
    assert!(bed.run("paddock rm cancelled; paddock diff cancelled").ok().contains("large"));
}
