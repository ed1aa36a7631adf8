//! Dev containers, and runs in a project's own environment. The image has busybox and musl, and so no git.

use paddock_tests::{Testbed, eventually};
use serde_json::json;

const DOCKERFILE: &str = r#"
FROM registry.origin.test:5000/musl:1 AS dev
RUN ["/bin/busybox", "--install", "-s", "/bin"]
ARG NAME=nobody
RUN mkdir -p /etc /home/$NAME /tmp && chmod 1777 /tmp && chown 1000:1000 /home/$NAME \
    && printf "root:x:0:0::/root:/bin/sh\n$NAME:x:1000:1000::/home/$NAME:/bin/sh\n" >/etc/passwd \
    && printf "root:x:0:\n$NAME:x:1000:\n" >/etc/group && echo 'export FROM_PROFILE=yes' >/home/$NAME/.profile
COPY version.txt /
LABEL devcontainer.metadata="[{\"remoteUser\": \"$NAME\", \"onCreateCommand\": \"echo image >>~/order\"}]"

FROM dev AS run
RUN printf '#!/bin/sh\necho old node; exit ${1+1}\n' >/opt/bin/node && chmod +x /opt/bin/node
ENV npm_config_registry=https://packages.origin.test/files/npm
USER 1000

FROM dev AS release
COPY . /app
"#;

const WITH_FEATURES: &str = r#"// The project's container.
{
    "build": {"dockerfile": "../Dockerfile", "target": "dev", "args": {"NAME": "${localEnv:LEAK:dev}"}},
    "features": {
        "https://www.origin.test/files/devcontainer-feature-archive.tgz": {},
        "./local": {},
        "registry.origin.test:5000/features/tool:1": {"word": "chosen"}, /* needs another */
    },
    "containerEnv": {"TOP": "${containerWorkspaceFolder}", "LEAK": "${localEnv:LEAK}"},
    "remoteEnv": {"PATH": "${containerEnv:PATH}:/last"},
    "initializeCommand": "touch ran-here",
    "mounts": ["source=cache,target=${containerWorkspaceFolder}/cache,type=volume"],
    "onCreateCommand": ["sh", "-c", "echo \"$0\" >>~/order", "on $create"],
    "updateContentCommand": "cat version.txt >>~/order",
    "postCreateCommand": {"a": "until [ -e cache/b ]; do sleep 0.1; done; echo post >>~/order", "b": ["touch", "cache/b"]},
    "postStartCommand": "echo start $(whoami) $TOP $(hostname) >>~/order",
}
"#;

