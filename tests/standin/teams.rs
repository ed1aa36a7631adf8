//! Roles, private sessions, scopes, quotas and ceilings.

use paddock_tests::Testbed;
use serde_json::json;

#[test]
fn a_private_session_is_hidden_from_other_members_on_every_path() {
    let bed = Testbed::standin();
    let [as_maker, as_peer, as_auditor] =
        [("maker", "member"), ("peer", "member"), ("auditor", "auditor")]
            .map(|(name, role)| bed.add_user(name, "default", role).1);
    bed.run(&format!("{as_maker} paddock create mine --private; paddock snapshot create mine v; paddock fork mine twin")).ok();
    let seen =
        |who: &str| bed.run(&format!("{who} paddock ls; paddock snapshot ls; paddock audit")).ok();
    assert!(
        !seen(&as_peer).contains("mine") && !seen(&as_peer).contains("twin"),
        "{}",
        seen(&as_peer)
    );
    assert!(seen(&as_auditor).contains("mine"));
    for command in ["show mine", "exec twin true", "audit mine", "create --from mine:v"] {
        bed.run(&format!("{as_peer} paddock {command}")).fails_with(&["there is no"]);
    }
    bed.run("ssh mine@peer-gateway true").fails_with(&["You have none"]);
    bed.run("ssh mine@auditor-gateway true").fails_with(&["an auditor only reads"]);

    let copy = bed.run(&format!("{as_maker} paddock create copy --from mine:v --json")).json();
    assert_eq!(copy["private"], true);

    bed.run(&format!("{as_maker} paddock share mine")).ok();
    bed.background("visit", "ssh mine@peer-gateway 'echo inside; sleep 600'");
    bed.wait_for_text("visit.log", "inside");
    bed.run(&format!("{as_maker} paddock unshare mine")).ok();
    bed.wait_until("! kill -0 $(cat visit.pid)");
}

#[test]
fn a_scope_narrows_even_an_admin_and_cannot_be_widened() {
    let bed = Testbed::standin();
    let [read, work] = ["read", "use"].map(|scope| {
        format!(
            "export PADDOCK_TOKEN={};",
            bed.run(&format!("paddock token create t --scope {scope}")).ok()
        )
    });
    bed.run(&format!("{work} paddock create s; paddock exec s true")).ok();
    bed.run(&format!("{read} paddock audit s; paddock host ls")).ok();
    for (who, command) in [
        (&read, "exec s true"),
        (&read, "rm s"),
        (&read, "ssh s true"),
        (&work, "token create wider"),
        (&work, "ssh-config"),
        (&work, "user create x"),
        (&work, "secret set anthropic <<<value"),
    ] {
        bed.run(&format!("{who} paddock {command}")).fails_with(&["scope"]);
    }
}

#[test]
fn no_route_leads_past_a_ceiling() {
    let bed = Testbed::standin();
    let (_, as_member) = bed.add_user("member", "default", "member");
    let member = |script: &str| bed.run(&format!("{as_member} {script}"));
    let status = |session, name| {
        bed.ssh(session, &format!("curl -s -o /dev/null -w '%{{http_code}}' https://{name}")).stdout
    };
    member("paddock create early --allow www.origin.test --allow x.a.test").ok();
    assert_eq!(status("early", "x.a.test"), "200");
    bed.write("top.toml", "allow = ['*.origin.test']");
    bed.run("paddock policy set top; paddock policy ceiling top").ok();

    bed.write(
        "wide.toml",
        "mode = 'observe'\nallow = ['*.a.test', 'www.origin.test']\nreverse_forwarding = true",
    );
    member(
        "paddock policy set wide; paddock create named --policy wide; paddock create inline --policy wide.toml
         echo value | paddock secret set key --to x.a.test --env KEY; paddock create keyed --secret key --allow www.origin.test
         paddock fork early twin",
    )
    .ok();
    for session in ["early", "named", "inline", "keyed", "twin"] {
        assert_eq!(
            [status(session, "www.origin.test"), status(session, "x.a.test")],
            ["200", "403"],
            "{session}"
        );
    }
    bed.run("ssh -o ExitOnForwardFailure=yes -R 9000:localhost:9000 named@gateway true")
        .fails_with(&["forwarding failed"]);
    member("paddock allow early y.a.test").fails_with(&["ceiling"]);
    member("paddock create --allow y.a.test").fails_with(&["ceiling"]);
    member("paddock policy set top wide.toml").fails_with(&["team owner"]);
    member("paddock policy ceiling --none").fails_with(&["team owner"]);
    bed.run("paddock policy ceiling --none").ok();
    assert_eq!(status("early", "x.a.test"), "200");
}

#[test]
fn the_cli_sets_a_teams_quota_and_removes_the_team() {
    let bed = Testbed::without_host();
    bed.run("paddock team create passing; paddock user create member --team passing").ok();
    assert!(bed.run("paddock user show member").ok().contains("passing (member)"));
    bed.run("paddock team quota passing --sessions 3 --cpus 2 --memory 4G --disk 7G").ok();
    assert_eq!(
        bed.run("paddock team show passing --json").json()["quota"],
        json!({"sessions": 3, "cpus": 2, "memory_mib": 4096, "disk_mib": 7168})
    );
    bed.run("paddock team rm passing").ok();
    assert!(!bed.run("paddock team ls; paddock user show member").ok().contains("passing"));
}

#[test]
fn the_cli_sends_its_team_only_to_routes_that_take_one() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    bed.write("it.toml", "");
    for command in [
        "template build it --team default",
        "policy suggest s --team default",
        "secret rotate-key --team default",
        "run it --team default --detach --repo a.test/b -- true",
    ] {
        bed.run(&format!("paddock {command}")).ok();
    }
}
