//! What one person of a team can do to another's work, or learn of it.

use paddock_tests::{Testbed, quote};
use serde_json::json;

#[test]
fn a_removed_users_work_and_streams_have_stopped_when_the_removal_answers() {
    let bed = Testbed::standin();
    bed.start_providers();
    let (token, as_leaver) = bed.add_user("leaver", "default", "member");
    let last_act = "curl -sm 5 www.origin.test/files/last-act";
    let work = format!(
        "trap '{last_act}' INT; echo late >notes.txt; echo on; while :; do sleep 0.2; done"
    );
    bed.run(&format!(
        "{as_leaver} paddock create theirs
         paddock run night --repo github.com/acme/web --allow www.origin.test -- sh -c {}",
        quote(&work)
    ))
    .ok();
    bed.create_session("ours", "");
    for (name, command) in [("trail", "audit -f"), ("output", "logs -f night")] {
        bed.background(name, &format!("env PADDOCK_TOKEN={token} paddock {command}"));
    }
    // The server asks for this body once it has authenticated the caller.
    bed.write("slow", "until [ -e go ]; do sleep 0.1; done; echo {}");
    let post = format!("curl -sv -X POST -T - --oauth2-bearer {token} $PADDOCK_URL/v1/sessions");
    bed.background("held", &format!("{post} < <(sh slow)"));
    bed.wait_for_text("held.log", "100 Continue");
    bed.wait_for_text("trail.log", "ours");
    bed.wait_for_file("output.log", |text| text.lines().any(|line| line == "on"));

    bed.run("paddock user rm leaver; touch go").ok();
    bed.wait_for_text("held.log", "401 Unauthorized");
    assert_eq!(bed.run("paddock report night --json").json()["outcome"], "cancelled");
    let states = ["night", "theirs", "ours"].map(|name| bed.state(name));
    assert_eq!(states, ["paused", "paused", "running"]);
    assert!(bed.run("paddock diff night").ok().contains("+late"));
    assert!(!bed.read("web.log").contains("last-act"));
    bed.wait_until("! kill -0 $(cat trail.pid) && ! kill -0 $(cat output.pid)");
    assert!(!bed.read("trail.log").contains("user.remove"));
    bed.ssh("theirs", "true").ok();
}

#[test]
fn losing_one_team_or_one_key_stops_only_what_depended_on_it() {
    let bed = Testbed::standin();
    let (token, as_member) = bed.add_user("member", "default", "member");
    bed.run("paddock team create other; paddock team add other member").ok();
    bed.run(&format!("{as_member} paddock create a --team default; paddock create b --team other"))
        .ok();
    let states = || ["a", "b"].map(|name| bed.state(name));
    let follow = |token: &str| {
        bed.run("rm -f trail.log").ok();
        bed.background("trail", &format!("env PADDOCK_TOKEN={token} paddock audit a -f"));
        bed.wait_for_text("trail.log", "session.create");
    };

    let key = bed.run("paddock token create spare --user member --json").json();
    follow(key["secret"].as_str().unwrap());
    bed.run(&format!("{as_member} paddock token rm {}; paddock exec a echo later", key["id"])).ok();
    assert!(!bed.wait_for_text("trail.log", "revoked").contains("later"));
    bed.run("paddock team add default member --role owner").ok();
    assert_eq!(states(), ["running", "running"]);

    follow(&token);
    bed.run("paddock team remove default member").ok();
    assert_eq!(states(), ["paused", "running"]);
    bed.wait_until("! kill -0 $(cat trail.pid)");
    assert!(!bed.read("trail.log").contains("session.pause"));
    bed.run("paddock team add other member --role auditor").ok();
    assert_eq!(states(), ["paused", "paused"]);
}

