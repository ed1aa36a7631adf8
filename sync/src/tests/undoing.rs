//! Taking syncs back.

use super::Bench;

#[test]
fn syncs_are_undone_one_by_one_and_the_next_sync_does_not_redo_them() {
    let bench = Bench::new("echo 1 >a; mkdir d; echo 1 >d/b; chmod +x d/b; ln -s a l; echo 1 >f");
    let mut states = Vec::new();
    for damage in ["echo 2 >a; rm -r d; echo 2 >d; rm l", "echo 3 >a; rm f; mkdir f; echo 3 >f/new"]
    {
        states.push(bench.describe("laptop"));
        bench.guest(damage);
        bench.sync();
        bench.sync();
    }
    while let Some(state) = states.pop() {
        let saved_in = bench.undo().unwrap().saved_in.unwrap();
        assert_eq!(bench.describe("laptop"), state);
        assert_eq!(bench.run(saved_in.to_str().unwrap(), "cat a"), bench.guest("cat a"));
        bench.sync();
        assert_eq!(bench.describe("laptop"), state);
        bench.assert_in_step();
    }
    assert!(bench.undo().is_none());
}

#[test]
fn newer_edits_stay_and_the_old_version_goes_beside_them() {
    let bench = Bench::new("echo 1 >a; echo 1 >b; echo 1 >c");
    bench.guest("echo 2 >a; rm b; echo 2 >new");
    bench.sync();
    bench.laptop("echo mine | tee a b new");
    assert_eq!(bench.undo().unwrap().edited.len(), 3);
    assert_eq!(bench.laptop("cat a b new {a,b}.before-sync-*"), "mine\nmine\nmine\n1\n1");
}

#[test]
fn a_sync_that_was_killed_before_it_moved_the_base_is_undone_for_good() {
    let bench = Bench::new("echo 1 >a");
    bench.run(".", "cp records/state.json before");
    bench.guest("echo 2 >a");
    bench.sync();
    bench.run(".", "cp before records/state.json");
    bench.undo().unwrap();
    bench.sync();
    assert_eq!(bench.guest("cat *"), "1");
}

#[test]
fn only_age_expires_what_was_kept() {
    let bench = Bench::new("echo 1 >a");
    for version in 2..5 {
        bench.guest(&format!("echo {version} >a"));
        bench.sync();
    }
    bench.run("records", "touch -d '31 days ago' history/0.json");
    bench.sync();
    assert_eq!(bench.run("records", "cat kept/* | sort"), "2\n3");
}
