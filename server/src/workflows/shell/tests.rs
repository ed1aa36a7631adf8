use std::process::Command;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

#[track_caller]
fn expect(passes: bool, scripts: &[&str]) {
    let project = tempfile::tempdir().unwrap();
    for script in scripts {
        let done = Command::new("bash")
            .args(super::strict_options(script))
            .arg(script)
            .current_dir(&project)
            .output()
            .unwrap();
        let complaint = String::from_utf8_lossy(&done.stderr);
        assert_eq!(done.status.success(), passes, "{script}\n{complaint}");
    }
}

#[test]
fn a_command_that_fails_fails_the_script_wherever_it_stands() {
    expect(
        false,
        &[
            "false\ntrue",
            "false; true",
            "false && true\ntrue",
            "! true\ntrue",
            "cat <<END\na\nEND\n\n# Next\nfalse && true\n(true)",
            "false | cat",
            "false | cat | cat >/dev/null 2>&1",
            "false | cat; exit 0",
            "false | cat && echo done",
            "false | cat || exit 1",
            "false | while read -r line; do :; done",
            "(cd / && false | cat)",
            "false | cat\n(cd / && true)",
            "output=$(false | cat)",
            "tests() { false | cat; }\ntests\ntrue",
            "for i in 1 2; do\n false | cat\ndone",
            "trap 'echo bye' EXIT\nfalse | cat",
            "false | cat || true\nfalse | tee\ntrue",
            "false && echo ok; echo done",
            "tests() {\n false && echo ok\n echo done\n}\ntests",
            "tests() { false; }\ntests && echo ok; echo done",
            "for code in 1 0; do sh -c \"exit $code\" && echo ok; done",
            "for word in a b; do ! echo a | grep -q $word; done",
            "if true; then\n cd /missing && true\n echo\nfi",
            "main() { false; }\nif [[ \"${BASH_SOURCE[0]}\" == \"$0\" ]]; then main; fi",
            "TESTS=/bin/false; $TESTS && echo ok; true",
            "if",
        ],
    );
}

#[test]
fn what_fails_in_a_plain_shell_still_fails() {
    let tests = "sh -c 'echo FAILED; false'";
    expect(
        false,
        &[
            &format!("! {tests} | grep -q FAILED"),
            &format!("! ({tests} | grep -q FAILED)"),
            &format!("if {tests} | grep -q FAILED; then exit 1; fi"),
            &format!("{tests} | grep -q FAILED && exit 1 || true"),
            "! yes FAILED | grep -q FAILED",
            "test -z \"$(false | cat; echo FAILED)\"",
            "set +e\nfalse | cat\nexit ${PIPESTATUS[0]}",
            "[ -f /missing ] && true",
            "set +e\nfalse && true\nexit $?",
            "set +e\ntrue && true | false\n[[ ${PIPESTATUS[1]} -eq 0 ]]",
        ],
    );
}

#[test]
fn ordinary_idioms_pass() {
    expect(
        true,
        &[
            "yes | head -1 && true",
            "! echo ok | grep -q FAILED",
            "echo ok | grep -q FAILED && exit 1\ntrue",
            "[ -f /missing ] && . /missing\ntrue",
            "test \"$(grep x /dev/null | wc -l)\" = 0",
            "false | cat || true\necho a | cat | cat\nfor i in 1; do echo; done",
            "(false | cat) || true; { false | cat; } || :",
            "tests() { false | cat; }\ntests || echo ignored",
            "count=$(false | cat || true)",
            "set +e\nfalse | cat\nfalse\ntest $? = 1",
            "false ||\n true\nif false; then\n echo\nelse\n echo\nfi\necho",
            "eval 'false ||\ntrue'\necho\necho",
            "for code in 1 0; do sh -c \"exit $code\" && break; done",
            "for code in 1 0; do sh -c \"exit $code\" && { echo ok; break; }; done",
            "for name in /missing /; do [ -d $name ] && echo $name; done",
            "false && ready=yes; false && echo ok || echo no; true",
            "probe() { false && true; echo; }\nif probe; then echo; fi; probe || true",
            "if false && true; then exit 1; else echo; fi; while ! true; do :; done",
            "{ false && true; echo; } || true",
            "! false; (false) || echo no",
            "(test -d /missing) && echo; VERBOSE=false; $VERBOSE && set -x; true",
            "clean() { [ -n \"$pid\" ] && [ -d / ] && kill \"$pid\"; true; }; trap clean EXIT",
            "true && true\ntest $LINENO -le 2",
            "set -uo pipefail\ntrue | cat\ntest $# = 0",
            "[[ abc =~ (b) ]]\ntest ${BASH_REMATCH[1]} = b; : word; test $_ = word",
        ],
    );
}

