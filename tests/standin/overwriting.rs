//! Changes that must not replace what their sender has not seen.

use paddock_tests::Testbed;
use serde_json::json;

const ADMIN: &str = "$PADDOCK_TOKEN";

#[test]
fn what_is_meant_to_be_new_replaces_nothing() {
    let bed = Testbed::standin();
    bed.write("it.toml", "");
    for create in [
        "paddock policy set it",
        "echo value | paddock secret set it --to a.test --env A",
        "paddock template build it",
    ] {
        bed.run(&format!("{create} --new")).ok();
        bed.run(&format!("{create} --new")).fails_with(&["it already exists"]);
        bed.run(create).ok();
    }
    assert_eq!(bed.run("paddock policy show it --json").json()["version"], 2);

    bed.run("paddock team create web; paddock user create lead --team web --role owner").ok();
    bed.run("paddock team add web lead").fails_with(&["as owner", "--role member"]);
    bed.run("paddock team add default lead && paddock team add default lead").ok();
    let teams = bed.run("paddock user show lead").ok();
    assert!(teams.contains("default (member), web (owner)"), "{teams}");
}

#[test]
fn a_policys_earlier_version_comes_back_and_a_stale_save_is_refused() {
    let bed = Testbed::standin();
    bed.write("first.toml", "allow = ['a.test'] # the first");
    bed.write("second.toml", "allow = ['b.test']");
    bed.run("paddock policy set web first.toml; paddock policy set web second.toml --if-version 1")
        .ok();
    bed.create_session("s", "--policy web");
    bed.run("paddock policy set web first.toml --if-version 1").fails_with(&["is at version 2"]);
    bed.run("paddock policy restore web 7").fails_with(&["no version 7", "paddock policy ls web"]);
    assert_eq!(bed.run("paddock policy restore web 1").ok(), "web, version 3");
    assert_eq!(bed.run("paddock policy show web").ok(), "allow = ['a.test'] # the first");
    assert_eq!(bed.run("paddock show s --json").json()["policy"]["allow"], json!(["a.test"]));
}

#[test]
fn of_several_saves_from_one_version_only_one_is_taken() {
    let bed = Testbed::without_host();
    let etag = |method: &str, flags: &str| {
        let curl = format!("curl -sSf -H \"Authorization: Bearer {ADMIN}\" -o /dev/null");
        bed.run(&format!(
            "{curl} -X {method} {flags} -w '%header{{etag}}' $PADDOCK_URL/v1/policies/web"
        ))
        .ok()
    };
    let body = r#"-d '{"source": ""}'"#;
    let first = etag("PUT", body);
    assert_eq!(etag("GET", ""), first);
    let save = |tag: &str| {
        bed.api(ADMIN, "PUT", "/v1/policies/web", &format!("-H 'If-Match: {tag}' {body}")).0
    };
    let mut statuses = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| save(&first))).map(|thread| thread.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 412, 412, 412]);

    // The policy that takes the name next has a version 1 too.
    etag("DELETE", "");
    assert_eq!(save(&first), 412);
    etag("PUT", body);
    assert_eq!(save(&first), 412);
}
