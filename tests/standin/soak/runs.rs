//! Runs that go through attempts, an instruction, a pull request and a review, while servers are killed at random.
//! Nothing may be done twice, and nothing may be left undone.

use std::{thread, time::Duration};

use paddock_tests::{Fleet, quote};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::{SIZE, setting};

const STEPS_PER_RUN: u64 = 100;
const AT_GITEA: &str = "gitea/data/gitea-repositories/acme/web.git";
/// Each launch leaves a line. The first one waits to be told something, and the check wants a second attempt.
const AGENT: &str = r#"prompt=$(cat); echo "launch $PADDOCK_ATTEMPT" >>launches
    curl -sSf https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "m"}' >/dev/null
    case $prompt in Wait*) sleep 900;; esac"#;

struct Chaos<'a> {
    fleet: &'a Fleet,
    random: StdRng,
    kills: u32,
}

impl Chaos<'_> {
    /// Kills a server after a random time, again and again, until `script` succeeds.
    fn until(&mut self, script: &str) {
        for _ in 0..200 {
            thread::sleep(Duration::from_millis(self.random.random_range(0..2500)));
            if self.fleet.run(script).status == 0 {
                return;
            }
            self.kills += 1;
            self.fleet.signal("server", "KILL");
            self.fleet.kill_second_server();
            self.fleet.up();
            self.fleet.start_second_server();
            // A dead server's leases would keep its runs still for seconds, and kills would then hit nothing.
            self.fleet.sql("update leases set until = '-infinity' where name like 'run %' or name like 'pull request %'");
        }
        panic!("this never came about: {script}");
    }

    fn until_ended(&mut self, name: &str) -> Value {
        self.until(&format!("paddock runs --state ended | grep '^{name} '"));
        self.fleet.report(name, "succeeded")
    }
}

#[test]
#[ignore = "`make soak` runs it"]
fn no_attempt_push_or_pull_request_is_made_twice() {
    let fleet = Fleet::start("");
    fleet.start_providers();
    fleet.run("rm -rf web").ok();
    let gitea = fleet.start_gitea();
    let repo = gitea.create_repo("web", "touch launches");
    let command = json!(["sh", "-c", AGENT]);
    fleet.write(
        "soak.toml",
        format!("secret = 'anthropic'\ncommand = {command}\nresume = {command}"),
    );
    let check = quote("grep 'launch 2' launches");
    fleet.run(&format!(
        "paddock profile set soak soak.toml; git -C {AT_GITEA} config core.logAllRefUpdates true
         paddock schedule set night --cron '0 0 29 2 *' --repo {repo} {SIZE} --agent soak --prompt Wait \
             --attempts 3 --check {check} --pr --artifact launches"
    ))
    .ok();
    let mut chaos =
        Chaos { fleet: &fleet, random: StdRng::seed_from_u64(setting("SOAK_SEED", 1)), kills: 0 };
    let runs = setting("SOAK_STEPS", 78).div_ceil(STEPS_PER_RUN);
    for number in 1..=runs {
        let name = format!("night-{number}");
        // Both servers find the turn due at once.
        fleet.sql("update schedules set next_at = now()");
        chaos.until(&format!("paddock report {name} --json | grep '\"under_way\": true'"));
        fleet.run(&format!("paddock tell {name} Proceed")).ok();
        let report = chaos.until_ended(&name);
        assert!(
            report["attempt"] == 2 && !report["warnings"].to_string().contains("pr_failed"),
            "{report:#}"
        );

        let pull = report["pull_request"]
            .as_str()
            .and_then(|it| it.rsplit('/').next())
            .expect("it has a pull request");
        gitea.api(
            "POST",
            &format!("/repos/acme/web/issues/{pull}/comments"),
            json!({"body": "Once more"}),
        );
        fleet.run(&format!("paddock continue {name} --from-review -d")).ok();
        assert_eq!(chaos.until_ended(&name)["pull_request"], report["pull_request"]);

        let launches =
            fleet.run(&format!("cd web; git fetch -q; git show origin/agent/{name}:launches")).ok();
        assert_eq!(launches, "launch 1\nlaunch 1\nlaunch 2\nlaunch 3");
        assert_eq!(fleet.run(&format!("wc -l <{AT_GITEA}/logs/refs/heads/agent/{name}")).ok(), "2");
        let newest = gitea.api("GET", "/repos/acme/web/pulls?state=all&limit=1", Value::Null);
        assert_eq!(
            (&newest[0]["number"], fleet.sql("select count(*) from runs")),
            (&json!(number), number.to_string())
        );
        fleet.run(&format!("paddock receipt {name} >receipt; paddock verify receipt; paddock artifacts {name} out; paddock rm {name}")).ok();
        assert_eq!(fleet.read("out/launches").trim(), launches);
    }
    println!(
        "{runs} scheduled runs, with both servers killed {} times. Each launch, push and pull request was made once",
        chaos.kills
    );
}
