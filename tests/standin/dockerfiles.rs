//! Templates from Dockerfiles, and what an image says of its user and its folder.

use paddock_protocol::secret::Binding;
use paddock_tests::{Outcome, Testbed, UNLISTED, heavy};
use serde_json::json;

const MUSL: &str = "registry.origin.test:5000/musl:1";

fn build(bed: &Testbed, name: &str, flags: &str) -> Outcome {
    let size = "--cpus 1 --memory 512M --disk 1G";
    bed.run(&format!("paddock template build {name} --dockerfile app/Dockerfile {size} {flags}"))
}

fn write_dockerfile(bed: &Testbed, text: &str) {
    bed.run("mkdir -p app").ok();
    bed.write("app/Dockerfile", text.replace("MUSL", MUSL));
}

/// Runs a script in a new session of the template.
fn in_session(bed: &Testbed, template: &str, script: &str) -> String {
    let session = bed.run(&format!("paddock create --template {template} --json")).json();
    bed.ssh(session["name"].as_str().unwrap_or_default(), script).ok()
}

fn log_of(built: Outcome) -> String {
    let log = built.stderr.clone();
    built.ok();
    log
}

const STAGES: &str = r#"# syntax=docker/dockerfile:1
ARG IMAGE=nothing
FROM registry.origin.test:5000/${IMAGE}:1 AS Fetch
ARG WORD
RUN --mount=type=cache,target=/cache wget -qO /fetched http://www.origin.test && \
    echo "$WORD" >>/fetched
RUN echo discarded >/discarded

FROM MUSL AS app
COPY --link --from=fetch /fetched /
WORKDIR /app
COPY --chown=7:8 . src
COPY <<EOF /heredoc
FROM is text here
EOF
ENV MODE=test
USER 1234:5678
ENTRYPOINT ["never"]

FROM registry.origin.test:5000/missing:1
"#;