#[test]
fn a_statement_that_fails_fails_the_script_whatever_its_parts_are() {
    expect(
        false,
        &[
            "(cd / && false) && echo ok; echo done",
            "for code in 1 0; do (cd / && sh -c \"exit $code\") && echo ok; done",
            "for code in 1 0; do { cd /; sh -c \"exit $code\"; } && echo ok; done",
            "tests() { (false) && echo ok; echo done; }\ntests",
            "tests() {\nsh <<END && echo ok\n    false;\nEND\necho done\n}\ntests",
            "! (cd / && true); echo done",
            "false && {\n echo ok\n}\necho done",
            "false && echo ok # Why; not\necho done",
            "false \\\n && echo ok\ntrue",
            "false && echo \"a || b\"; if (true); then echo; fi",
            "false && CI=1 true; true",
            "[ -d / ] && (false) && echo ok; true",
            "[ -f /missing ] && echo; (false) && echo ok; true",
            "case a in a) false && echo ok; echo done;; esac",
            "(false && echo ok; echo done)",
            "echo 1 | while read -r line; do false && echo ok; echo next; done",
            "shopt -s extglob\nls /@(missing|gone) && echo ok; true",
            "set -u; IFS=:_; false && true; true",
            "[ -d / ] && false test__status.py && echo ok\ntrue",
            "false && echo ok\necho done \\",
            "false && echo ok\ncat <<END\nunended\n  END",
        ],
    );
}

#[test]
fn guards_change_no_text_and_no_status() {
    expect(
        true,
        &[
            "test \"$(cat <<END\na && b; c # d\n! e;\nEND\n)\" = \"a && b; c # d\n! e;\"",
            "true && test 'é; b #c\nd' = \"é; b #c\nd\"",
            "true && find / -maxdepth 0 -exec true {} \\;\ntrue",
            "true && test \"a#b #c\" = a#b\\ #c && test $# = 0",
            "for ((i = 0; i < 2; i++)); do case $i in 0) true && echo;; *) ! false ;; esac; done",
            "true && list=(1 # One\n2\n); test ${#list[@]} = 2",
            "[[ -d / &&\n ! -f / ]] && (( 1 &&\n 1 ))",
            "true && true &\nwait",
            "set +e\nsh -c \"exit 3\" && true\ntest $? = 3",
            "[ -f /missing ] && true; test $? = 1",
            "true && : word; test $_ = word",
            "true && true | true; test ${#PIPESTATUS[@]} = 2",
            "[[ abc =~ (b) ]]; [ -f /missing ] && echo; test ${BASH_REMATCH[1]} = b",
            "f() { false && true; echo $?; }; export -f f; test \"$(bash -ec f 2>&1)\" = 1",
            "have() { command -v \"$1\"; }\nhave nothing && echo\ntrue",
            "[ -d /missing ] && (cd /missing && make)\ntrue",
            "for name in / /missing; do (true) && echo; [ -d $name ] && echo; done; true",
        ],
    );
}

