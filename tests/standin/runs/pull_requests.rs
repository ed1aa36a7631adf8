//! Pull requests, against a real Gitea and the mocks of GitHub and GitLab.

use paddock_tests::{Gitea, Testbed, eventually, quote};
use serde_json::{Value, json};

use super::{shared, shell, warning_codes};

/// Runs its prompt as a script, so that each attempt can do something else.
const OBEY: &str = "-- sh";

fn run(bed: &Testbed, name: &str, repo: &str, flags: &str) {
    bed.run(&format!("paddock run {name} --repo {repo} --cpus 1 --memory 512M {flags}")).ok();
}

fn continue_with(bed: &Testbed, name: &str, script: &str) -> Value {
    bed.run(&format!("paddock continue {name} --prompt {}", quote(script))).ok();
    bed.report(name, "succeeded")
}

/// Commits to a branch from the checkout `web`, as a reviewer would.
fn review(bed: &Testbed, branch: &str, script: &str) {
    bed.run(&format!(
        "cd web; git fetch -q; git checkout -q --detach origin/{branch}; {script}
         git add .; git commit -qm Review; git push -q origin HEAD:{branch}"
    ))
    .ok();
}

fn at_forge(bed: &Testbed, command: &str) -> String {
    bed.run(&format!("cd web; git fetch -q; {command}")).ok()
}

fn pull(gitea: &Gitea, number: u32) -> Value {
    gitea.api("GET", &format!("/repos/acme/web/pulls/{number}"), Value::Null)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value}"))
}

