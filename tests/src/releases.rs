//! What a release leaves in `tests/releases/VERSION`, for every later one to open.

use std::{collections::BTreeSet, path::Path, process::Command};

use serde_json::Value;

use crate::{Testbed, Tier, quote};

const USE_EVERYTHING: &str = r#"
size='--cpus 1 --memory 512M --disk 2G'
printf 'presets = ["anthropic"]\nallow = ["www.origin.test"]\n[[http]]\ndestination = "*.a.test"\nmethods = ["GET"]\n' >web.toml
paddock policy set web; paddock policy default web
echo real-value | paddock secret set key --to api.origin.test --env KEY
paddock user create auditor --team default --role auditor; paddock volume create cache --size 1G
paddock webhook set hook https://www.origin.test/app/hook
paddock create running $size --secret key --label kept=yes --volume cache:/data
ssh running@gateway 'curl -s https://www.origin.test; curl -s http://denied.test'; ssh -tt running@gateway echo recorded
paddock create paused $size; paddock snapshot create paused first; paddock pause paused
paddock create deleted $size; paddock rm deleted
paddock run night --repo github.com/acme/web $size --check true -- sh -c 'echo new >notes.txt'; paddock wait night; paddock rm night
until paddock audit running | grep recording; do sleep 0.2; done
"#;

/// Disks are plain ext4 and large, so only their names are kept.
const SAVE: &str = r#"
pg_dump -h $PADDOCK_DIR/postgres -U paddock --no-owner --no-privileges postgres | grep -v '^\\\(un\)\?restrict' | gzip -n >$to/database.sql.gz
tar -C up/server -czf $to/server.tar.gz admin.token audit.key secrets.keys objects
cd up/host; mkdir ../saved
find identity.json sessions spool egress/spool store/{sessions,snapshots,volumes} -name run -prune -o -type f -print |
    xargs cp --parents --attributes-only -p -t ../saved
cd ../saved; find . -type f ! -name '*.ext4' -exec cp -p ../host/{} {} ';'
tar -czf $to/host.tar.gz *
"#;

impl Testbed {
    pub fn save_release(folder: &Path) {
        let bed = Self::start("release", Tier::StandIn);
        let save = |script: &str| {
            bed.run(&format!("to={}; mkdir -p $to; {script}", quote(&folder.to_string_lossy())))
                .ok()
        };
        bed.start_providers();
        bed.run(USE_EVERYTHING).ok();
        save(
            "paddock audit running --export $to/running.audit; paddock audit --public-key >$to/audit.pub",
        );
        // With the server away, this request's events stay in the spool.
        let id = bed.run("paddock show running --json").json()["id"].clone();
        let outer = bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
        bed.signal("server", "KILL");
        bed.run(&format!("nsenter -t $(pgrep -P {outer}) -n curl -s http://spooled.test")).ok();
        save(SAVE);
        bed.write(
            "interface.txt",
            interface().into_iter().map(|line| line + "\n").collect::<String>(),
        );
        save("cp interface.txt $to");
    }
}

/// Every command, flag, route, parameter and JSON field of this build, one to a line.
pub fn interface() -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    add_commands(&[], &mut lines);
    let api: Value = serde_json::from_str(&paddock(&["serve", "--openapi"])).unwrap_or_default();
    for (path, methods) in api["paths"].as_object().into_iter().flatten() {
        for (method, operation) in methods.as_object().into_iter().flatten() {
            let route = format!("{} {path}", method.to_uppercase());
            let names = operation["parameters"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|it| it["name"].as_str());
            lines.extend(names.map(|name| format!("{route} {name}")).chain([route.clone()]));
        }
    }
    for (name, schema) in api["components"]["schemas"].as_object().into_iter().flatten() {
        add_fields(name, schema, &mut lines);
    }
    lines
}

fn paddock(arguments: &[&str]) -> String {
    let ran = Command::new(Testbed::programs().join("paddock")).args(arguments).output();
    String::from_utf8_lossy(&ran.unwrap_or_else(|error| panic!("{error}")).stdout).into_owned()
}

fn add_commands(words: &[&str], lines: &mut BTreeSet<String>) {
    let (help, command) =
        (paddock(&[words, &["-h"]].concat()), [&["paddock"], words].concat().join(" "));
    let section = |title: &'static str| {
        help.lines()
            .skip_while(move |line| *line != title)
            .skip(1)
            .take_while(|line| !line.is_empty())
    };
    let flags = section("Options:").flat_map(|line| {
        line.split([' ', ','])
            .filter(|word| !word.is_empty())
            .take_while(|word| word.starts_with('-'))
    });
    lines.extend(
        flags
            .filter(|flag| !["-h", "--help"].contains(flag))
            .map(|flag| format!("{command} {flag}")),
    );
    for verb in section("Commands:")
        .filter_map(|line| line.split_whitespace().next())
        .filter(|verb| *verb != "help")
    {
        add_commands(&[words, &[verb]].concat(), lines);
    }
    lines.insert(command);
}

fn add_fields(name: &str, schema: &Value, lines: &mut BTreeSet<String>) {
    lines.extend(
        schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(field, _)| format!("{name}.{field}")),
    );
    lines.extend(
        schema["enum"].as_array().into_iter().flatten().map(|value| format!("{name} {value}")),
    );
    for part in ["allOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten() {
        add_fields(name, part, lines);
    }
}
