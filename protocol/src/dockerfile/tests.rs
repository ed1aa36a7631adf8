use super::*;

fn read_with(text: &str, target: Option<&str>, args: &[(&str, &str)]) -> Result<Outline, String> {
    Outline::read(&Definition {
        dockerfile_text: Some(text.to_owned()),
        target: target.map(str::to_owned),
        build_args: args.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        ..Definition::default()
    })
}

fn read(text: &str) -> Outline {
    read_with(text, None, &[]).unwrap()
}

fn images(outline: &Outline) -> Vec<&str> {
    outline.images.keys().map(String::as_str).collect()
}

#[test]
fn only_the_stages_that_the_target_needs_are_read() {
    let text = "FROM r.test/a AS Tools\nCOPY tools /t\n\
                FROM --platform=linux/arm64 r.test/b AS unused\nCOPY secret /s\n\
                FROM r.test/c\n\
                FROM TOOLS as dev\nCOPY --link --from=2 /a /b\nRUN --mount=from=node:22,target=/n,rw=true,ro=false true\n\
                FROM r.test/d\n";
    let outline = read_with(text, Some("Dev"), &[]).unwrap();
    assert_eq!(
        images(&outline),
        ["index.docker.io/library/node:22", "r.test/a:latest", "r.test/c:latest"]
    );
    assert_eq!(Vec::from_iter(&outline.sources), ["tools"]);
    assert_eq!(
        outline.text,
        "# escape=\\\nFROM r.test/a:latest AS tools\nCOPY tools /t\nFROM scratch\nFROM r.test/c:latest\n\
         FROM tools AS dev\nCOPY --from=2 /a /b\n\
         RUN --mount=from=index.docker.io/library/node:22,rw,target=/n true\n"
    );
}

#[test]
fn build_arguments_choose_the_image() {
    let text = "ARG HOST=\"r.test\" V\nARG NAME=${HOST}/app ODD=${V%.*}\n\
                FROM --platform=$BUILDPLATFORM $NAME:${V:-1}${V:+-$TARGETARCH}${UNDECLARED}";
    assert_eq!(images(&read(text)), ["r.test/app:1"]);
    let given = [("HOST", "s.test"), ("V", "2"), ("UNDECLARED", "x")];
    assert_eq!(images(&read_with(text, None, &given).unwrap()), ["s.test/app:2-amd64"]);
}

#[test]
fn a_digest_is_pulled_and_becomes_a_tag() {
    let hex = "0".repeat(64);
    let outline = read(&format!("FROM r.test/a:1@sha256:{hex}"));
    assert_eq!(outline.images[&format!("r.test/a:sha256-{hex}")].version, format!("sha256:{hex}"));
}

#[test]
fn a_file_from_windows_reads_like_a_clean_one() {
    let clean = read("FROM r.test/a\nRUN a && b\nCOPY <<E /f\nx\nE\n");
    let windows = "\u{feff}# syntax=docker/dockerfile:1\r\n  from r.test/a \r\nrun a \\ \r\n # why\r\n\r\n&& b\r\n\
                   copy <<E /f\r\nx\r\nE";
    assert_eq!(read(windows).text, clean.text);
    assert!(read(windows).notes.is_empty());
    assert!(read("# escape=`\nFROM r.test/a\nRUN a `\nb\\\n").text.ends_with("RUN a b\\\n"));
}

#[test]
fn a_heredoc_holds_no_instructions() {
    let outline = read(
        "FROM r.test/a\nRUN cat << 'A' >/a  && cat <<-B\nFROM r.test/b\n\n# kept\nA\n\tCOPY x y\n\tB\n\
         RUN echo $((1 << 4)) '<<C' <<<D\nCOPY real /",
    );
    assert_eq!(images(&outline), ["r.test/a:latest"]);
    assert_eq!(Vec::from_iter(&outline.sources), ["real"]);
    assert!(outline.text.contains("RUN cat <<'A' >/a  && cat <<-B\nFROM r.test/b\n\n# kept\nA\n"));
    assert!(outline.text.contains("RUN echo $((1 << 4)) '<<C' <<<D\n"));
}

#[test]
fn sources_are_what_the_context_must_hold() {
    for (instruction, expected) in [
        ("COPY --chown=1:1 a *.json /to/", &["*.json", "a"][..]),
        (r#"COPY ["a b", "/to"]"#, &["a b"]),
        ("ADD https://a.test/x a.tgz /to/", &["a.tgz"]),
        ("COPY $APP /to", &["."]),
        ("RUN --mount=type=bind,src=lock,target=/l --mount=type=cache,target=/c true", &["lock"]),
        ("RUN --mount=target=/all true", &["."]),
        ("COPY --from=r.test/b a /to", &[]),
    ] {
        let sources = read(&format!("FROM scratch\n{instruction}")).sources;
        assert_eq!(Vec::from_iter(&sources), expected, "{instruction}");
    }
}

#[test]
fn what_a_build_does_without_is_named() {
    let notes = read("#syntax=r.test/own\nFROM scratch\nRUN --mount=type=ssh true").notes;
    assert!(notes[0].contains("r.test/own") && notes[1].contains("Line 3: `--mount=type=ssh`"));
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line() {
    let doubling = format!("ARG A=aaaaaaaa\n{}FROM $A", "ARG A=$A$A\n".repeat(80));
    let nested = format!("FROM {}a{}", "${A:-".repeat(9000), "}".repeat(9000));
    for (text, words) in [
        ("# nothing", "there is no FROM"),
        ("RUN true", "line 1: only ARG"),
        ("FROM", "line 1: write `FROM IMAGE"),
        ("FROM --platform=linux/arm64 a", "\"linux/arm64\" is not supported"),
        ("ARG A\nFROM $A", "--build-arg"),
        ("ARG A\nFROM a:${A:?}", "needs the build argument A"),
        ("ARG A=1.2\nFROM a:${A%.*}", "not supported"),
        ("FROM a\n\nCOYP a b", "line 3: \"COYP\" is not an instruction"),
        ("FROM a\nRUN <<E\ntrue", "line 2: the heredoc has no end"),
        ("FROM a\nCOPY --parents a/b /", "`COPY --parents` is not supported"),
        ("FROM a\nADD https://a.test/b.git#main /b", "git clone"),
        ("FROM a\nRUN --security=insecure true", "`RUN --security` is not supported"),
        ("FROM a\nRUN --mount=type=secret,id=a,env=A [\"true\"]", "command of the shell"),
        (&"RUN << a\n".repeat(1001), "there is room for"),
        (&doubling, "not understood"),
        (&nested, "nested too deeply"),
    ] {
        let fault = read_with(text, None, &[]).unwrap_err();
        assert!(fault.contains(words), "{text:.80}: {fault}");
    }
    let fault = read_with("FROM a AS one\nFROM a AS two", Some("three"), &[]).unwrap_err();
    assert!(fault.contains("one, two"), "{fault}");
}
