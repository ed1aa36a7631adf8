//! Checking a command that a request asks for.

use paddock_protocol::{
    api::ExecRequest,
    duration::check_seconds,
    guest::{Command, Process, Terminal},
};

use crate::{
    catalog::entries,
    error::{Error, Result},
};

const MAX_COMMAND_BYTES: usize = 512 * 1024;

/// Checks a request, and returns the process to run, and the command line for the audit trail.
pub fn process_of(request: ExecRequest) -> Result<(Process, String)> {
    let ExecRequest { argv, env, cwd, user, timeout_seconds, terminal, .. } = request;
    entries::check("variable", &env)?;
    check_seconds("timeout_seconds", timeout_seconds).map_err(Error::invalid)?;
    let texts = || argv.iter().chain(&cwd).chain(&user);
    if argv.is_empty() || texts().any(|text| text.contains('\0')) {
        return Err(Error::invalid("`argv` must name a program, and nothing may hold a NUL"));
    }
    if texts().map(|text| text.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err(Error::invalid(format!(
            "a command holds at most {MAX_COMMAND_BYTES} bytes. Send more as input"
        )));
    }
    let term = env.get("TERM").map_or("xterm-256color", String::as_str).to_owned();
    let terminal = terminal.map(|size| Terminal { term, size, modes: Vec::new() });
    let words = argv.join(" ");
    Ok((
        Process {
            command: Command::Argv(argv),
            user,
            cwd,
            env,
            terminal,
            timeout_seconds,
            leaves_daemons: true,
            ..Process::default()
        },
        words,
    ))
}
