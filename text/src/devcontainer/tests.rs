use serde_json::json;

use super::*;

fn parse(json: Value) -> Result<Config, String> {
    Config::parse(&json.to_string())
}

#[test]
fn comments_and_trailing_commas_go_and_strings_stay() {
    let text = "\u{feff}// é\r\n{ /* a \"b */ \"image\": \"a.test//b\\\\\", // c\r\n\
                \"name\": \"/* \\\" ,] */\", \"capAdd\": [\"x\", /**/ ], }// end";
    let plain: Value = serde_json::from_str(&Config::parse(text).unwrap().to_json()).unwrap();
    assert_eq!(plain, json!({"image": "a.test//b\\", "name": "/* \" ,] */", "capAdd": ["x"]}));
}

#[test]
fn a_fault_is_named_with_its_line_or_its_key() {
    for (text, words) in [
        ("/* one\ntwo */ {\n\"image\" \"a\"}", "line 3 column 9"),
        ("{\"image\": \"a\"} /* open", "line 1"),
        ("{\"image\": \"open", "EOF"),
        ("[]", "not a JSON object"),
        ("{}", "needs `image` or `build.dockerfile`"),
        (r#"{"dockerComposeFile": "c.yml", "service": "app"}"#, "Compose"),
        (r#"{"image": "a", "remoteUser": 5}"#, "`remoteUser`"),
        (r#"{"image": "a", "features": ["b"]}"#, "`features`"),
        (r#"{"image": "a", "postCreateCommand": {"b": {}}}"#, "`postCreateCommand`"),
        (r#"{"image": "a", "hostRequirements": {"memory": "lots"}}"#, "like \"8gb\""),
        (r#"{"image": "a", "hostRequirements": {"storage": "99999999tb"}}"#, "like \"8gb\""),
    ] {
        let fault = Config::parse(text).unwrap_err();
        assert!(fault.contains(words), "{text}: {fault}");
    }
}

#[test]
fn a_dockerfile_is_read_in_both_spellings_and_gets_no_variable_of_this_machine() {
    let arguments = json!({"A": "${localEnv:PATH}", "B": "${env:HOME:http://b}/${other}", "C": 3});
    let build = json!({"dockerfile": "ci/Dockerfile", "target": "dev", "args": arguments});
    let config = parse(json!({"build": build})).unwrap();
    let expected = [("A", ""), ("B", "http://b/${other}"), ("C", "3")];
    assert_eq!(
        config.base,
        Base::Dockerfile {
            path: "ci/Dockerfile".to_owned(),
            context: "ci".to_owned(),
            target: Some("dev".to_owned()),
            arguments: expected.iter().map(|(a, b)| (a.to_string(), b.to_string())).collect(),
        }
    );
    assert!(config.notes()[0].contains("\"HOME\", \"PATH\""), "{:?}", config.notes());

    let older = parse(json!({"dockerFile": "Dockerfile", "context": ".."})).unwrap();
    assert!(matches!(older.base, Base::Dockerfile { context, .. } if context == ".."));
}

#[test]
fn every_key_that_asks_in_vain_is_named() {
    let config = parse(json!({
        "image": "a", "name": "b", "privileged": true, "overrideCommand": true, "appPort": [],
        "initializeCommand": "id", "mounts": ["c"], "runArgs": ["d"], "postcreatecommand": "e",
        "build": {"options": ["f"]}, "hostRequirements": {"cpus": 4, "memory": "8GB", "gpu": true},
    }))
    .unwrap();
    let notes = config.notes();
    let named = [
        "initializeCommand",
        "mounts",
        "runArgs",
        "postcreatecommand",
        "build.options",
        "hostRequirements.gpu",
    ];
    assert_eq!(notes.len(), named.len(), "{notes:#?}");
    assert!(named.iter().all(|key| notes.concat().contains(key)), "{notes:#?}");
    assert_eq!((config.size.cpus, config.size.memory_mib), (Some(4), Some(Mebibytes::gib(8))));
}
