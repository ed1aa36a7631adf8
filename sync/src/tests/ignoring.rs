//! Ignored files stay on the laptop, and stay as they are.

use std::{collections::BTreeSet, fs};

use proptest::{collection::vec, prelude::*, sample::select};

use super::{Bench, held, seeded};
use crate::{folder::Folder, ignore::Rules, laptop::Reason, scan::Scanner};

const SECRETS: &str = "git init -q; printf '.env*\\nkeys/\\n' >.gitignore; mkdir keys sub
    echo local >sub/.gitignore; echo notes >.git/info/exclude; touch a sub/a
    echo SECRET | tee .env.prod keys/id sub/local sub/.env.dev notes";

#[test]
fn no_change_of_the_rules_gets_an_ignored_file_sent_even_if_it_is_accepted() {
    for attempt in [
        ": >.gitignore; : >sub/.gitignore",
        "rm .gitignore sub/.gitignore",
        "printf '!.env*\\n!keys/\\n!notes\\n' >>.gitignore",
        "echo '!.env*' >>sub/.gitignore",
        "mv sub other",
        "rm .gitignore; ln -s a .gitignore",
        "rm .gitignore; mkdir .gitignore; touch .gitignore/a",
    ] {
        let bench = Bench::new(SECRETS);
        bench.guest(attempt);
        let report = bench.sync();
        assert!(held(&report).iter().any(|(_, why)| *why == Reason::Unignores), "{attempt}");
        bench.sync();
        bench.accept(&report);
        bench.sync();
        bench.assert_guest_lacks("SECRET");
    }
}

#[test]
fn the_sessions_rules_expose_nothing_if_they_arrive_by_git_and_git_add_lets_a_file_go() {
    let bench = Bench::new(SECRETS);
    bench.guest(": >.gitignore");
    bench.sync();
    bench.laptop(": >.gitignore");
    assert!(bench.sync().skipped.values().any(|why| why.contains("git add")));
    bench.assert_guest_lacks("SECRET");
    bench.laptop("git add keys/id");
    bench.sync();
    assert_eq!(bench.guest("grep -rl SECRET"), "keys/id");
}

#[test]
fn the_persons_own_change_of_the_rules_counts_and_tracked_files_are_never_ignored() {
    let bench = Bench::new(&format!("{SECRETS}; echo 1 >keys/public; git add -f keys/public"));
    bench.guest("echo 2 >keys/public");
    bench.laptop(": >sub/.gitignore");
    bench.sync();
    assert_eq!(bench.guest("grep -rl SECRET"), "sub/local");
    assert_eq!(bench.laptop("cat keys/public"), "2");
}

#[test]
fn links_are_sent_as_links() {
    let bench = Bench::new(&format!("{SECRETS}; ln -s .env.prod ours; ln -s keys folder"));
    bench.guest("ln -s .env.prod leak; rm a; ln -s keys/id a");
    let report = bench.sync();
    assert_eq!(held(&report), ["a", "leak"].map(|path| (path.to_owned(), Reason::LinksToIgnored)));
    bench.accept(&report);
    bench.sync();
    bench.assert_guest_lacks("SECRET");
}

#[test]
fn no_link_lies_in_wait_for_a_file_that_will_be_ignored() {
    let bench = Bench::new("printf 'config/keys.yml\\nprivate/\\n**/*.o' >.gitignore");
    bench.guest(
        "mkdir seen; touch seen/a; for name in config private other; do ln -s seen $name; done",
    );
    assert_eq!(held(&bench.sync()), [("config".to_owned(), Reason::LinksToIgnored)]);
    assert_eq!(bench.laptop("echo *"), "other seen");
}

#[test]
fn other_repositories_bring_their_files_and_their_rules_but_not_their_settings() {
    let bench = Bench::new(
        "git init -q; echo .env >.gitignore; git init -q inner; git init -q --separate-git-dir store linked
         git init -q --bare bare; echo own >inner/.git/info/exclude; echo '!.env' >inner/.gitignore
         echo SECRET | tee inner/own inner/.env; touch inner/a linked/b
         for config in .git inner/.git store bare; do echo '# SECRET' >>$config/config; done",
    );
    assert_eq!(bench.guest("find * -type f | sort | xargs"), "inner/.gitignore inner/a linked/b");
}

#[test]
fn a_subfolder_obeys_the_rules_above_it_unless_those_ignore_the_whole_of_it() {
    for (rules, expected) in [("/laptop/one\n*.key", "a"), ("*", "a b.key one")] {
        let bench = Bench::unsynced("touch a one b.key");
        bench.run(".", &format!("git init -q; echo '{rules}' >.gitignore"));
        bench.sync();
        assert_eq!(bench.guest("echo *"), expected);
    }
}

#[test]
fn git_runs_nothing_of_the_checkouts_during_a_sync() {
    let bench = Bench::new(
        "git init -q; echo '* filter=x' >.gitattributes; echo 1 >a; git add .; git commit -qm one
         printf '#!/bin/sh\\ntouch %s/../ran\\ncat\\n' $PWD >../trap; chmod +x ../trap
         for key in filter.x.clean filter.x.smudge core.fsmonitor; do git config $key $PWD/../trap; done
         cp ../trap .git/hooks/post-index-change",
    );
    let git_files = || bench.laptop("find .git -type f -exec cksum {} + | sort");
    let before = git_files();
    bench.guest("echo 2 >a; echo 3 >b");
    bench.sync();
    bench.undo().unwrap();
    assert!(!bench.has("ran"));
    assert_eq!(git_files(), before);
}

fn rules_text() -> impl Strategy<Value = String> {
    let name = select(vec![
        "a",
        "b",
        "*",
        "**",
        "a*",
        "*.o",
        "?",
        "??*",
        "[a-b]",
        "[!a]*",
        "[[:upper:]]",
        "[]a]",
        "[a",
        "c d",
        "c\\ d",
        "\\#e",
        "#e",
        "\\!f",
        "*b*",
        "g\\ ",
        "a.?",
    ]);
    let start = select(vec!["", "", "", "/", "!", "!", "!/"]);
    let end = select(vec!["", "", "", "/", " ", "\r"]);
    let line = (start, vec(name, 1..3), end)
        .prop_map(|(start, names, end)| format!("{start}{}{end}\n", names.join("/")));
    vec(line, 0..5).prop_map(|lines| lines.concat())
}

#[test]
fn the_rules_agree_with_gits() {
    let bench = Bench::unsynced(
        "git init -q; mkdir -p {a,b}/{a,b}
         for folder in . a b a/a a/b b/a b/b; do touch $folder/{a.o,ab,B,'c d','#e','!f','g ',']'}; done",
    );
    let folder = Folder::open(&bench.path("laptop"), "test").unwrap();
    proptest!(seeded(300), |(top in rules_text(), inner in rules_text())| {
        fs::write(bench.path("laptop/.gitignore"), top).unwrap();
        fs::write(bench.path("laptop/a/.gitignore"), inner).unwrap();
        let mut scanner = Scanner::default();
        scanner.scan_all(&folder, Rules::default(), BTreeSet::new(), &mut |_| {}).unwrap();
        let ours = scanner.tree.iter().filter(|(_, entry)| !entry.is_skipped());
        let ours = String::from_iter(ours.map(|(path, _)| format!("{path}\0")));
        prop_assert_eq!(ours, bench.laptop("git ls-files -z --others --exclude-per-directory=.gitignore"));
    });
}
