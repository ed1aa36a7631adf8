//! The offer to add to `paddock.toml` what a set-up or a check was denied.
//!
//! The repository's code chose those destinations, so only a person's yes adds one.

use anyhow::Result;
use paddock_client::{api::Client, output};
use paddock_protocol::{
    api::{Contact, PresetRules, Report, Run},
    policy::{Preset, Rule, Widening},
    text::shell_word,
};
use paddock_text::template_key;

use super::{amendment::Amendment, preparation::Draft, project::FILE};
use crate::commands::input::{can_ask, confirm};

const MAX_OFFERED: usize = 10;

#[derive(Debug, PartialEq)]
enum Grant {
    Preset(Preset),
    Destination(Rule),
}

/// Returns whether anything was added, to the file and to the draft.
pub async fn offer_to_allow(client: &Client, run: &Run, draft: &mut Draft) -> Result<bool> {
    let report: Report = client.get(&["runs", &run.id.to_string(), "report"]).await?;
    let mut presets: Vec<PresetRules> = client.all(&["presets"], &()).await?;
    let session = &mut draft.request.session;
    presets.retain(|rules| !session.presets.iter().any(|granted| granted.name() == rules.name));
    let grants = grants_for(&report.denied, &presets);
    if grants.is_empty() || draft.project.folder.as_os_str().is_empty() {
        return Ok(false);
    }
    output::note("These destinations were denied, and may be why:");
    for (grant, destinations) in &grants {
        output::note(&format!("  {}: {}", destinations.join(", "), grant.effect()));
    }
    if !can_ask() {
        let flags = Vec::from_iter(grants.iter().map(|(grant, _)| grant.flag())).join(" ");
        output::note(&format!("To add them to {FILE}, run `paddock init {flags}`"));
        return Ok(false);
    }
    let mut amendment = Amendment::default();
    for (grant, _) in grants {
        match grant {
            Grant::Preset(preset) if confirm(&format!("Add the preset {preset} to {FILE}?"))? => {
                amendment.extend("presets", [preset]);
                session.presets.push(preset);
            }
            Grant::Destination(rule) if confirm(&format!("Allow {rule} in {FILE}?"))? => {
                amendment.extend("allow", [&rule]);
                session.allow.push(rule);
            }
            Grant::Preset(_) | Grant::Destination(_) => {}
        }
    }
    if amendment.is_empty() {
        return Ok(false);
    }
    amendment.apply(&draft.project.folder)?;
    output::note("Trying again.");
    Ok(true)
}

/// Each grant, with the destinations that it would open.
fn grants_for(denied: &[Contact], presets: &[PresetRules]) -> Vec<(Grant, Vec<String>)> {
    let mut grants: Vec<(Grant, Vec<String>)> = Vec::new();
    for contact in denied.iter().filter(|contact| !contact.is_call_home) {
        let Some(grant) = grant_for(contact, presets) else { continue };
        let destination = contact.destination.clone();
        match grants.iter_mut().find(|(known, _)| *known == grant) {
            Some((_, destinations)) if destinations.contains(&destination) => {}
            Some((_, destinations)) => destinations.push(destination),
            None => grants.push((grant, vec![destination])),
        }
    }
    grants.truncate(MAX_OFFERED);
    grants
}

/// A preset comes first, since a preset only downloads. An upload, and what a `deny` or a team's
/// ceiling forbids, get no offer.
fn grant_for(contact: &Contact, presets: &[PresetRules]) -> Option<Grant> {
    let host = contact.destination.split('/').next()?;
    let port = contact.port.unwrap_or(443);
    let rule = Rule::for_connection(host, port).ok()?;
    let remedy = contact.remedy.as_deref()?;
    // The remedy is a command for a session, and a key for the build of an environment.
    let command_end = format!(" {}", shell_word(&rule.to_string()));
    let is_connection = (remedy.starts_with("paddock allow ") && remedy.ends_with(&command_end))
        || remedy.ends_with(&template_key(&Widening::Allow(rule.clone())));
    let is_download =
        [" --fetch ", " --method GET ", " --method HEAD "].iter().any(|it| remedy.contains(it));
    let (destination, _) = rule.example();
    let opens = |preset: &&PresetRules| {
        preset.allow.iter().flatten().any(|rule| rule.allows(&destination, port))
    };
    match presets.iter().find(opens) {
        Some(preset) if is_connection || is_download => preset.name.parse().ok().map(Grant::Preset),
        _ => is_connection.then_some(Grant::Destination(rule)),
    }
}

impl Grant {
    fn effect(&self) -> String {
        match self {
            Self::Preset(preset) => format!("the preset {preset} allows downloads there"),
            Self::Destination(rule) => {
                format!("allowing {rule} lets the agent send anything there")
            }
        }
    }

    fn flag(&self) -> String {
        match self {
            Self::Preset(preset) => format!("--preset {preset}"),
            Self::Destination(rule) => format!("--allow {}", shell_word(&rule.to_string())),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_narrowest_grant_that_would_work_is_offered() {
        let presets =
            from_value::<Vec<PresetRules>>(json!([{"name": "npm", "allow": ["npm.test"]}]));
        let presets = presets.unwrap();
        for (destination, port, remedy, flag) in [
            ("cdn.test", 443, "paddock allow s cdn.test", Some("--allow cdn.test")),
            ("cdn.test", 443, r#"add to the file: allow = ["cdn.test"]"#, Some("--allow cdn.test")),
            ("db.test", 5432, "paddock allow s db.test:5432", Some("--allow db.test:5432")),
            ("npm.test", 443, "paddock allow s npm.test", Some("--preset npm")),
            ("npm.test/a/b", 443, "paddock allow s --fetch npm.test/a/b", Some("--preset npm")),
            ("npm.test", 443, "paddock allow s npm.test --method PUT --path /a", None),
            ("cdn.test", 443, "paddock deny s cdn.test --undo", None),
        ] {
            let contact = from_value(json!({
                "kind": "connect", "destination": destination, "port": port, "what": "", "verdict": "denied",
                "remedy": remedy, "count": 1, "bytes_sent": 0, "bytes_received": 0,
                "last_at": "2026-01-01T00:00:00Z",
            }));
            let grant = grant_for(&contact.unwrap(), &presets);
            assert_eq!(grant.map(|grant| grant.flag()).as_deref(), flag, "{remedy}");
        }
    }
}
