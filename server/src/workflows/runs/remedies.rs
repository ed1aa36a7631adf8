//! What to do about the denials of a run that could not start. The proxy's remedies are commands for the run's
//! session, which is deleted by then, so each becomes a flag of `paddock run`.

use paddock_protocol::{SessionId, api::RunState, policy::Policy};

use super::run::StoredRun;
use crate::{
    error::Result, platform::app::App, sessions, trail::contacts, workflows::remedies::as_flag,
};

/// How the proxy starts a remedy, in the output of a program that it has refused.
const ADVICE: &str = " Its owner can run: ";
const SETUP_ONLY: &str = "\nIf only the set-up needs a destination, `--setup-allow` in place of `--allow` keeps the agent from that destination";
const MAX_FLAGS: usize = 10;

/// Rewrites the reason for a run's failure, once the session's events have arrived.
pub async fn for_next_run(
    app: &App,
    run: &StoredRun,
    session: SessionId,
    reason: &str,
) -> Result<String> {
    let policy = sessions::load(&app.db, session).await?.policy;
    let denied = contacts::denied(&app.db, session).await?;
    let remedies = denied.iter().filter_map(|contact| contact.remedy.as_deref());
    // The clone has its own remedy for a repository that has moved.
    let is_explained =
        |remedy: &&str| run.state == RunState::Cloning && remedy.contains(" --fetch ");
    let rewritten = rewrite(reason, remedies.filter(|it| !is_explained(it)), &policy);
    let is_for_setup = run.state == RunState::SettingUp && rewritten.contains("`--allow ");
    Ok(if is_for_setup { rewritten + SETUP_ONLY } else { rewritten })
}

fn rewrite<'a>(reason: &str, remedies: impl Iterator<Item = &'a str>, policy: &Policy) -> String {
    let without_advice = |line| str::split_once(line, ADVICE).map_or(line, |(cause, _)| cause);
    let mut lines = Vec::from_iter(reason.lines().map(without_advice).map(str::to_owned));
    let mut flags = Vec::new();
    let mut needs_rule = false;
    for remedy in remedies {
        match as_flag(remedy, policy) {
            Some(flag) if !flags.contains(&flag) && flags.len() < MAX_FLAGS => flags.push(flag),
            Some(_) => {}
            None => needs_rule = true,
        }
    }
    if !flags.is_empty() {
        lines.push(format!("To allow what was denied, start the run with `{}`", flags.join(" ")));
    }
    if needs_rule {
        lines.push(
            "Some of the requests need an [[http]] or [[git]] rule in its `--policy`".to_owned(),
        );
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use paddock_protocol::policy::GitRule;

    use super::*;

    #[test]
    fn a_remedy_becomes_a_flag_only_where_the_flag_would_work() {
        let mut policy = Policy::default();
        let rule = GitRule::fetching("forge.test/acme/web".parse().unwrap());
        policy.grants.run_git.push(rule.clone());
        let reason =
            "remote: Refused. Its owner can run: paddock allow s --fetch forge.test/a/b\nfatal";
        let reads = [
            "paddock allow s --fetch forge.test/a/b",
            "paddock allow s forge.test --method GET --path /a.tar.gz",
        ];
        let others =
            ["paddock allow s cdn.test:8443", "paddock allow s --push 'forge.test/a/b:x;y'"];
        assert_eq!(
            rewrite(reason, reads.into_iter().chain(others), &policy),
            "remote: Refused.\nfatal\nTo allow what was denied, start the run with \
             `--allow forge.test --allow cdn.test:8443 --push 'forge.test/a/b:x;y'`"
        );
        assert_eq!(as_flag("paddock allow s forge.test --method PUT --path /a", &policy), None);
        policy.git.push(rule);
        let narrowed = rewrite("failed", reads.into_iter(), &policy);
        assert!(narrowed.contains("[[git]] rule") && !narrowed.contains("--allow"), "{narrowed}");
    }
}
