//! Honest changes, in both directions.

use std::{fs, io};

use super::{Bench, tap};
use crate::laptop::{Answers, Moved, Report};

const START: &str = r"mkdir -p src/deep old; echo a >a; echo b >b; echo c >src/deep/c; echo o >old/o
    echo f >was-file; mkdir was-folder; echo i >was-folder/i; echo run >run; ln -s a link";
const CHANGES: &str = r#"echo more >>a; rm b; mv old new; chmod +x run; ln -sfn src/deep link
    rm was-file; mkdir was-file; echo 1 >was-file/in; rm -r was-folder; echo 2 >was-folder
    printf 'x\r\ny\r\n' >crlf; printf '\0\377\r\n' >binary; : >empty; head -c 300000 /dev/urandom >large
    for name in -rf ' a b ' $'new\nline' $'\xff' 'é"*\' 'a:b'; do echo odd >"./$name"; done"#;

#[test]
fn every_kind_of_change_is_carried_either_way_byte_for_byte() {
    for side in ["laptop", "guest"] {
        let bench = Bench::new(START);
        bench.assert_in_step();
        bench.run(side, CHANGES);
        let expected = bench.describe(side);
        let report = bench.sync();
        assert!(report.held.is_empty() && report.skipped.is_empty(), "{report:?}");
        assert_eq!([bench.describe("laptop"), bench.describe("guest")], [&*expected; 2]);
        assert!(!bench.has("laptop/old") && !bench.has("guest/old"));
        assert_eq!(bench.sync().moved, Moved::default());
    }
}

#[test]
fn one_connection_sees_each_later_change() {
    let bench = Bench::new(START);
    let mut exchange = bench.exchange();
    let mut peer = bench.connect();
    let steps = [
        CHANGES,
        "mv src moved; echo 1 >moved/deep/d",
        "echo 2 >moved/deep/d",
        "rm -r moved; mkdir -p moved/deep; echo 3 >moved/deep/e",
        "touch -r a stamp; echo x | dd of=a conv=notrunc status=none; touch -r stamp a",
        "mkdir src; mv moved/deep src/; chmod +x src/deep/e",
    ];
    exchange.run(&mut peer, &Answers::default(), &mut Report::default()).unwrap();
    for (step, side) in steps.iter().zip(["guest", "guest", "laptop"].iter().cycle()) {
        bench.run(side, step);
        let expected = bench.describe(side);
        exchange.run(&mut peer, &Answers::default(), &mut Report::default()).unwrap();
        assert_eq!([bench.describe("laptop"), bench.describe("guest")], [&*expected; 2], "{step}");
    }
}

#[test]
fn a_file_keeps_who_may_read_it_and_gains_no_special_bits() {
    let bench = Bench::new("echo 1 >private; chmod 600 private");
    bench.guest("echo 2 >private; chmod 6777 private");
    bench.sync();
    assert_eq!(bench.laptop("stat -c %a private; cat private"), "700\n2");
}

#[test]
fn both_versions_survive_every_kind_of_conflict() {
    let bench = Bench::new("for name in both here there; do echo old >$name; done");
    bench.laptop("echo ours >both; echo ours >here; rm there; echo ours >new; echo ours >x; mkdir y; echo ours >y/1");
    bench.guest("echo theirs >both; rm here; echo theirs >there; echo theirs >new; mkdir x; echo theirs >x/1; echo theirs >y");
    assert_eq!(bench.sync().moved.conflicts.len(), 4);
    assert_eq!(bench.laptop("cat both here new x y/1 | uniq"), "ours");
    assert_eq!(bench.laptop("cat there {both,new,y}.conflict-* x.conflict-*/1 | uniq"), "theirs");
    bench.assert_in_step();
}

#[test]
fn a_sync_that_breaks_off_anywhere_loses_nothing() {
    for limit in (0..).step_by(48) {
        let bench = Bench::new("echo 0 >both; echo 0 >up; echo 0 >down");
        bench.laptop("echo ours >both; echo ours >up");
        bench.guest("echo theirs >both; echo theirs >down");
        let cut = move |seen: &str| match seen.len() > limit {
            true => Err(io::ErrorKind::ConnectionReset.into()),
            false => Ok(()),
        };
        let first = bench.try_sync(&mut bench.connect_through(tap(cut)), &Answers::default());
        assert!(!bench.sync().moved.was_restored);
        assert_eq!(bench.laptop("cat both up both.conflict-* down"), "ours\nours\ntheirs\ntheirs");
        bench.assert_in_step();
        if first.is_ok() {
            assert!(limit > 0);
            return;
        }
    }
}

#[test]
fn an_edit_that_is_made_during_a_sync_survives() {
    for (edited, theirs) in [("laptop/a", "echo theirs >a"), ("laptop/a", "rm a"), ("guest/b", ":")]
    {
        let bench = Bench::new("echo 0 >a; echo 0 >b; echo 0 >c");
        bench.laptop("echo ours >b");
        bench.guest(theirs);
        let mut file = Some(bench.path(edited));
        let edit = move |seen: &str| {
            file.take_if(|_| seen.contains("listed")).map_or(Ok(()), |file| fs::write(file, "late"))
        };
        bench.try_sync(&mut bench.connect_through(tap(edit)), &Answers::default()).unwrap();
        assert_eq!(bench.laptop("grep -lx late * | wc -l; cat b"), "1\nours");
        bench.assert_in_step();
    }
}

#[test]
fn a_restored_session_takes_nothing_away_from_the_laptop() {
    let bench = Bench::new("echo 1 >a; echo 1 >b; echo 1 >gone");
    bench.guest("echo unsynced >draft");
    bench.run(".", "mkdir snapshot; cp -a guest .guest.sync snapshot/; rm guest/draft");
    bench.laptop("echo 2 >a; echo 2 >ours; rm gone");
    bench.guest("echo 2 >b; echo 2 >theirs");
    bench.sync();
    bench.run(".", "rm -r guest .guest.sync; cp -a snapshot/. .");
    assert!(bench.sync().moved.was_restored);
    assert_eq!(bench.laptop("echo *; cat a b"), "a b draft ours theirs\n2\n2");
    bench.assert_in_step();

    bench.run(".", "rm -r guest");
    assert!(bench.sync().moved.was_restored);
    assert_eq!(bench.guest("echo *"), "a b draft ours theirs");
}

#[test]
fn a_new_session_becomes_a_copy_whatever_its_template_held() {
    let bench = Bench::unsynced("echo ours >a; echo 1 >b.log");
    bench.guest("echo old >a; echo old >extra; echo '*.log' >.gitignore; echo old >b.log");
    let expected = bench.describe("laptop");
    bench.sync();
    assert_eq!([bench.describe("laptop"), bench.describe("guest")], [&*expected; 2]);
}

#[test]
fn what_one_side_cannot_carry_is_not_taken_for_deleted() {
    let bench = Bench::new("echo 1 >pipe; echo 1 >huge; echo 1 >a.log");
    bench.guest("rm pipe; mkfifo pipe; truncate -s 3G huge; echo '*.log' >.gitignore");
    assert_eq!(Vec::from_iter(bench.sync().skipped.keys().map(ToString::to_string)), ["huge"]);
    assert_eq!(bench.laptop("cat pipe huge a.log"), "1\n1\n1");
}
