//! Whose a run's commits are, and how they reach a checkout that lacks their history.

use super::{shared, shell, warning_codes};

#[test]
fn commits_are_the_starters_unless_the_agent_says_otherwise_and_a_skipped_hook_is_reported() {
    let bed = shared();
    let hook = "--setup 'echo git diff --cached --quiet >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit'";
    let work = shell(
        "echo new >notes.txt
         git commit -qm First --allow-empty; git config --global user.name Agent; git commit -qm Second --allow-empty",
    );
    let flags = "--repo github.com/acme/web --cpus 1 --memory 512M";
    bed.run(&format!("cd web; paddock run signed {flags} {hook} {work}")).ok();
    let report = bed.report("signed", "succeeded");
    assert_eq!(warning_codes(&report), ["hooks_skipped"]);
    assert!(report["warnings"][0]["text"].as_str().unwrap().contains("pre-commit"));
    assert_eq!(
        bed.run("cd web; git log --format='%an %ae %s' main..$(paddock pull signed)").ok(),
        "Agent tester@a.test Run echo new >notes.txt\nAgent tester@a.test Second\nTester tester@a.test First"
    );
}

#[test]
fn pull_fetches_the_history_that_a_checkout_lacks() {
    let bed = shared();
    let commit = |name: &str| {
        let push = "git push -q ../repos/acme/web.git main";
        bed.run(&format!("cd web; echo {name} >{name}; git add .; git commit -qm {name}; {push}"))
            .ok()
    };
    let origin = "file://$PWD/repos/acme/web.git";
    bed.run(&format!(
        "git -C repos/acme/web.git config uploadpack.allowFilter true; git clone -q {origin} stale"
    ))
    .ok();
    commit("base");
    bed.start_run("based", &shell("echo new >notes.txt")).ok();
    bed.start_run("amended", &shell("echo new >notes.txt; git commit -qa --amend -m Other")).ok();
    bed.report("based", "succeeded");
    bed.report("amended", "needs_review");
    bed.run(&format!("git clone -q --depth 1 {origin} at-base")).ok();
    commit("later");
    for (folder, options) in [
        ("shallow", "--depth 1"),
        ("treeless", "--filter tree:0"),
        ("both", "--depth 1 --filter blob:none"),
    ] {
        bed.run(&format!("git clone -q {options} {origin} {folder}")).ok();
    }
    for folder in ["stale", "shallow", "treeless", "both"] {
        let merge = "git -c user.name=Tester -c user.email=tester@a.test merge -q --no-edit";
        let merged = format!("cd {folder}; {merge} $(paddock pull based) >&2; cat notes.txt");
        assert_eq!(bed.run(&merged).ok(), "new", "{folder}");
    }
    assert_eq!(
        bed.run("cd at-base; git log --format=%s $(paddock pull amended)").ok(),
        "Other\nStart"
    );
    bed.run("git init -q other; cd other; paddock pull based")
        .fails_with(&["lacks the run's base commit", "github.com/acme/web"]);
}
