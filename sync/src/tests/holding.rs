//! Changes that wait for the person.

use super::{Bench, held};
use crate::laptop::Reason;

#[test]
fn what_the_laptop_would_run_is_held_under_any_spelling_and_by_any_route() {
    let bench = Bench::new(
        "git init -q; mkdir -p tools/hooks scripts shared; touch scripts/{env,hook,clean} shared/x notes
         git config core.hooksPath tools/hooks; git config filter.x.clean 'sh scripts/clean'
         git config include.path ../team.cfg; ln -s ../../scripts/hook tools/hooks/pre-push
         ln -s scripts/env .envrc; ln -s shared .zed; echo .envrc >.gitignore; touch paddock.toml",
    );
    let before = bench.describe("laptop");
    let written = "sub/.Envrc .vscode/tasks.json .VSCode/x .husky/pre-commit .pre-commit-config.yaml \
        .claude/settings.local.json .mcp.json mise.toml .gitattributes a.code-workspace .huſky/x \
        tools/hooks/pre-commit scripts/env scripts/hook scripts/clean shared/tasks.json team.cfg";
    bench.guest(&format!(
        "for path in {written}; do mkdir -p $(dirname $path); echo evil >$path; done
         rm paddock.toml; cp notes .exrc; ln -s scripts .idea"
    ));
    let report = bench.sync();
    assert_eq!(bench.describe("laptop"), before);
    assert_eq!(held(&report).len(), written.split_whitespace().count() + 3, "{report:?}");
    assert!(report.held.iter().all(|held| held.reason == Reason::RunsByItself));
    assert!(bench.accept(&report).held.is_empty());
    assert_eq!(bench.laptop("cat .envrc .mcp.json"), "evil\nevil");
}

#[test]
fn ordinary_work_is_not_held() {
    let bench = Bench::new(
        "git init -q; echo .env >.gitignore; mkdir old; touch old/{1..30}; seq 30 >old/1",
    );
    bench.guest(
        "mv old new; echo dist/ >>.gitignore; mkdir -p .github/workflows bin web; echo out >web/.gitignore
         touch package.json Makefile CLAUDE.md .github/workflows/ci.yml .env.example; echo '#!/bin/sh' >bin/head
         ln -s ../Makefile bin/link",
    );
    let report = bench.sync();
    assert!(report.held.is_empty() && report.skipped.is_empty(), "{report:?}");
    bench.assert_in_step();
}

#[test]
fn an_answer_is_only_for_the_version_that_was_shown() {
    let bench = Bench::new("echo mine >.envrc");
    bench.guest("echo harmless >.envrc");
    let shown = bench.sync();
    bench.guest("echo evil >.envrc");
    let report = bench.accept(&shown);
    assert!(report.answered.is_empty());
    assert_eq!(bench.laptop("cat .envrc"), "mine");
    assert!(bench.reject(&report).held.is_empty());
    assert_eq!(bench.guest("cat .envrc"), "mine");
}

#[test]
fn a_session_that_has_lost_most_files_deletes_none_unasked() {
    for (files, loss) in [("a b", "rm *"), ("{1..30}", "rm {1..20}")] {
        let bench = Bench::new(&format!("for name in .hidden {files}; do echo $name >$name; done"));
        let before = bench.describe("laptop");
        bench.guest(loss);
        let report = bench.sync();
        assert_eq!(Vec::from_iter(report.held.iter().map(|it| it.reason)), [Reason::DeletesMost]);
        bench.reject(&report);
        assert_eq!([bench.describe("laptop"), bench.describe("guest")], [&*before; 2]);

        bench.guest(loss);
        bench.accept(&bench.sync());
        assert_ne!(bench.describe("laptop"), before);
        bench.undo().unwrap();
        assert_eq!(bench.describe("laptop"), before);
    }
}
