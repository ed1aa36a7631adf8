use proptest::prelude::*;

use paddock_protocol::event::Exec;
use serde_json::{Value, json};

use super::{syscall::MAX_ARGUMENTS, *};

impl Parsed {
    fn exec(&self) -> Exec {
        match &self.detail {
            Detail::Exec(exec) => exec.clone(),
            other => panic!("{other:?}"),
        }
    }
}

/// The lines of one command, as the kernel writes them.
fn lines(serial: u32, arguments: &[Vec<u8>]) -> Vec<String> {
    let line =
        |kind, fields: &str| format!("type={kind} msg=audit(1700000000.250:{serial}): {fields}\n");
    let encode = |bytes: &[u8]| match bytes.iter().all(|b| (0x21..0x7f).contains(b) && *b != b'"') {
        true => format!("\"{}\"", String::from_utf8_lossy(bytes)),
        false => hex::encode_upper(bytes),
    };
    let mut lines = vec![
        line("SYSCALL", &format!(r#"a0=55 ppid=1 pid={serial} uid=1000 euid=0 exe="/bin/x""#)),
        line("EXECVE", &format!("argc={}", arguments.len())),
    ];
    for (index, argument) in arguments.iter().enumerate() {
        if argument.len() < 3000 {
            lines.push(line("EXECVE", &format!("a{index}={}", encode(argument))));
            continue;
        }
        lines.push(line("EXECVE", &format!("a{index}_len={}", argument.len())));
        let parts = argument.chunks(3000).enumerate();
        lines.extend(
            parts.map(|(n, part)| line("EXECVE", &format!("a{index}[{n}]={}", encode(part)))),
        );
    }
    lines.extend([line("CWD", "cwd=2F6D7920646972"), line("PROCTITLE", "proctitle=780079")]);
    lines
}

fn parse_one(arguments: &[&[u8]]) -> Exec {
    let arguments: Vec<Vec<u8>> = arguments.iter().map(|argument| argument.to_vec()).collect();
    let mut parsed = Parser::default().feed(lines(7, &arguments).concat().as_bytes());
    assert_eq!(parsed.len(), 1);
    parsed.remove(0).exec()
}

#[test]
fn awkward_arguments_come_out_exactly() {
    let exec = parse_one(&[b"x", b"a b", b"\"q\"", b"4142", b"", b"back\\slash"]);
    assert_eq!(exec.argv, ["x", "a b", "\"q\"", "4142", "", "back\\slash"]);
    assert_eq!((exec.cwd.as_str(), exec.pid, exec.uid, exec.euid), ("/my dir", 7, 1000, 0));
    assert!(!exec.escaped && !exec.truncated);

    let exec = parse_one(&[b"\xff\0", b"\\"]);
    assert_eq!(exec.argv, [r"\xff\x00", r"\\"]);
    assert!(exec.escaped);
}

#[test]
fn a_huge_command_is_one_event_that_is_exact_or_says_it_was_cut() {
    let long = "é ".repeat(33_000);
    assert_eq!(parse_one(&[b"x", long.as_bytes()]).argv[1], long);

    let exec = parse_one(&vec![&b"y"[..]; 70_000]);
    assert_eq!((exec.argv.len(), exec.argc, exec.truncated), (MAX_ARGUMENTS, 70_000, true));
}

#[test]
fn enriched_lines_and_node_prefixes_change_nothing() {
    let plain = lines(7, &[b"x".to_vec()]);
    let dressed =
        plain.iter().map(|line| format!("node=vm {}\x1dUID=\"a\" pid=9\n", line.trim_end()));
    let parsed = Parser::default().feed(dressed.collect::<String>().as_bytes());
    assert_eq!(parsed[0].exec(), parse_one(&[b"x"]));
}

#[test]
fn an_event_with_no_last_line_is_kept_for_a_restart_and_flushed_in_the_end() {
    let first = lines(1, &[b"x".to_vec()]).concat();
    let second = lines(2, &[b"y".to_vec()]);
    let mut parser = Parser::default();
    assert_eq!(parser.feed((first.clone() + &second[..3].concat()).as_bytes()).len(), 1);
    assert_eq!(parser.resume_offset(), first.len() as u64);
    assert_eq!(parser.flush()[0].exec().argv, ["y"]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn interleaving_and_chunking_split_and_merge_nothing(
        commands in prop::collection::vec(prop::collection::vec("[^\\x00]{0,8}", 1..4), 1..5),
        turns in prop::collection::vec(any::<prop::sample::Index>(), 40),
        chunk in 1usize..200,
    ) {
        let bytes = |argv: &Vec<String>| argv.iter().map(|a| a.clone().into_bytes()).collect::<Vec<_>>();
        let mut queues: Vec<VecDeque<String>> =
            commands.iter().zip(0..).map(|(argv, serial)| lines(serial, &bytes(argv)).into()).collect();
        let mut log: String = turns.iter().filter_map(|turn| turn.get_mut(&mut queues).pop_front()).collect();
        log.extend(queues.into_iter().flatten());

        let mut parser = Parser::default();
        let mut parsed: Vec<_> = log.as_bytes().chunks(chunk).flat_map(|piece| parser.feed(piece)).collect();
        prop_assert!(parsed.is_sorted_by_key(|event| event.end));
        parsed.sort_by_key(|event| event.exec().pid);
        prop_assert_eq!(parsed.into_iter().map(|event| event.exec().argv).collect::<Vec<_>>(), commands);
    }

    #[test]
    fn noise_never_yields_text_that_postgres_refuses(
        noise in prop::collection::vec("(SYSCALL|EXECVE|CWD|PATH|EOE) msg=audit\\([0-9.]{0,20}\\): (argc|a[0-9]{1,20}|cwd|exe|name|key=open name)=(\"\\x00\"|[0F]{0,6})", 0..30),
    ) {
        let log: String = noise.iter().map(|line| format!("type={line}\n")).collect();
        let mut parser = Parser::default();
        let mut parsed = parser.feed(log.as_bytes());
        parsed.extend(parser.flush());
        for Parsed { detail, .. } in parsed {
            prop_assert!(!serde_json::to_string(&detail).unwrap().contains("\\u0000"));
        }
    }
}

/// Each call is its SYSCALL fields, and then its other lines after `|`.
fn events_of(calls: &[&str]) -> Vec<Value> {
    let lines = calls.iter().zip(1..).flat_map(|(call, serial)| {
        let records = format!("SYSCALL pid=7 {call}|CWD cwd=\"/w\"|PROCTITLE proctitle=00");
        let line = |record: &str| {
            format!("type={}\n", record.replacen(' ', &format!(" msg=audit(1.0:{serial}): "), 1))
        };
        records.split('|').map(line).collect::<Vec<_>>()
    });
    let parsed = Parser::default().feed(lines.collect::<String>().as_bytes());
    parsed.iter().map(|event| serde_json::to_value(&event.detail).unwrap()).collect()
}

#[test]
fn paths_are_absolute_also_under_an_open_folder_or_else_say_that_they_are_not() {
    let events = events_of(&[
        r#"a0=ffffff9c exit=3 key="folder@0"|PATH name="a/../tree" inode=10 mode=040755"#,
        r#"a0=3 exit=4 key="copy@0""#,
        r#"a0=4 key="delete@0"|PATH inode=10 nametype=PARENT|PATH name="x" nametype=DELETE"#,
        r#"a0=4 key="delete@0"|PATH inode=11 nametype=PARENT|PATH name="y" nametype=DELETE"#,
        r#"a0=ffffffffffffff9c exit=5 key="open@0"|PATH name=6120FF inode=12 nametype=CREATE"#,
        r#"a0=5 a1=81ed key="chmod@0m1"|PATH name=(null) inode=12"#,
        r#"a0=ffffff9c a2=3 key="rename@02"|PATH name="/z" nametype=DELETE|PATH name="z" nametype=CREATE"#,
    ]);
    let seen: Vec<_> = events
        .iter()
        .map(|event| json!([event["op"], event["path"], event["to"], event["mode"]]))
        .collect();
    assert_eq!(
        json!(seen),
        json!([
            ["delete", "/w/tree/x", null, null],
            ["delete", "?/y", null, null],
            ["create", "/w/a \\xff", null, null],
            ["chmod", "/w/a \\xff", null, "755"],
            ["rename", "/z", "/w/tree/z", null],
        ])
    );
}

#[test]
fn a_jump_in_serials_is_a_gap_with_its_count_and_a_jump_in_time_is_none() {
    let log = [
        lines(1, &[]).concat(),
        lines(2, &[]).concat().replace("1700", "900"),
        lines(1002, &[]).concat(),
    ];
    let parsed = Parser::default().feed(log.concat().as_bytes());
    assert!(parsed.len() == 4 && parsed.is_sorted_by(|first, second| first.end < second.end));
    assert!(matches!(parsed[2].detail, Detail::Gap(Gap { lost: Some(999), .. })), "{parsed:?}");
}

#[test]
fn an_opening_that_succeeded_and_matched_no_rule_is_a_read() {
    let events = events_of(&[
        r#"arch=c000003e syscall=257 success=yes a0=ffffff9c key=(null)|PATH name="r/.env""#,
        r#"arch=40000003 syscall=5 success=yes a0=8 key=(null)|PATH name=".env""#,
        r#"arch=c000003e syscall=257 success=no a0=ffffff9c key=(null)|PATH name="refused""#,
        r#"arch=c000003e syscall=5 success=yes key=(null)|PATH name="fstat""#,
    ]);
    let seen: Vec<_> = events.iter().map(|event| json!([event["op"], event["path"]])).collect();
    assert_eq!(json!(seen), json!([["read", "/w/r/.env"], ["read", "/w/.env"]]));
}
