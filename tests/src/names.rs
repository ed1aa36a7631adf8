//! The names that users write programs against, and which of them the changelog lets go.
//!
//! A name is one line, in one of these forms. A field is named by where it appears in a route's
//! JSON, so the Rust types and the schemas behind it can change freely.
//!
//! ```text
//! paddock create
//! paddock create --allow
//! GET /v1/sessions
//! GET /v1/sessions parameter limit
//! POST /v1/sessions request policy allow
//! GET /v1/sessions response items state running
//! ```

use std::{collections::BTreeSet, process::Command};

use serde_json::Value;

use crate::Testbed;

/// Every command, flag, route, parameter, JSON field and fixed value of this build.
pub fn current() -> BTreeSet<String> {
    let api = serde_json::from_str(&paddock(&["serve", "--openapi"]));
    let mut names = of_api(&api.unwrap_or_else(|error| panic!("{error}")));
    add_commands(&[], &mut names);
    names
}

fn of_api(api: &Value) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (path, methods) in entries(&api["paths"]) {
        for (method, operation) in entries(methods) {
            let route = format!("{} {path}", method.to_uppercase());
            for parameter in elements(&operation["parameters"]) {
                let name = format!("{route} parameter {}", text(&parameter["name"]));
                add_fields(api, &name, &parameter["schema"], &[], &mut names);
                names.insert(name);
            }
            let responses = entries(&operation["responses"]).map(|(_, body)| ("response", body));
            for (direction, body) in responses.chain([("request", &operation["requestBody"])]) {
                for (_, content) in entries(&body["content"]) {
                    let place = format!("{route} {direction}");
                    add_fields(api, &place, &content["schema"], &[], &mut names);
                }
            }
            names.insert(route);
        }
    }
    names
}

/// `within` has the references that led here, so that a schema which contains itself ends.
fn add_fields(
    api: &Value,
    place: &str,
    schema: &Value,
    within: &[&str],
    names: &mut BTreeSet<String>,
) {
    if let Some(reference) = schema["$ref"].as_str().filter(|it| !within.contains(it)) {
        let target = api.pointer(&reference[1..]).unwrap_or_else(|| panic!("{reference}"));
        add_fields(api, place, target, &[within, &[reference]].concat(), names);
    }
    for (field, inner) in entries(&schema["properties"]) {
        let name = format!("{place} {field}");
        add_fields(api, &name, inner, within, names);
        names.insert(name);
    }
    names.extend(elements(&schema["enum"]).map(|value| format!("{place} {}", text(value))));
    let variants = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|key| elements(&schema[key]));
    let contents = ["items", "additionalProperties"].into_iter().filter_map(|key| schema.get(key));
    for inner in variants.chain(contents) {
        add_fields(api, place, inner, within, names);
    }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn paddock(arguments: &[&str]) -> String {
    let ran = Command::new(Testbed::programs().join("paddock")).args(arguments).output();
    String::from_utf8_lossy(&ran.unwrap_or_else(|error| panic!("{error}")).stdout).into_owned()
}

fn add_commands(words: &[&str], names: &mut BTreeSet<String>) {
    let help = paddock(&[words, &["-h"]].concat());
    let command = [&["paddock"], words].concat().join(" ");
    // Each row of the help is indented, and starts with a flag, a command, an argument or an example's `$`.
    for row in help.lines().filter_map(|line| line.strip_prefix("  ")) {
        let row_words = row.split([' ', ',']).filter(|word| !word.is_empty());
        let flags = row_words.take_while(|word| word.starts_with('-'));
        let flags = flags.filter(|flag| !["-h", "--help"].contains(flag));
        names.extend(flags.map(|flag| format!("{command} {flag}")));
        let verb = row.split(' ').next().unwrap_or_default();
        if verb.starts_with(char::is_lowercase) && verb != "help" {
            add_commands(&[words, &[verb]].concat(), names);
        }
    }
    names.insert(command);
}

/// Whether an entry under "Removed", in a section newer than `release`, gives this name as code.
///
/// A command or a route goes by its whole name, and takes all that belongs to it. A flag, parameter,
/// field or value goes by its own word: from the commands or routes that the same entry names, or
/// from all if the entry names none.
pub fn is_removal_announced(changelog: &str, release: &str, name: &str) -> bool {
    let is_route = !name.starts_with("paddock");
    let (owner, parts) =
        match name.match_indices(if is_route { " " } else { " -" }).nth(is_route.into()) {
            Some((end, _)) => (&name[..end], &name[end + 1..]),
            None => (name, ""),
        };
    // The first word after a route only says where the name appears.
    let parts: Vec<&str> = parts.split(' ').skip(is_route.into()).collect();
    removals(changelog, release).any(|entry| {
        let code: Vec<&str> = entry.split('`').skip(1).step_by(2).collect();
        let (owners, words): (Vec<&str>, Vec<&str>) = code.iter().partition(|it| it.contains(' '));
        let is_within = |other: &&str| format!("{name} ").starts_with(&format!("{other} "));
        if words.is_empty() {
            return owners.iter().any(is_within);
        }
        words.iter().any(|word| parts.contains(word))
            && (owners.is_empty() || owners.contains(&owner))
    })
}

/// What each entry says has gone, which is its first sentence. The upgrade step follows that.
fn removals<'a>(changelog: &'a str, release: &str) -> impl Iterator<Item = &'a str> {
    let (newer, _) = changelog
        .split_once(&format!("\n## {release}\n"))
        .unwrap_or_else(|| panic!("the changelog has no section for {release}"));
    let lists = newer.split("\n#").filter_map(|section| section.strip_prefix("## Removed\n"));
    lists
        .flat_map(|list| list.split("\n- "))
        .filter_map(|entry| entry.split(". ").next()?.split(".\n").next())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_keeps_its_name_when_its_schema_is_renamed() {
        let api = |schema: &str| {
            let reference = json!({"$ref": format!("#/components/schemas/{schema}")});
            let body = json!({"content": {"application/json": {"schema": reference}}});
            let fields = json!({"state": {"enum": ["on"]}, "children": {"items": reference}});
            of_api(&json!({
                "paths": {"/x": {"get": {"responses": {"200": body}}}},
                "components": {"schemas": {schema: {"properties": fields}}},
            }))
        };
        assert_eq!(api("Old"), api("New"));
        assert_eq!(
            Vec::from_iter(api("Old")),
            [
                "GET /x",
                "GET /x response children",
                "GET /x response state",
                "GET /x response state on"
            ]
        );
    }

    #[test]
    fn only_a_newer_entry_under_removed_lets_a_name_go() {
        let changelog =
            "# Changelog\n\n## Unreleased\n\n### Added\n\n- `paddock added`\n\n### Removed\n
- `paddock gone`. Use `paddock kept`.
- `--flag` of `paddock create`.
- `GET /v1/gone`.
- The field `field`.\n\n## 0.1.0\n\n### Removed\n\n- `paddock earlier`.\n";
        for (name, expected) in [
            ("paddock gone", true),
            ("paddock gone ls --json", true),
            ("paddock create --flag", true),
            ("GET /v1/gone response id", true),
            ("GET /v1/kept response items field inner", true),
            ("paddock goner", false),
            ("paddock kept", false),
            ("paddock added", false),
            ("paddock earlier", false),
            ("paddock create", false),
            ("paddock create --other", false),
            ("paddock run --flag", false),
            ("POST /v1/gone", false),
            ("GET /v1/kept response items", false),
        ] {
            assert_eq!(is_removal_announced(changelog, "0.1.0", name), expected, "{name}");
        }
    }
}