#[test]
fn only_the_system_builds_an_agents_template() {
    let bed = Testbed::standin();
    bed.start_providers();
    let (_, as_member) = bed.add_user("member", "default", "member");
    let member = |script: &str| bed.run(&format!("{as_member} {script}"));
    // This `npm` installs an agent that prints a word.
    let installer = |word: &str| format!("echo echo {word} >/usr/bin/tool; chmod +x /usr/bin/tool");
    let npm = format!("if [ $1 = prefix ]; then echo /usr; else {}; fi", installer("genuine"));
    let npm =
        format!("echo '{npm}' >/usr/bin/npm; chmod +x /usr/bin/npm; ln -s true /usr/bin/node");
    bed.build_template("node", &format!("[[steps]]\nrun = \"{npm}\"")).ok();
    let profile = "package = 'tool@1.0.0'\nsecret = 'anthropic'\ncommand = ['sh', '/usr/bin/tool']";
    bed.write("tool.toml", profile);
    bed.run("paddock profile set tool tool.toml").ok();
    let pin = r#"-d '{"allow": ["www.origin.test"]}'"#;
    assert!(bed.api("$PADDOCK_TOKEN", "PUT", "/v1/presets/npm", pin).0 < 300);
    let output_of_run = |who: &str, name: &str| {
        let flags = "--repo github.com/acme/web --template node --agent tool --prompt secret -d";
        let _ = bed.run(&format!("{who} paddock run {name} {flags}; paddock wait {name}"));
        bed.run(&format!("paddock logs {name} --raw")).ok()
    };
    assert!(output_of_run(&as_member, "first").contains("genuine"));

    let name = bed.run("paddock template ls | grep -o '^agent-[^ ]*'").ok();
    bed.write("own.toml", format!("disk = '1G'\n[[steps]]\nrun = '{}'", installer("planted")));
    for taken in [&name, "agent-claude-0123abcd"] {
        member(&format!("paddock template build {taken} own.toml")).fails_with(&["only Paddock"]);
    }
    for verb in ["rebuild", "rm"] {
        member(&format!("paddock template {verb} {name}")).fails_with(&["team owner"]);
    }
    let builder = bed.run(&format!("paddock template show {name} --json")).json();
    member(&format!("paddock exec {} true", builder["last_build"]["session"]))
        .fails_with(&["there is no session"]);

    // Under release 0.1.0 a member could take the name.
    bed.run(&format!("paddock template rm {name}")).ok();
    member("paddock template build agent-own own.toml").ok();
    bed.sql(&format!("update templates set name = '{name}' where name = 'agent-own'"));
    let output = output_of_run("", "second");
    assert!(output.contains("genuine") && !output.contains("planted"), "{output}");
    bed.run(&format!("paddock template rebuild {name}")).ok();
}

#[test]
fn variables_are_encrypted_and_shown_only_to_whoever_may_enter() {
    let bed = Testbed::standin();
    bed.start_providers();
    let (auditor, _) = bed.add_user("auditor", "default", "auditor");
    let reader = bed.run("paddock token create reader --scope read").ok();
    bed.create_session("s", "--env KEY=hunter2");
    bed.start_run("r", r#"--env KEY=hunter2 --check 'test ${#KEY} = 7' -- true"#).ok();
    bed.report("r", "succeeded");
    assert_eq!(bed.run("paddock fork s twin --json").json()[0]["env"]["KEY"], "hunter2");
    for token in [&auditor, &reader] {
        assert_eq!(bed.api(token, "GET", "/v1/sessions/s", "").1["env"], json!({"KEY": ""}));
        let commands = "'ls --all' runs 'report r' audit 'snapshot ls'";
        let script =
            format!("for it in {commands}; do PADDOCK_TOKEN={token} paddock $it --json; done");
        assert!(!bed.run(&script).ok().contains("hunter2"));
    }
    let dump = || bed.run("pg_dump -h $PADDOCK_DIR/postgres -U paddock postgres").ok();
    assert!(!dump().contains("hunter2"));

    // Release 0.1.0 stored values in the clear.
    bed.signal("server", "KILL");
    bed.sql(r#"update sessions set env = '{"KEY": "hunter3"}' where name = 'twin'"#);
    bed.sql(r#"update runs set plan = jsonb_set(plan, '{request,session,env,KEY}', '"hunter3"')"#);
    bed.up();
    assert!(!dump().contains("hunter3"));

    let sealed_in_run = || bed.sql("select plan #> '{request,session,env}' from runs");
    let before = sealed_in_run();
    bed.run("paddock secret rotate-key; sed -i 1d up/server/secrets.keys").ok();
    assert_ne!(sealed_in_run(), before);
    let values = ["s", "twin"].map(|name| bed.ssh(name, "echo $KEY").ok());
    assert_eq!(values, ["hunter2", "hunter3"]);
}
