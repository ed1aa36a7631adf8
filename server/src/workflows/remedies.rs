//! The proxy's remedy for a denial, as a flag for the next try. A run's or a build's session is deleted when
//! its set-up fails, so a command for that session would help nobody.

use paddock_protocol::{
    policy::{Policy, Repo, Rule},
    text::shell_word,
};

/// `None` if no flag would allow what was denied under `policy`.
pub fn as_flag(remedy: &str, policy: &Policy) -> Option<String> {
    match remedy.strip_prefix("paddock allow ") {
        Some(arguments) => of_command(arguments, policy),
        None => of_template_key(remedy),
    }
}

/// The arguments start with the session's name, and are quoted for a shell already.
fn of_command(arguments: &str, policy: &Policy) -> Option<String> {
    let allow_reads = |rule: Rule| {
        let (destination, _) = rule.example();
        let helps = policy.is_confined_by_run(&destination) && !policy.has_own_rules(&destination);
        helps.then(|| format!("--allow {rule}"))
    };
    match Vec::from_iter(arguments.split(' ').skip(1))[..] {
        [rule] => Some(format!("--allow {rule}")),
        [rule, "--passthrough"] => Some(format!("--passthrough {rule}")),
        ["--push", refs] => Some(format!("--push {refs}")),
        ["--fetch", repo] => allow_reads(repo.parse::<Repo>().ok()?.destination().clone()),
        [rule, "--method", "GET" | "HEAD", ..] => allow_reads(rule.parse().ok()?),
        _ => None,
    }
}

/// Takes a remedy that ends like `: allow = ["example.com"]`.
fn of_template_key(remedy: &str) -> Option<String> {
    let (key, rule) = remedy.split_once(": ")?.1.strip_suffix("\"]")?.split_once(" = [\"")?;
    ["allow", "passthrough"].contains(&key).then(|| format!("--{key} {}", shell_word(rule)))
}
