//! Quarantines in words.

use paddock_protocol::api::Quarantine;

/// What a quarantine covers, as the arguments with which `paddock quarantine rm` lifts it.
pub fn quarantine_target(quarantine: &Quarantine) -> String {
    match (&quarantine.session, &quarantine.user, &quarantine.team) {
        (Some(session), _, Some(team)) => format!("{session}.{team}"),
        (_, Some(user), Some(team)) => format!("--user {user} --team {team}"),
        (_, Some(user), None) => format!("--user {user}"),
        (_, None, Some(team)) => format!("--team {team}"),
        (_, None, None) => "--all".to_owned(),
    }
}
