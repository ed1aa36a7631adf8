//! Quarantines in words.

use paddock_protocol::api::{Quarantine, Release};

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

/// What came of lifting a quarantine, a line for each fact.
pub fn release(Release { lifted, woken, still_quarantined, waiting }: &Release) -> Vec<String> {
    let mut lines = Vec::from_iter(lifted.iter().map(|notice| format!("Lifted: {notice}")));
    lines.push(format!("Sessions woken: {woken}"));
    if *still_quarantined > 0 {
        lines.push(format!("Sessions that another quarantine still covers: {still_quarantined}"));
    }
    lines.extend(waiting.iter().map(|cause| format!("To be woken later: {cause}")));
    lines
}