#[test]
fn an_excuse_covers_its_own_pipeline_and_no_other() {
    expect(
        false,
        &[
            "true | tee /dev/null || true\nfalse | tee /dev/null\ntrue",
            "false | cat || true\nfalse | cat\ntrue",
            "false | cat || true\n(false) | (cat)\ntrue",
            "(true | cat) || true; (false | cat); true",
            "a=$(true | cat) || true; b=$(false | cat); true",
            "run() { \"$1\" | cat; }\nrun true || true\nrun false",
            "tests() { true && false | cat; }; tests; true",
            "echo \"false | cat || true\"; false | cat; true",
            "false | cat || true\nexit ${PIPESTATUS[0]}",
        ],
    );
    expect(
        true,
        &[
            "false | tee /dev/null || true\ntrue | tee /dev/null",
            "false | while read -r line; do :; done || true",
            "false | cat ||\n true; false | (cat)||:",
            "true && { false | cat; } || true",
            "trap 'false | cat || true; echo' EXIT",
            "(false | cat) || true; (echo | cat)",
            "a=$(false | cat) || true; b=$(echo | cat); c=`false | cat || true`",
            "run() { \"$1\" | cat; }\nrun false || true\nrun true",
            "false | cat || true\ntest ${PIPESTATUS[0]} = 1",
            "echo | cat; : word || true; test $_ = word; [[ -f /missing || true ]]",
        ],
    );
}

#[test]
fn a_sourced_file_is_held_to_the_rules_only_if_it_is_the_projects() {
    let library = "tests() { false | cat; }; lint() { false lint | cat || true; echo; }";
    let source = |file: &str| format!("echo '{library}' >lib.sh; . {file}");
    for own in ["./lib.sh", "$PWD/lib.sh"] {
        expect(false, &[&format!("{}; tests; true", source(own))]);
        expect(true, &[&format!("{}; lint; tests || true", source(own))]);
    }
    expect(true, &[&format!("{}; tests", source("<(cat lib.sh)"))]);
    expect(false, &[&format!("{}; false | tests; true", source("<(cat lib.sh)"))]);
}

/// In these, `@` stands for a command. Each passes if that command does.
const COMMANDS: &[&str] = &[
    "@",
    "(@)",
    "(cd / && @)",
    "{ cd /; @; }",
    "echo 'a;b # c' | @",
    "X=1 @ >/dev/null",
    "v=$(@)",
];
const STATEMENTS: &[&str] = &[
    "@",
    "@ && echo ok",
    "true && @ &&\n echo ok",
    "@ | cat",
    "true && @ | (cat)",
    "@ | while read -r line; do :; done && echo ok",
];
const HARMLESS: &[&str] = &[
    "! (false)",
    "false | cat || true",
    "false && echo ok || true",
    "[ -f /missing ] && echo",
    "if { false && echo; true; }; then echo; fi",
    "yes | head -1",
];
const BLOCKS: &[&str] =
    &["for i in 1 2; do\n@\ndone", "if true; then @; fi", "( @ )", "case a in a) @;; esac"];

/// `command` gives each command on which the verdict rests.
fn generate(random: &mut StdRng, depth: u32, command: &mut impl FnMut() -> &'static str) -> String {
    let mut script = String::new();
    for _ in 0..random.random_range(1..4) {
        let pick = |forms: &[&'static str], random: &mut StdRng| *forms.choose(random).unwrap();
        script += &match random.random_range(0..if depth == 0 { 3 } else { 5 }) {
            0 => pick(HARMLESS, random).to_owned(),
            1 | 2 => {
                let wrapped = pick(COMMANDS, random).replace('@', command());
                pick(STATEMENTS, random).replace('@', &wrapped)
            }
            3 => pick(BLOCKS, random).replace('@', &generate(random, depth - 1, command)),
            _ => format!("f{depth}() {{\n{}\n}}; f{depth}", generate(random, depth - 1, command)),
        };
        script += pick(&["; ", "\n", " # One; two\n"], random);
    }
    script + "echo end"
}

#[test]
fn a_generated_script_passes_unless_one_of_its_commands_fails() {
    for seed in 0..40 {
        let script_with = |failing: Option<usize>| {
            let mut commands = 0;
            let script = generate(&mut StdRng::seed_from_u64(seed), 2, &mut || {
                commands += 1;
                if failing == Some(commands) { "false" } else { "true" }
            });
            (script, commands)
        };
        let (sound, commands) = script_with(None);
        expect(true, &[&sound]);
        for failing in 1..=commands {
            expect(false, &[&script_with(Some(failing)).0]);
        }
    }
}
