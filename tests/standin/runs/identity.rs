//! `paddock me`: whose commits git makes in sessions and runs.

use paddock_tests::{Testbed, quote};

const NAME: &str = r#"Zoë "Z" \ $(id); #1"#;
const COMMIT: &str =
    "git init -q r; git -C r commit -qm A --allow-empty; git -C r log -1 --format='%an <%ae>'";

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_persons_identity_follows_them_and_gives_way_to_gits_own_configuration() {
    let bed = Testbed::standin();
    bed.start_providers();
    let (_, as_maker) = bed.add_user("maker", "default", "member");
    let (_, as_peer) = bed.add_user("peer", "default", "member");
    bed.run("paddock user email maker login@a.test").ok();
    let author = |who: &str, session: &str| {
        bed.run(&format!("{who} paddock exec {session} -- sh -ec {}", quote(COMMIT))).ok()
    };
    bed.run(&format!("{as_maker} paddock create mine")).ok();
    assert_eq!(author(&as_maker, "mine"), "maker <login@a.test>");

    let waiting = "until git config user.email | grep -q new; do sleep 0.1; done; sudo git config user.email >seen";
    bed.run(&format!(
        "{as_maker} paddock exec mine -- setsid -f sh -c {} >/dev/null 2>&1",
        quote(&format!("exec >/dev/null 2>&1; {waiting}"))
    ))
    .ok();
    bed.run(&format!(
        "{as_maker} paddock me set --name {}; paddock me set --email new@a.test",
        quote(NAME)
    ))
    .ok();
    let makers = format!("{NAME} <new@a.test>");
    assert_eq!(bed.run(&format!("ssh mine@maker-gateway {}", quote(COMMIT))).ok(), makers);
    assert_eq!(bed.wait_until("paddock exec mine -- grep . seen"), "new@a.test");
    assert_eq!(bed.run(&format!("{as_maker} paddock me --json")).json()["name"], NAME);
    assert!(bed.run("paddock team show default").ok().contains("login@a.test"));
    bed.run("paddock me set --name $'a\\n[core]'").fails_with(&["one line"]);

    assert_eq!(author(&as_peer, "mine"), "peer <peer@paddock.invalid>");
    bed.run(&format!("{as_peer} paddock fork mine theirs")).ok();
    assert_eq!(author(&as_peer, "theirs"), "peer <peer@paddock.invalid>");
    assert_eq!(author(&as_maker, "mine"), makers);
    bed.run("paddock exec mine -- sudo git config --system user.name Image").ok();
    bed.run("paddock exec mine -- git -C r config user.email repo@a.test").ok();
    assert_eq!(author(&as_maker, "mine"), "Image <repo@a.test>");

    for (name, repo, expected) in [
        ("by-address", "github.com/acme/web", &*makers),
        ("by-folder", ".", "Tester <tester@a.test>"),
    ] {
        let run = format!("paddock run {name} --repo {repo} --cpus 1 --memory 512M -- touch new");
        let log = format!(
            "paddock wait {name} >&2; git log -1 --format='%an <%ae>' $(paddock pull {name})"
        );
        assert_eq!(bed.run(&format!("{as_maker} cd web; {run} >&2; {log}")).ok(), expected);
    }
    let reset = bed.run(&format!("{as_maker} paddock me reset --json")).json();
    assert_eq!(reset["email"], "login@a.test");
}
