//! Changes that must not replace what their sender has not seen.

use paddock_tests::Testbed;
use serde_json::json;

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