/// A testbed with the checkout `app`.
fn testbed() -> Testbed {
    let bed = Testbed::standin();
    bed.start_registries();
    bed.run(include_str!("devcontainers/publish.sh")).ok();
    bed.write("app/Dockerfile", DOCKERFILE);
    bed.run(
        "cd app; git init -qb main; git config user.name Tester; git config user.email tester@a.test
         echo one >version.txt; echo .env >.gitignore; echo hunter2 >.env",
    )
    .ok();
    bed
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_template_has_the_features_user_variables_and_commands_of_a_dev_container() {
    let bed = testbed();
    let file = "app/.devcontainer/devcontainer.json";
    bed.write(file, format!("\u{feff}{}", WITH_FEATURES.replace('\n', "\r\n")));
    let build = |flags: &str| {
        bed.run(&format!(
            "cd app; LEAK=hunter2 paddock template build app --devcontainer --cpus 1 --memory 512M --disk 1G {flags}"
        ))
    };
    build("--allow www.origin.test").fails_with(&["registry.origin.test"]);
    let built = build("--allow www.origin.test --allow registry.origin.test:5000");
    for named in ["`initializeCommand` is not supported", "`mounts` is not", "\"LEAK\""] {
        assert!(built.stderr.contains(named), "{built:#?}");
    }
    built.ok();
    bed.run("test ! -e app/ran-here").ok();

    bed.run("paddock create app --template app").ok();
    let look = |script: &str| bed.run(&format!("paddock exec app -- sh -c '{script}'")).ok();
    assert_eq!(look("cat /installed"), "needed dev\ntool chosen dev\nlocal dev\narchive dev");
    assert_eq!(
        eventually(|| look("cat ~/order"), |order| order.contains("start")),
        "image\non $create\none\nfeature\npost\nstart dev /workspace/repo app"
    );
    assert_eq!(
        look(
            "echo $USER $PWD $TOP ${LEAK-unset} $FROM_PROFILE; git status -s; ls .env 2>/dev/null || :"
        ),
        "dev /workspace/repo /workspace/repo unset yes\n?? cache/"
    );
    assert!(look("echo $PATH").starts_with("/opt/tool:/opt/bin:/bin:"));
    assert!(look("echo $PATH").contains(":/last"));

    bed.write(file, r#"{"dockerComposeFile": "compose.yml", "service": "app"}"#);
    build("").fails_with(&["Compose", "not supported"]);
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_run_and_its_agent_work_in_the_projects_image_which_is_built_only_when_its_files_change() {
    let bed = testbed();
    let preset = r#"-d '{"allow": ["packages.origin.test"]}'"#;
    bed.api("$PADDOCK_TOKEN", "PUT", "/v1/presets/npm", preset);
    bed.write("scribe.toml", "package = 'scribe@1.0.0'\ncommand = ['scribe']");
    bed.run("paddock profile set scribe scribe.toml").ok();
    let keys = "repo = '.'\ncpus = 1\nmemory = '512M'\ndisk = '1G'\n";
    let image = "target = 'run'\nbuild_args = { NAME = 'dev' }\n";
    bed.write("app/paddock.toml", format!("{keys}{image}dockerfile = 'Dockerfile'"));
    let start = |name: &str, flags: &str| {
        bed.run(&format!("cd app; git add .; git commit -qm {name}; paddock run {name} {flags}"))
    };
    let log = |name: &str| bed.run(&format!("paddock logs {name}")).ok();

    start("first", "--agent scribe --prompt Write --check 'grep -x dev notes.txt'").ok();
    bed.report("first", "succeeded");
    assert!(bed.run("paddock diff first").ok().contains("+dev\n+old node\n+v2"));
    assert_eq!(log("first").matches("==> building env-").count(), 2);

    bed.write("app/other.txt", "Only a stage after the target copies this.");
    start("same", "--allow www.origin.test -- grep one /version.txt").ok();
    bed.report("same", "succeeded");
    assert!(log("same").contains("Dockerfile has not changed"), "{}", log("same"));

    bed.write("app/version.txt", "two\n");
    let commands = json!({
        "build": {"dockerfile": "Dockerfile"},
        "postCreateCommand": "git log -1 --format=%s >~/seen; cat /version.txt >>~/seen",
        "postAttachCommand": "code README.md",
    });
    bed.write("app/.devcontainer.json", commands.to_string());
    bed.write("app/paddock.toml", format!("{keys}{image}devcontainer = true"));
    start("container", "--setup 'echo setup >>~/seen' -- sh -c 'cp ~/seen ~/order .'").ok();
    bed.report("container", "succeeded");
    let diff = bed.run("paddock diff container").ok();
    assert!(diff.contains("+container\n+two\n+setup") && diff.contains("+image"), "{diff}");

    let steps = "install = 'test ! -e ~/seen'\nsetup = 'echo setup >>~/seen'";
    bed.write("app/paddock.toml", format!("{keys}{image}devcontainer = true\n{steps}"));
    bed.run("cd app; paddock work --name day").ok();
    assert_eq!(bed.run("paddock exec day -- sh -c 'cat ~/seen'").ok(), "container\ntwo\nsetup");

    let fetching = "FROM registry.origin.test:5000/musl:1\nRUN wget http://denied.test/x";
    bed.write("app/Fetching", fetching);
    start("denied", "--dockerfile Fetching -- true").fails_with(&[
        "environment could not be built",
        "403",
        "--allow denied.test",
    ]);
    assert_eq!(bed.report("denied", "failed")["denied"][0]["destination"], "denied.test");
    bed.write("app/paddock.toml", format!("{keys}dockerfile = 'Fetching'"));
    bed.run("cd app; paddock work --name denied-day")
        .fails_with(&["denied denied.test", "add `--allow denied.test`"]);
}
