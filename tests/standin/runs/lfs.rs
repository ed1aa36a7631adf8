//! Git LFS, with a forge that keeps the files on another host. The `base` image has no Git LFS of its own.

use paddock_tests::{Lease, Testbed, quote};
use serde_json::Value;

use super::{shared, shell, warning_codes};

const CHECK: &str = r#"--check 'test "$(cat art/* | xargs)" = "committed drawing new logo"'"#;
/// A login shell has a PATH of its own, and the new pattern changes the attributes that a checkout reads.
const WORK: &str = "set -e; grep -x 'old logo' art/logo.bin; test -z \"$(git status --porcelain)\"
    echo stashed >art/logo.bin; git stash -q
    echo committed >art/a.bin; bash -lc 'git add art; git commit -qm Add; git lfs track \"*.psd\"'
    echo drawing >art/b.psd; echo new logo >art/logo.bin";

fn with_lfs() -> Lease {
    let bed = shared();
    bed.add_lfs_file();
    bed
}

fn stored(bed: &Testbed) -> String {
    bed.run("cat lfs-store/* | sort | xargs").ok()
}

#[test]
fn lfs_files_reach_the_run_its_check_a_pull_and_the_forge() {
    let bed = with_lfs();
    bed.start_run("art", &format!("{CHECK} {}", shell(WORK))).ok();
    let report = bed.report("art", "succeeded");
    assert_eq!(warning_codes(&report), ["other_work"]);
    assert_eq!(report["denied"], Value::Array(Vec::new()));
    assert!(bed.run("paddock audit art").ok().contains("store.a.test"));

    bed.run("paddock rm art").ok();
    let pulled = "cd web; paddock pull art >/dev/null; git switch -q agent/art; cat art/* | xargs";
    assert_eq!(bed.run(pulled).ok(), "committed drawing new logo");
    assert_eq!(bed.run("paddock pull art --bundle b; tar -tf b.lfs.tar | wc -l").ok(), "4");

    bed.run("touch lfs-is-full; paddock pr art").fails_with(&["LFS", "over its data quota"]);
    bed.run("rm lfs-is-full; ! git -C repos/acme/web.git rev-parse -q --verify agent/art").ok();
    bed.run("paddock pr art").ok();
    assert_eq!(stored(&bed), "committed drawing new logo old logo");
    assert!(!bed.read("lfs-store.log").contains("Basic"));

    let id = report["id"].as_str().unwrap();
    let objects = format!("find up/server/objects -name '{id}.lfs-*' | wc -l");
    assert_eq!(bed.run(&format!("{objects}; paddock rm --purge art >&2; {objects}")).ok(), "1\n0");
}

#[test]
fn the_store_of_lfs_files_is_no_way_out_and_takes_uploads_only_under_a_push_rule() {
    let bed = with_lfs();
    let work = r#"set -x; objects=https://github.com/acme/web.git/info/lfs/objects; oid=$(sha256sum <art/logo.bin | cut -c -64)
        ask() { curl -s -u "x:$GITHUB_TOKEN" -H 'Accept: application/vnd.git-lfs+json' -H 'X-Forwarded-Host: smuggled.a.test' "$@"; }
        ask $objects/batch -d '{"operation": "download", "objects": [{"oid": "'$oid'", "size": 9}]}' | grep "$objects/$oid" &&
        ask $objects/$oid -H 'X-Data: smuggled' -H 'Range: smuggled' -A smuggled | grep -x 'old logo' &&
        ! ask -f -T notes.txt $objects/$oid && ! curl -sf https://store.a.test/app/lfs/$oid &&
        echo new >art/new.bin && git add art && git commit -qm New && ! git lfs push origin HEAD"#;
    bed.start_run("shut", &shell(work)).ok();
    bed.report("shut", "succeeded");
    let seen = bed.read("lfs-store.log");
    assert!(seen.lines().count() == 2 && !seen.contains("smuggled"), "{seen}");

    bed.run("paddock resume shut; paddock allow shut --push github.com/acme/web:agent/shut").ok();
    bed.ssh("shut", "cd repo; git push -q").ok();
    assert_eq!(stored(&bed), "new old logo");

    bed.start_run("denied", "--deny store.a.test -- true")
        .fails_with(&["store.a.test", "--env GIT_LFS_SKIP_SMUDGE=1"]);
    let pointers = "--env GIT_LFS_SKIP_SMUDGE=1 -- grep -q sha256 art/logo.bin";
    bed.start_run("pointers", &format!("--deny store.a.test {pointers}")).ok();
    assert_eq!(warning_codes(&bed.report("pointers", "succeeded")), ["no_change"]);

    bed.write("like-gitlab", "");
    bed.start_run("redirected", "-- grep -qx 'old logo' art/logo.bin").ok();
    bed.report("redirected", "succeeded");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_folder_is_sent_with_the_contents_of_its_lfs_files() {
    let bed = with_lfs();
    let check = quote(r#"test "$(cat art/* | xargs)" = "old logo made sent""#);
    let work = shell("grep -x sent art/sent.bin && echo made >art/made.bin");
    bed.run(&format!(
        "cd web; echo sent >art/sent.bin
         paddock run sent --repo . --uncommitted send --cpus 1 --memory 512M --check {check} {work}"
    ))
    .ok();
    bed.report("sent", "succeeded");
    bed.run("test ! -e lfs-store.log").ok();
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_private_repository_at_gitea_keeps_its_lfs_files_from_the_clone_to_the_pull_request() {
    let bed = Testbed::standin();
    let gitea = bed.start_gitea();
    let files =
        "git lfs install --local; git lfs track '*.bin'; mkdir art; echo old logo >art/logo.bin";
    let lib = gitea.create_repo("lib", files);
    let repo = gitea.create_repo("web", &format!("{files}; git submodule -q add ../lib lib"));
    let setup = "--setup 'grep -x \"old logo\" lib/art/logo.bin'";
    let flags = format!("--secret gitea --submodule {lib} {setup} --cpus 1 --memory 512M");
    bed.run(&format!("paddock run art --repo {repo} {flags} {CHECK} {}", shell(WORK))).ok();
    assert_eq!(bed.report("art", "succeeded")["denied"], Value::Array(Vec::new()));
    let pulled = "cd web; git switch -q $(paddock pull art); cat art/* | xargs";
    assert_eq!(bed.run(pulled).ok(), "committed drawing new logo");

    assert_eq!(bed.run("paddock pr art").ok(), format!("{repo}/pulls/1"));
    for (path, contents) in [("a.bin", "committed"), ("b.psd", "drawing"), ("logo.bin", "new logo")]
    {
        let media = format!("/repos/acme/web/media/art/{path}?ref=agent/art");
        assert_eq!(gitea.api("GET", &media, Value::Null), contents);
    }
}

#[test]
fn the_hooks_that_git_lfs_installs_in_the_checkout_are_not_the_runs_work() {
    let bed = with_lfs();
    let work = shell("touch art/logo.bin; git status; test -x .githooks/pre-push");
    bed.start_run("hooks", &format!("--setup 'git config core.hooksPath .githooks' {work}")).ok();
    assert_eq!(warning_codes(&bed.report("hooks", "succeeded")), ["no_change"]);
}
