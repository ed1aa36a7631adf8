//! Events in words, for people.

use paddock_protocol::{
    api::wire_name,
    event::{Action, Connect, Detail, Event, Exec, File, GuestProcess, Http, Model, Recording},
    policy::Verdict,
    run::dollars,
    text::shell_word,
};

use crate::money::money;

/// An event's kind, and what happened.
pub fn describe(event: &Event) -> (&'static str, String) {
    let by = |GuestProcess { pid, exe, .. }: &GuestProcess| format!("[{exe}, pid {pid}]");
    let (kind, mut what) = match &event.detail {
        Detail::Exec(exec) => ("exec", describe_exec(exec)),
        Detail::File(File { op, path, to, mode, by: process }) => {
            let result = to
                .as_ref()
                .or(mode.as_ref())
                .map_or(String::new(), |result| format!(" to {result}"));
            ("file", format!("{} {path}{result}  {}", wire_name(op), by(process)))
        }
        Detail::Socket(socket) => {
            ("socket", format!("{}:{}  {}", socket.destination, socket.port, by(&socket.by)))
        }
        Detail::System(system) if system.op == "disk_full" => ("system", "disk_full".to_owned()),
        Detail::System(system) => (
            "system",
            format!(
                "{} {}  {}",
                system.op,
                system.target.as_deref().unwrap_or_default(),
                by(&system.by)
            ),
        ),
        Detail::Recording(Recording { actor, seconds, id, .. }) => {
            ("recording", format!("{actor}'s terminal, for {seconds} s: {id}"))
        }
        Detail::Dns(dns) => {
            ("dns", format!("{} {} {}", verdict(dns.verdict), dns.destination, dns.query))
        }
        Detail::Connect(connect) => ("connect", describe_connect(connect)),
        Detail::Disconnect(connect) => ("disconnect", describe_connect(connect)),
        Detail::Http(http) => ("http", describe_http(http)),
        Detail::Git(git) => (
            "git",
            format!(
                "{} push {} {} {:.8}..{:.8}",
                verdict(git.verdict),
                git.repo,
                git.name,
                git.old,
                git.new
            ),
        ),
        Detail::Model(call) => ("model", describe_model_call(call)),
        Detail::Mcp(call) => {
            let reason =
                call.reason.as_ref().map(|reason| format!("  [{reason}]")).unwrap_or_default();
            let place = format!("{}{}", call.destination, call.path);
            ("mcp", format!("{} {} at {place}{reason}", verdict(call.verdict), call.tool))
        }
        Detail::Approval(it) => {
            ("approval", format!("{}  [{}]  [{}]", describe_action(&it.action), it.what, it.id))
        }
        Detail::Ssh(action) => ("ssh", describe_action(action)),
        Detail::Api(action) => ("api", describe_action(action)),
        Detail::Lifecycle(action) => ("lifecycle", describe_action(action)),
        Detail::Gap(gap) => (
            "gap",
            gap.lost.map_or(gap.reason.clone(), |lost| {
                format!("{lost} events are missing: {}", gap.reason)
            }),
        ),
    };
    let processes = event.process.iter().chain(&event.candidates);
    let processes: Vec<_> =
        processes.map(|process| format!("{}, pid {}", process.exe, process.pid)).collect();
    if !processes.is_empty() {
        what += &format!("  [the guest says: {}]", processes.join(" or "));
    }
    if let Some(sort) = &event.runs_later {
        what += &format!("  RUNS LATER: {sort}");
    }
    if event.is_check {
        what += "  [by the check]";
    }
    (kind, what)
}

pub fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Allowed => "allowed",
        Verdict::Denied => "DENIED ",
        Verdict::Asked => "asked  ",
        Verdict::WouldDeny => "DELIVERED (no rule)",
    }
}

pub fn describe_exec(exec: &Exec) -> String {
    let command = exec.argv.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ");
    let cut = if exec.truncated {
        format!(" … (cut; {} arguments in all)", exec.argc)
    } else {
        String::new()
    };
    format!("{command}{cut}  [pid {}, uid {}, in {}]", exec.pid, exec.euid, exec.cwd)
}

fn describe_connect(connect: &Connect) -> String {
    let Connect { destination, port, protocol, bytes_sent, bytes_received, .. } = connect;
    let target =
        if destination.contains(':') { format!("[{destination}]") } else { destination.clone() };
    let outcome = match (&connect.reason, connect.verdict, &connect.rule) {
        (Some(reason), ..) => reason.clone(),
        (None, Verdict::Denied, Some(rule)) => format!("by the rule {rule}"),
        (None, Verdict::Denied, None) => "no rule allows it".to_owned(),
        (None, Verdict::Asked, _) => "each request needs approval".to_owned(),
        (None, ..) if connect.open => "still open".to_owned(),
        (None, ..) => format!("{bytes_sent} bytes out, {bytes_received} in"),
    };
    let protocol = if protocol == "tcp" { String::new() } else { format!(" {protocol}") };
    let word = match (connect.verdict, &connect.reason) {
        (Verdict::WouldDeny, Some(_)) => "FAILED (no rule)",
        (other, _) => verdict(other),
    };
    format!("{word} {target}:{port}{protocol}  [{outcome}]")
}

fn describe_http(http: &Http) -> String {
    let Http { method, destination, path, .. } = http;
    let status = http.status.map_or("no answer".to_owned(), |status| status.to_string());
    let secrets = http.secrets.iter().map(|name| format!("with the secret {name}"));
    let tools = http.removed_tools.iter().map(|name| format!("the provider's {name} was removed"));
    let notes: Vec<String> =
        [status].into_iter().chain(secrets).chain(tools).chain(http.reason.clone()).collect();
    format!("{} {method} {destination}{path}  [{}]", verdict(http.verdict), notes.join(", "))
}

fn describe_model_call(call: &Model) -> String {
    let status = call.status.map(|status| format!(", status {status}")).unwrap_or_default();
    let counts = call.tokens.map(|it| format!("{} tokens in, {} out", it.all_input(), it.output));
    let note = |is_so: bool, text: &str| is_so.then(|| text.to_owned());
    let notes = [
        call.error.as_ref().map(|error| format!("FAILED: {error}{status}")),
        call.answered_by.as_ref().map(|model| format!("answered by {model}")),
        counts.or(note(call.error.is_none(), "an answer without a count")),
        Some(call.cost.map_or("no price".to_owned(), |cost| money(dollars(cost)))),
        note(call.is_estimated, "an upper estimate"),
        note(call.at_fallback_price, "at the fallback price"),
        call.lowered_output_limit
            .map(|limit| format!("output limit lowered to {limit} tokens to fit the budget")),
        note(call.removed_fallbacks, "fallback models removed to fit the budget"),
    ];
    let notes: Vec<String> = notes.into_iter().flatten().collect();
    format!("{} at {}  [{}]", call.model, call.destination, notes.join(", "))
}

fn describe_action(action: &Action) -> String {
    let Action { actor, action, detail, key_id, address, forwarded_for, .. } = action;
    let detail = detail.as_ref().map_or(String::new(), |detail| format!(": {detail}"));
    let origin = [
        address.as_ref().map(|address| format!("from {address}")),
        forwarded_for.as_ref().map(|address| format!("for {address}")),
        key_id.map(|key| format!("key {key}")),
    ];
    match &Vec::from_iter(origin.into_iter().flatten())[..] {
        [] => format!("{actor} {action}{detail}"),
        origin => format!("{actor} {action}{detail}  [{}]", origin.join(", ")),
    }
}
