//! How a log is cut into pieces changes nothing, and it yields only a guest's kinds of event.
#![no_main]

use paddock_agent_host::audit::auditd::Parser;
use paddock_protocol::event::Detail;

const KINDS: [&str; 8] =
    ["SYSCALL", "EXECVE", "PATH", "CWD", "SOCKADDR", "KERN_MODULE", "CONFIG_CHANGE", "EOE"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A high byte stands for the start of a line, which the fuzzer would take long to find.
    let log: Vec<u8> = input
        .iter()
        .flat_map(|byte| match byte {
            0xe0.. => {
                format!("\ntype={} msg=audit(1.0:{}): ", KINDS[usize::from(byte & 7)], byte & 8)
                    .into_bytes()
            }
            _ => vec![*byte],
        })
        .collect();
    let parse = |piece| {
        let mut parser = Parser::default();
        let mut parsed: Vec<_> = log.chunks(piece).flat_map(|piece| parser.feed(piece)).collect();
        parsed.extend(parser.flush());
        parsed
    };
    let parsed = parse(7);
    assert_eq!(parsed, parse(usize::MAX));
    for event in parsed {
        use Detail::{Exec, File, Gap, Socket, System};
        assert!(matches!(event.detail, Exec(_) | File(_) | Gap(_) | Socket(_) | System(_)));
    }
});
