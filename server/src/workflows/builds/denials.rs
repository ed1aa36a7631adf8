//! What to do about the denials of a build that failed. The proxy's remedies are keys of a template's file. A
//! build from a Dockerfile may have no such file, so each key that has a flag becomes that flag.

use std::{collections::BTreeSet, time::Duration};

use paddock_protocol::{SessionId, text::shell_word};

use crate::{
    error::Result,
    platform::{app::App, clock},
    sessions::{self, timeline},
    trail::contacts,
};

const EVENTS_PATIENCE: Duration = Duration::from_secs(10);
const MAX_REMEDIES: usize = 10;

pub async fn explain(app: &App, session: SessionId) -> Result<String> {
    timeline::await_events(app, session, clock::now(), EVENTS_PATIENCE).await?;
    let name = sessions::load(&app.db, session).await?.session.name;
    let mut contacts = contacts::list(&app.db, session, None).await?;
    contacts.retain(|contact| !contact.verdict.went_through());
    if contacts.is_empty() {
        return Ok(format!("`paddock audit {name}` shows all that it did"));
    }
    let remedies = contacts.iter().filter_map(|contact| contact.remedy.as_deref());
    Ok(format!("`paddock denials {name}` shows what was denied{}", advice(remedies.collect())))
}

fn advice(remedies: BTreeSet<&str>) -> String {
    let mut flags = Vec::new();
    let mut steps = Vec::new();
    for remedy in remedies.into_iter().take(MAX_REMEDIES) {
        match flag_for(remedy) {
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

/// Takes a remedy that ends like `: allow = ["example.com"]`.
fn flag_for(remedy: &str) -> Option<String> {
    let (key, rule) = remedy.split_once(": ")?.1.strip_suffix("\"]")?.split_once(" = [\"")?;
    ["allow", "passthrough"].contains(&key).then(|| format!("--{key} {}", shell_word(rule)))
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
        assert_eq!(advice(remedies.into()), expected);
        assert_eq!(advice(BTreeSet::new()), "");
    }
}
