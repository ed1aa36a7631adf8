//! What to do about the denials of a build's step that failed.

use std::collections::BTreeSet;

use paddock_protocol::{SessionId, policy::Policy, text::printable};
use paddock_text::abridged;

use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, timeline},
    trail::contacts,
    workflows::remedies::as_flag,
};

/// How the explanation starts for a builder that only the system can see.
pub const WAS_DENIED: &str = ". It was denied ";
const MAX_REMEDIES: usize = 10;

/// Sentences to append to the step's failure. Empty if there is nothing to add.
pub async fn explain(app: &App, builder: SessionId) -> Result<String> {
    timeline::await_events(app, builder, clock::now(), timeline::EVENTS_PATIENCE).await?;
    let stored = sessions::load(&app.db, builder).await?;
    let name = &stored.session.name;
    let denied = contacts::denied(&app.db, builder).await?;
    let remedies = BTreeSet::from_iter(denied.iter().filter_map(|it| it.remedy.as_deref()));
    Ok(match (stored.session.private, denied.is_empty()) {
        (false, true) => format!(". `paddock audit {name}` shows all that it did"),
        (false, false) => {
            let advice = for_template(remedies, &stored.policy);
            format!(". `paddock denials {name}` shows what was denied{advice}")
        }
        (true, true) => String::new(),
        (true, false) => {
            let names = BTreeSet::from_iter(denied.iter().map(|it| printable(&it.destination)));
            // An agent's installation is not on a run's terms, and takes no grants.
            let advice = stored.run.as_ref().map(|_| for_environment(remedies, &stored.policy));
            format!("{WAS_DENIED}{}{}", abridged(names), advice.unwrap_or_default())
        }
    })
}

/// The remedies are keys of a template's file. A build from a Dockerfile may have no such file, so each key
/// that has a flag becomes that flag.
fn for_template(remedies: BTreeSet<&str>, policy: &Policy) -> String {
    let mut flags = Vec::new();
    let mut steps = Vec::new();
    for remedy in remedies.into_iter().take(MAX_REMEDIES) {
        match as_flag(remedy, policy) {
            Some(flag) => flags.push(flag),
            None => steps.push(remedy.to_owned()),
        }
    }
    if !flags.is_empty() {
        steps.insert(0, format!("build with `{}`", flags.join(" ")));
    }
    if steps.is_empty() {
        String::new()
    } else {
        format!(". To allow that, {}", steps.join(", and "))
    }
}

/// An environment has the grants of the command that asks for the environment.
fn for_environment(remedies: BTreeSet<&str>, policy: &Policy) -> String {
    let flags = remedies.into_iter().filter_map(|remedy| as_flag(remedy, policy));
    match Vec::from_iter(flags.take(MAX_REMEDIES)).join(" ").as_str() {
        "" => String::new(),
        flags => format!(". To allow that, add `{flags}`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_becomes_a_flag_only_if_there_is_such_a_flag() {
        let remedies = [
            r#"add to the file: allow = ["a.test:8443"]"#,
            r#"add to the file: passthrough = ["b.test"]"#,
            r#"add to the file: push = ["c.test/a/b:main"]"#,
        ];
        let expected = format!(
            ". To allow that, build with `--allow a.test:8443 --passthrough b.test`, and {}",
            remedies[2]
        );
        assert_eq!(for_template(remedies.into(), &Policy::default()), expected);
        assert_eq!(for_template(BTreeSet::new(), &Policy::default()), "");
    }
}
