//! Bad input gets its cause and a remedy, and leaves nothing behind.

use paddock_tests::Testbed;

#[test]
fn a_bad_create_says_why_and_leaves_nothing() {
    let bed = Testbed::standin();
    bed.create_session("taken", "");
    for (arguments, words) in [
        ("my_session", &["not a valid name", "letters, digits"][..]),
        ("new", &["reserved", "Choose another"]),
        ("TAKEN", &["already has a session taken", "Choose another name"]),
        ("x --memory lots", &["not a size", "such as 512M"]),
        ("x --memory 4", &["not a size", "a unit"]),
        ("x --memory 1M", &["memory cannot be 1M", "from 256M"]),
        ("x --cpus 0", &["cpus cannot be 0", "from 1 to 32"]),
        ("x --disk 9T", &["disk cannot be", "Choose"]),
        ("x --memory 512G", &["no host has room", "Ask for less"]),
        ("x --allow https://example.com/api", &["not a valid rule", "no path", "Write one like"]),
        ("x --allow '*'", &["not a valid rule"]),
        ("x --template nope", &["no template nope", "paddock template ls"]),
        ("x --env 'A B=c'", &["variable \"A B\" is not valid"]),
        ("x --env A", &["KEY=VALUE"]),
    ] {
        bed.run(&format!("paddock create {arguments}")).fails_with(words);
    }
    assert_eq!(bed.run("paddock ls --all --json").json().as_array().unwrap().len(), 1);
    assert_eq!(bed.on_host("ls sessions | wc -l").ok(), "1");
    bed.run("paddock rm missing .. taken").fails_with(&["no session \"missing\"", "paddock ls"]);
    assert_eq!(bed.state("taken"), "deleted");
}

#[test]
fn a_mistake_in_a_configuration_file_is_shown_with_its_line() {
    let bed = Testbed::shared();
    bed.write("bad.toml", "\u{feff}# saved on Windows\r\nlisten_on = \"127.0.0.1:1\"\r\n");
    for command in ["serve", "host serve"] {
        bed.run(&format!("paddock {command} --config bad.toml")).fails_with(&[
            "bad.toml",
            "line 2",
            "unknown field `listen_on`",
        ]);
    }
    bed.run("paddock serve --config up/run/server.toml")
        .fails_with(&["127.0.0.1:7420", "change `listen`"]);
}