#[test]
fn a_dockerfile_is_built_under_a_policy_and_then_cached() {
    let bed = Testbed::standin();
    bed.start_registries();
    write_dockerfile(&bed, &format!("\u{feff}{}", STAGES.replace('\n', "\r\n")));
    bed.run(
        "cd app; echo UNSHOWN >.env; printf '.*\\nDockerfile' >.dockerignore; echo SHIPPED >kept",
    )
    .ok();
    let flags = "--target app --build-arg IMAGE=musl --build-arg WORD=given";
    build(&bed, "web", flags).fails_with(&["403", "--allow www.origin.test"]);

    let flags = format!("{flags} --allow www.origin.test");
    let log = log_of(build(&bed, "web", &flags));
    assert!(log.contains("RUN echo discarded") && log.contains("ENTRYPOINT is not used"), "{log}");
    let facts = "echo $(id -u):$(id -g) $PWD $MODE $FLAVOUR $(sudo -n id -u); cat /fetched /heredoc
                 ls -A src; stat -c %u:%g src/kept; touch new /workspace/new ~/new
                 for gone in /discarded /build /cache /usr/bin/buildah; do [ ! -e $gone ] || echo $gone; done";
    assert_eq!(
        in_session(&bed, "web", facts),
        "1234:5678 /app test musl 0\nwww.origin.test at 198.51.100.10\ngiven\nFROM is text here\nkept\n7:8"
    );
    let uploaded =
        "find up/server/objects -type f | xargs zstdcat | grep -aoE 'SHIPPED|UNSHOWN' | sort -u";
    assert_eq!(bed.run(uploaded).ok(), "SHIPPED");

    bed.run("echo changed >>app/.env; touch app/kept").ok();
    let log = log_of(build(&bed, "web", &flags));
    assert!(log.contains("Dockerfile (cached)") && !log.contains("Starting"), "{log}");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_dockerfile_is_built_again_when_what_it_reads_changes() {
    let bed = Testbed::standin();
    bed.start_registries();
    write_dockerfile(&bed, "FROM MUSL\nARG A\nCOPY file /\nRUN echo $A >/argument");
    let definition = "dockerfile = 'app/Dockerfile'\ncontext = '.'\nbuild_args = { A = 'a' }
                      env = { FLAVOUR = 'own' }\nsteps = [{ run = 'echo $PWD >/step' }]";
    let facts = |definition: &str| {
        bed.build_template("t", definition).ok();
        in_session(
            &bed,
            "t",
            "echo $(cat /file /argument /step) $FLAVOUR $USER $(ls /opt/bin /bin/busybox)",
        )
    };
    bed.write("file", "1\n");
    assert_eq!(facts(definition), "1 a /workspace own agent /bin/busybox /opt/bin: hello");
    bed.write("file", "2\n");
    assert!(facts(definition).starts_with("2 a "));
    assert!(facts(&definition.replace("'a'", "'b'")).starts_with("2 b "));

    bed.run(&format!("skopeo copy -q --insecure-policy docker-archive:glibc.tar docker://{MUSL}"))
        .ok();
    let log = log_of(bed.run("paddock template build t"));
    assert!(!log.contains("(cached)"), "{log}");
    let log = log_of(bed.run("rm -r app file; paddock template rebuild t"));
    assert!(log.contains("COPY file /"), "{log}");
}

const FEATURES: &str = r#"
FROM scratch AS files
ADD packed.tar.gz /unpacked/
ADD --chmod=600 https://www.origin.test/page /

FROM registry.origin.test:5000/musl@DIGEST
COPY --from=0 / /
COPY --from=registry.origin.test:5000/glibc:1 /old/new /from-image
COPY alias outside /links/
SHELL ["/bin/sh", "-ec"]
RUN --mount=type=bind,source=real,target=/real --mount=type=tmpfs,target=/scratch cat /real/a >/bound
RUN --mount=from=files,target=/files --mount=type=ssh ls /files >/listed
RUN --network=none ! wget -q http://www.origin.test
RUN cat << 'END' >/script && chmod 4755 /script && ln /script /same
# $kept
END
RUN <<END
#!/bin/sh
echo shebang >/shebang
END
RUN echo 'app:x:100:101::/nonexistent:/sbin/nologin' >>/etc/passwd; echo 'staff:x:50:' >>/etc/group
USER app:staff
WORKDIR /srv/app
EXPOSE 80
VOLUME /data
CMD ["never"]
"#;

#[test]
#[ignore = "`make test-slow` runs it"]
fn each_kind_of_instruction_works_or_is_named() {
    let bed = Testbed::standin();
    bed.start_registries();
    let digest =
        bed.run(&format!("skopeo inspect --format '{{{{.Digest}}}}' docker://{MUSL}")).ok();
    write_dockerfile(&bed, &FEATURES.replace("DIGEST", &digest));
    bed.run(
        "mkdir app/real out; echo PRIVATE >out/key; cd app; echo a >real/a; tar -czf packed.tar.gz real
         ln -s real alias; mkdir outside; ln -s $PWD/../out/key outside/key",
    )
    .ok();
    let log = log_of(build(&bed, "t", "--allow www.origin.test --build-arg UNUSED=1"));
    for words in ["type=ssh` is not", "EXPOSE is not", "VOLUME is not", "CMD is not", "[UNUSED]"] {
        assert!(log.contains(words), "{words}: {log}");
    }
    let facts = "echo $(id -un):$(id -gn) $HOME $PWD; stat -c '%a %h' /page /same; ls /from-image
                 cat /unpacked/real/a /links/a /bound /listed /script /shebang; cat /links/key || echo dangling
                 sudo -u agent V=1 sh -c 'echo $(id -un) $V $HOME'; sudo -i pwd";
    assert_eq!(
        in_session(&bed, "t", facts),
        "app:staff /home/app /srv/app\n600 1\n4755 2\n/from-image\na\na\na\npage\nunpacked\n# $kept\nshebang\n\
         dangling\nagent 1 /home/agent\n/root"
    );

    let packets = bed.packets_seen();
    write_dockerfile(&bed, &format!("FROM {UNLISTED}:5000/musl:1"));
    build(&bed, "bad", "").fails_with(&["private or local"]);
    assert_eq!(bed.packets_seen(), packets);
    for (text, words) in [
        ("FROM registry.origin.test:5000/musl:2", &["musl:2", "no such image"][..]),
        ("FROM --platform=linux/arm64 MUSL", &["line 1", "not supported"]),
        ("FROM MUSL\nCOPY nothing /", &["\"nothing\"", "--context"]),
        ("FROM MUSL\nRUN echo why; exit 3", &["why", "status 3"]),
        ("FROM MUSL\nRUN cat /dev/zero >/full", &["disk is full", "--disk"]),
        ("FROM MUSL\nADD http://www.origin.test/a /", &["--allow www.origin.test"]),
        ("FROM MUSL\nUSER nobody-here", &["no user nobody-here"]),
        // A registry serves the server's pulls, and stays closed to the build's own commands.
        (
            "FROM MUSL\nRUN wget http://registry.origin.test:5000",
            &["--allow registry.origin.test:5000"],
        ),
    ] {
        write_dockerfile(&bed, text);
        build(&bed, "bad", "").fails_with(words);
    }
}

const SECRETS: &str = r#"
FROM registry.origin.test:5001/musl:1 AS first
COPY context-only /
RUN echo STAGE-$(echo ONLY) >/stage-only

FROM MUSL
COPY curl /
RUN --mount=type=secret,id=key curl -sSf -H "x-api-key: $(cat /run/secrets/key)" https://api.origin.test/app/file >/dev/null
RUN --mount=type=secret,id=API_KEY,env=TOKEN --mount=type=secret,id=other --mount=from=first,target=/first <<END
set -e
echo "$TOKEN"
curl -sSf -H "x-api-key: $TOKEN" https://api.origin.test/app/variable >/dev/null
cp /etc/ssl/certs/ca-certificates.crt /copy.crt
END
RUN env >/variables
"#;

#[test]
#[ignore = "`make test-slow` runs it"]
fn no_secret_login_or_earlier_stage_reaches_the_templates_disk() {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.start_registries();
    bed.start_origins();
    write_dockerfile(&bed, SECRETS);
    bed.run(
        "echo real-value | paddock secret set key --to api.origin.test --header x-api-key --env API_KEY
         mkdir -p app/curl/{opt/bin,etc/ssl/certs}; echo CONTEXT-ONLY >app/context-only; cd app/curl
         cp /usr/bin/curl opt/bin; ldd opt/bin/curl | grep -o '/[^ ]*' | xargs cp --parents -t .
         echo '# OWN-BUNDLE' >etc/ssl/certs/ca-certificates.crt",
    )
    .ok();
    build(&bed, "t", "--secret key").fails_with(&["5001/musl:1", "access is denied"]);
    let login = "--secret key --registry-user ci <<<hunter2";
    build(&bed, "t", login).fails_with(&["Say which", "--registry"]);
    let log = log_of(build(&bed, "t", &format!("--registry registry.origin.test:5001 {login}")));
    assert!(log.contains("\"other\" is mounted, but not granted"), "{log}");
    assert_eq!(bed.read("seen.log").matches("real-value").count(), 2);

    let search = |text: &str| {
        bed.on_host(&format!("grep -laF {text} store/snapshots/*/disk.ext4 || true")).ok()
    };
    assert_ne!(search("OWN-BUNDLE"), "");
    let placeholder = log.lines().find(|line| line.contains(Binding::MARK)).unwrap().trim();
    let absent =
        ["real-value", placeholder, "hunter2", "Y2k6aHVudGVyMg", "STAGE-ONLY", "CONTEXT-ONLY"];
    assert_eq!(search(&format!("-e {}", absent.join(" -e "))), "");
    assert_eq!(
        in_session(&bed, "t", "cat /copy.crt; grep -i key= /variables; true"),
        "# OWN-BUNDLE"
    );
    assert!(
        !bed.run("pg_dump -h $PADDOCK_DIR/postgres -U paddock postgres").ok().contains("hunter2")
    );
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn an_images_user_and_folder_are_honoured() {
    let bed = Testbed::standin();
    bed.start_registries();
    bed.run(
        "mkdir -p users/{etc,app,root}; chmod 700 users/root; echo 1 >users/app/file
         printf 'root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\nguest:x:9:9::/:/bin/sh\n' >users/etc/passwd
         tar -C users -cf users-layer.tar .",
    )
    .ok();
    let facts = "echo $(id -u):$(id -g) $PWD $(stat -c %u /workspace) $(sudo id -u); echo 2 >>file; touch ~/new";
    for (config, definition, expected) in [
        (json!({"User": "node", "WorkingDir": "/app"}), "", "1000:1000 /app 1000 0"),
        (json!({"User": "1000:9", "WorkingDir": "/"}), "", "1000:9 /workspace 1000 0"),
        (json!({"User": "4321", "WorkingDir": "/root"}), "", "4321:0 /workspace 4321 0"),
        (json!({"WorkingDir": "/root/app"}), "", "0:0 /root/app 0 0"),
        (
            json!({"User": "node", "WorkingDir": "/app"}),
            "user = 'agent'\nworkdir = '/new'",
            "1001:1001 /new 1001 0",
        ),
    ] {
        let members = config.to_string().replace(['{', '}'], "");
        bed.run(&format!(
            "sed 's|\"Env\"|{members}, &|' archive | sh -s it musl-layer.tar users-layer.tar"
        ))
        .ok();
        bed.build_template("t", &format!("archive = 'it.tar'\n{definition}")).ok();
        assert_eq!(in_session(&bed, "t", facts), expected, "{config}");
    }
    let others = "sudo -u guest sudo true 2>&1; sudo sh -c 'ln /usr/bin/sudo /other'; sudo -u guest /other tool x 2>&1; true";
    assert_eq!(in_session(&bed, "t", others).matches("guest may not use sudo").count(), 2);
}

#[test]
fn a_templates_own_user_has_the_workspace_and_sudo() {
    let bed = Testbed::standin();
    let steps = "steps = [{ run = 'useradd --system --shell /usr/sbin/nologin node' }, { run = 'touch made', user = 'node' }]";
    bed.build_template("t", &format!("user = 'node'\n{steps}")).ok();
    bed.build_template("child", "from = 't'\nsteps = [{ run = 'touch later', user = 'agent' }]")
        .ok();
    let facts = "echo $USER $(sudo -n whoami) $(stat -c %U . made later ~); sudo -V | head -c 12";
    assert_eq!(in_session(&bed, "child", facts), "node root node node node node\nSudo version");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_run_keeps_its_repository_in_the_workspace_whatever_the_templates_user_and_folder() {
    let bed = Testbed::standin();
    bed.start_providers();
    bed.build_template("t", "user = '4321:4321'\nworkdir = '/srv/app'").ok();
    let work = "--check 'grep 4321 notes.txt' -- sh -c 'echo $(id -u) $PWD >notes.txt'";
    bed.start_run("one", &format!("--template t {work}")).ok();
    bed.report("one", "succeeded");
    assert!(bed.run("paddock diff one").ok().contains("+4321 /workspace/repo"));
}