#[test]
fn a_reviewers_commit_is_taken_in_and_pushed_on_top_of() {
    let bed = Testbed::shared();
    let gitea = bed.start_gitea_with("[api]\nMAX_RESPONSE_ITEMS = 1");
    let repo = gitea.create_repo(
        "web",
        "git lfs install --local; git lfs track '*.bin'; echo old | tee notes.txt >logo.bin",
    );
    let flags =
        "--setup 'touch built' --check '! grep oid logo.bin' --prompt 'echo new >notes.txt'";
    run(&bed, "reviewed", &repo, &format!("{flags} {OBEY}"));
    assert_eq!(bed.report("reviewed", "succeeded")["secrets"][0]["name"], "gitea");
    let address = format!("{repo}/pulls/1");
    let at_once = "paddock pr reviewed >one & paddock pr reviewed; wait $!; cat one";
    assert_eq!(bed.run(at_once).ok(), format!("{address}\n{address}"));

    // A newer pull request puts the run's on the second page.
    at_forge(&bed, "git push -q origin origin/agent/reviewed:refs/heads/other");
    gitea.api(
        "POST",
        "/repos/acme/web/pulls",
        json!({"title": "Other", "head": "other", "base": "main"}),
    );
    review(&bed, "agent/reviewed", "echo reviewed | tee notes.txt >logo.bin");
    bed.run("paddock pr reviewed").fails_with(&["did not push", "`paddock continue reviewed`"]);
    continue_with(
        &bed,
        "reviewed",
        "cat notes.txt logo.bin >seen.txt; git add seen.txt; git commit -qm Second",
    );
    assert_eq!(bed.run("paddock pr reviewed").ok(), address);
    let tip = "origin/agent/reviewed";
    assert_eq!(
        at_forge(&bed, &format!("git log -2 --format=%s {tip}; git show {tip}:seen.txt")),
        "Second\nReview\nreviewed\nreviewed"
    );
    assert_eq!(
        at_forge(&bed, &format!("git ls-tree --name-only {tip}")),
        ".gitattributes\nlogo.bin\nnotes.txt\nseen.txt"
    );
    let body = pull(&gitea, 1)["body"].clone();
    assert!(text(&body).contains("echo new") && text(&body).contains("cat notes.txt"), "{body}");

    // The branch's tip is now the run's own, but replacing it would lose the review.
    let squash = "git reset -q --soft origin/main; git commit -qm Squashed";
    assert_eq!(warning_codes(&continue_with(&bed, "reviewed", squash)), ["branch_diverged"]);
    bed.run("paddock pr reviewed").fails_with(&["did not push"]);
    assert_eq!(at_forge(&bed, &format!("git log -1 --format=%s {tip}")), "Second");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_folders_run_hands_a_conflict_with_a_reviewer_to_its_agent() {
    let bed = super::testbed();
    bed.run("rm -rf web").ok();
    let gitea = bed.start_gitea_under_subpath();
    let repo = gitea.create_repo("web", "echo old >notes.txt");
    let agent = r#"curl -sSf https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "m"}'
        tee ~/prompt | head -n 1 | sh"#;
    bed.write(
        "obey.toml",
        format!("secret = 'anthropic'\ncommand = {}", json!(["sh", "-c", agent])),
    );
    bed.run("paddock profile set obey obey.toml").ok();
    bed.run("git -C web commit -q --allow-empty -m Local").ok();
    run(&bed, "sent", "./web", "--agent obey --prompt 'echo new >notes.txt'");
    bed.report("sent", "succeeded");
    bed.run("paddock pr sent").fails_with(&["lacks the commit that the run started from"]);
    bed.run("git -C web push -q").ok();
    assert_eq!(bed.run("paddock pr sent").ok(), format!("{repo}/pulls/1"));

    continue_with(&bed, "sent", "echo newer >notes.txt");
    review(&bed, "agent/sent", "echo reviewed >notes.txt");
    let resolve = "git merge origin/agent/sent; cat notes.txt >conflict.txt; echo both >notes.txt; \
                   git add .; git commit -qm Resolved";
    assert!(!warning_codes(&continue_with(&bed, "sent", resolve)).contains(&"branch_diverged"));
    assert!(bed.ssh("sent", "cat ~/prompt").ok().contains("could not merge"));
    bed.run("paddock pr sent").ok();
    let conflict = at_forge(&bed, "git show origin/agent/sent:conflict.txt");
    assert!(conflict.contains("newer\n=======\nreviewed"), "{conflict}");
}

#[test]
fn the_agents_words_stay_text_in_gitea() {
    let bed = Testbed::shared();
    let gitea = bed.start_gitea();
    let repo = gitea.create_repo("web", "echo old >notes.txt");
    gitea.api("POST", "/repos/acme/web/issues", json!({"title": "Stays open"}));
    let hostile = "WIP: fixes #1 for @acme\n```\n# Big <img src=x> ![i](https://a.test/i) **bold**\n\
                   /merge\n</code></pre> [a](https://a.test) | `` Closes #1";
    let work =
        "cat >words; mkdir -p .github/workflows; touch '.github/workflows/`@acme` fixes #1 <b>'";
    let flags = format!("--prompt {} --check 'cat words; false' {}", quote(hostile), shell(work));
    run(&bed, "hostile", &repo, &flags);
    bed.report("hostile", "failed");
    bed.run("paddock pr hostile").ok();

    let opened = pull(&gitea, 2);
    let body = text(&opened["body"]);
    assert!(text(&opened["title"]).starts_with("[failed] ") && opened["draft"] == false);
    assert!(!body.contains("\n/merge") && !body.contains("ixes #1"), "{body}");
    let request = json!({"mode": "comment", "context": "acme/web", "text": body});
    let html = gitea.api("POST", "/markdown", request);
    let html = text(&html);
    let order = ["Outcome: failed", "was asked", "was done", "was checked", "it cost"];
    assert!(order.map(|words| html.find(words).expect(words)).is_sorted(), "{html}");
    assert_eq!(html.matches("&lt;img src=x&gt;").count(), 2, "{html}");
    assert!(html.contains("`@acme`"), "{html}");
    for markup in ["<img", "<h1", "<b>", "<strong>bold", "href=\"http", "href=\"/"] {
        assert!(!html.contains(markup), "{markup} in {html}");
    }

    // A merge may put all of that text into a commit. The issue after the first shows that Gitea has read it.
    gitea.api("POST", "/repos/acme/web/issues", json!({"title": "Gets closed"}));
    bed.write("message", format!("{}\n\n{body}\nCloses #3", text(&opened["title"])));
    at_forge(
        &bed,
        "git merge -q origin/agent/hostile; git commit -q --allow-empty -F ../message; git push -q",
    );
    let state = |number: u32| {
        gitea.api("GET", &format!("/repos/acme/web/issues/{number}"), Value::Null)["state"].take()
    };
    eventually(|| state(3), |state| state == "closed");
    assert_eq!(state(1), "open");
}

#[test]
fn a_self_hosted_forges_token_only_fetches_in_a_guest() {
    let bed = Testbed::shared();
    let gitea = bed.start_gitea();
    let repo = gitea.create_repo("web", "echo old >notes.txt");
    bed.create_session("s", "--secret gitea --allow gitea.origin.test");
    assert_eq!(bed.ssh("s", &format!("git clone -q {repo}; cat web/notes.txt")).ok(), "old");
    let delete = r#"curl -sS --fail-with-body -X DELETE -H "Authorization: token $GITEA_TOKEN""#;
    bed.ssh("s", &format!("{delete} {}/api/v1/repos/acme/web", gitea.url))
        .fails_with(&["only fetches"]);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn an_empty_or_renamed_repository_and_a_name_used_again_get_their_pull_requests() {
    let bed = Testbed::shared();
    let gitea = bed.start_gitea();
    let repo = gitea.create_empty_repo("web", "trunk");
    let finish = |word: &str| {
        run(&bed, "again", &repo, &shell(&format!("echo {word} >{word}.txt")));
        bed.report("again", "succeeded")["branch"].clone()
    };
    assert_eq!(finish("first"), "agent/again");
    assert_eq!(bed.run("paddock pr again").ok(), format!("{repo}/pulls/1"));
    assert_eq!(pull(&gitea, 1)["base"]["ref"], "trunk");
    gitea.api("PATCH", "/repos/acme/web/pulls/1", json!({"state": "closed"}));
    bed.run("paddock pr again").fails_with(&["has been closed"]);
    gitea.api("PATCH", "/repos/acme/web/pulls/1", json!({"state": "open"}));
    // Gitea refuses a merge until it has looked for conflicts.
    let merge = format!("{}/api/v1/repos/acme/web/pulls/1/merge", gitea.url);
    bed.wait_until(&format!(
        r#"curl -sSf -u acme:{} --json '{{"Do": "merge"}}' {merge}"#,
        gitea.token
    ));
    bed.run("paddock pr again").fails_with(&["has been merged"]);
    bed.run("paddock rm again").ok();

    // The next name in turn belongs to someone whom Paddock knows nothing of.
    assert_eq!(finish("second"), "agent/again.2");
    at_forge(&bed, "git push -q origin origin/agent/again:refs/heads/agent/again.2");
    gitea.api("PATCH", "/repos/acme/web", json!({"name": "site"}));
    assert_eq!(bed.run("paddock pr again").ok(), format!("{}/acme/site/pulls/2", gitea.url));
    assert_eq!(bed.report("again", "succeeded")["branch"], "agent/again.3");
    assert_eq!(bed.run("cd web; paddock pull again").ok(), "agent/again.3");
    assert_eq!(
        at_forge(
            &bed,
            "for it in '' .2 .3; do git ls-tree --name-only origin/agent/again$it; done"
        ),
        "first.txt\nfirst.txt\nfirst.txt\nsecond.txt"
    );
}

#[test]
fn gitlab_and_github_enterprise_are_recognised_and_refuse_before_the_push() {
    let bed = shared();
    bed.run("git clone -q --bare web repos/group/team/web.git").ok();
    for (secret, repo, folder, address) in [
        (
            "gitlab",
            "gitlab/group/team/web",
            "group/team/web",
            "gitlab/group/team/web/-/merge_requests/1",
        ),
        ("github", "acme/web", "acme/web", "acme/site/pull/2"),
    ] {
        let host = format!("{secret}.origin.test");
        let set_token = |token: &str| {
            bed.run(&format!("echo {token} | paddock secret set {secret} --to {host}")).ok()
        };
        let pr = || bed.run(&format!("paddock pr {secret}"));
        // The prompt alone is longer than a title or a body may be.
        bed.write("task.md", "word ".repeat(15_000));
        let start = format!(
            "paddock run {secret} --repo {host}/{repo} --prompt-file task.md -- touch new.txt"
        );
        bed.run(&start).fails_with(&[&format!("`paddock secret set {secret} --to {host}`")]);
        set_token("real-token");
        bed.run(&start).ok();
        bed.report(secret, "succeeded");
        let replace = format!("`paddock secret set {secret}`");
        for (token, words) in [
            ("expired", "does not accept"),
            ("real-reader", "may not push"),
            (
                "real-pusher",
                if secret == "gitlab" { "the scope `api`" } else { "may not read pull" },
            ),
        ] {
            set_token(token);
            pr().fails_with(&[words, &replace]);
        }
        set_token("real-token");
        bed.write("forge-faults", "429 3600");
        pr().fails_with(&["rate limit", "in 60 min"]);
        let hook = format!("repos/{folder}.git/hooks/pre-receive");
        bed.run(&format!("printf '#!/bin/sh\\necho No new files; false' >{hook}; chmod +x {hook}"))
            .ok();
        pr().fails_with(&["pre-receive hook declined. No new files"]);
        assert_eq!(bed.run(&format!("rm {hook}; git -C repos/{folder}.git branch")).ok(), "* main");

        if secret == "github" {
            bed.run("cd repos/acme; mv web.git site.git; ln -s site.git web.git").ok();
        }
        bed.write("forge-faults", "429 1");
        assert_eq!(pr().ok(), format!("https://{host}/{address}"));
        assert_eq!(pr().ok(), format!("https://{host}/{address}"));
    }
}

#[test]
fn a_server_that_dies_as_the_forge_takes_its_push_knows_the_branch_as_its_own() {
    let bed = super::testbed();
    bed.start_run("cut", &format!("--prompt 'echo new >notes.txt' {OBEY}")).ok();
    bed.report("cut", "succeeded");
    let pid = &bed.run("cat up/run/server.json").json()["record"]["pid"];
    let hook = "repos/acme/web.git/hooks/post-receive";
    bed.write(hook, format!("#!/bin/sh\nrm \"$0\"; kill -KILL {pid}"));
    bed.run(&format!("chmod +x {hook}; ! paddock pr cut")).ok();
    bed.up();
    continue_with(&bed, "cut", "echo newer >notes.txt; git commit -q --amend -am Amended");
    assert_eq!(bed.run("paddock pr cut").ok(), "https://github.com/acme/web/pull/1");
    let history = bed.run("git -C repos/acme/web.git log --format=%s agent/cut").ok();
    assert_eq!(history, "Amended\nStart");
}
