//! What sessions were denied, and what observe mode delivered with no rule.

use std::sync::Arc;

use askama::Template;
use axum::{Router, routing::get};
use chrono::TimeDelta;
use paddock_protocol::{
    SessionId,
    api::{Contact, EventFilter, SessionState},
    policy::{Decision, Denial, Policy, Rule, Verdict},
};

use super::{Moment, Page, Viewer, render};
use crate::{
    entrances::http::endpoint::endpoint,
    error::Result,
    platform::{app::App, clock, outbound::blocked_rules},
    sessions::{
        self,
        access::{Access, DenySource},
        timeline,
    },
    trail::contacts::{self, SessionContact},
};

const LISTED: usize = 200;
const WINDOW: TimeDelta = TimeDelta::days(7);

pub fn routes() -> Router<Arc<App>> {
    Router::new().route("/denials", get(endpoint!(list)))
}

/// What the session's policy makes of a denial now, which decides what its row offers.
#[derive(Debug, PartialEq)]
enum Standing {
    /// The destination is allowed now. Holds the rule that was added for this session, if there is such a
    /// rule.
    Allowed(Option<Rule>),
    /// The session has gone over to observe mode.
    Open,
    /// This rule would allow the destination.
    Unlisted(Rule),
    Forbidden(Rule, DenySource),
    /// The ceiling or the sandbox's options forbid the destination, as this text says.
    OutOfReach(String),
    /// More than the destination was at issue, so only the event can say why.
    AsRecorded,
}

impl Standing {
    fn of(denial: &Contact, verdict: Verdict, policy: &Policy, access: &Access) -> Self {
        let forbidden =
            |rule: &Rule| Self::Forbidden(rule.clone(), access.deny_source(policy, rule));
        let Some((destination, port)) = denial.destination.parse().ok().zip(denial.port) else {
            return Self::AsRecorded;
        };
        // A rule on addresses also denies the names that lead there, which only the event can tell.
        let recorded = policy.deny.iter().find(|rule| Some(rule.to_string()) == denial.rule);
        let is_plain = denial.what == "tcp" && denial.reason.is_none();
        match (policy.decide(&destination, Some(port)), recorded) {
            (Decision::Deny(Denial::Rule(rule)), _) => forbidden(&rule),
            (
                Decision::Deny(
                    cause @ (Denial::Blocked(_) | Denial::Ceiling(_) | Denial::Limited { .. }),
                ),
                _,
            ) => Self::OutOfReach(cause.to_string()),
            (_, Some(rule)) => forbidden(rule),
            _ if !is_plain => Self::AsRecorded,
            (Decision::Ask(_), None) => Self::AsRecorded,
            (Decision::Allow(_), None) => {
                let narrowest = Rule::for_connection(&denial.destination, port).ok();
                Self::Allowed(narrowest.filter(|rule| access.overlay.allow.contains(rule)))
            }
            (Decision::Observe(_), None) if verdict == Verdict::Denied => Self::Open,
            (Decision::Observe(_) | Decision::Deny(Denial::Unlisted(_)), None) => {
                Rule::for_connection(&denial.destination, port)
                    .map_or(Self::AsRecorded, Self::Unlisted)
            }
        }
    }
}

struct Row {
    id: SessionId,
    denial: Contact,
    verdict: Verdict,
    session: String,
    team: String,
    standing: Standing,
    may_change: bool,
}

impl Row {
    fn place(&self) -> String {
        let Contact { destination, port, .. } = &self.denial;
        port.map_or(destination.clone(), |port| format!("{destination}:{port}"))
    }

    fn why(&self) -> String {
        let Contact { kind, what, rule, reason, .. } = &self.denial;
        let cause = match (&self.standing, reason, rule) {
            (Standing::Forbidden(rule, source), ..) => {
                format!("the rule deny = {rule} forbids it. That rule {source}")
            }
            (Standing::OutOfReach(cause), ..) | (_, Some(cause), _) => cause.clone(),
            (_, None, Some(rule)) if kind == "connect" => {
                format!("the rule deny = {rule} forbade it")
            }
            (Standing::Allowed(_) | Standing::Open, ..) => "no rule allowed it".to_owned(),
            _ if kind == "connect" => "no rule allows it".to_owned(),
            _ => format!("no rule matches {what:.80}"),
        };
        let is_closed_now =
            matches!(self.standing, Standing::Forbidden(..) | Standing::OutOfReach(_));
        // A connection that was let through has a reason only if it failed.
        match (self.verdict.went_through(), reason) {
            (false, _) => cause,
            (true, Some(failure)) if kind == "connect" => {
                format!("let through, but failed: {failure}")
            }
            (true, _) if is_closed_now => format!("delivered at the time. Now {cause}"),
            (true, _) => format!("delivered, though {cause}"),
        }
    }

    /// The event's own advice, unless something has since come in the way of that advice.
    fn remedy(&self) -> Option<&str> {
        let applies = self.standing == Standing::AsRecorded && self.denial.reason.is_some();
        self.denial.remedy.as_deref().filter(|_| applies)
    }

    fn is_rule_removable(&self) -> bool {
        self.may_change && matches!(self.standing, Standing::Forbidden(_, DenySource::Overlay))
    }
}

#[derive(Template)]
#[template(path = "denials.html")]
struct ListPage {
    viewer: Viewer,
    denied: Vec<Row>,
    delivered: Vec<Row>,
}

async fn list(viewer: Viewer) -> Page {
    let denied = rows(&viewer, Verdict::Denied).await?;
    let delivered = rows(&viewer, Verdict::WouldDeny).await?;
    render(&ListPage { viewer, denied, delivered })
}

async fn rows(viewer: &Viewer, verdict: Verdict) -> Result<Vec<Row>> {
    let db = &viewer.app.db;
    let since = Some(clock::now() - WINDOW);
    let filter = EventFilter { since, verdict: Some(verdict), ..EventFilter::default() };
    let search = timeline::search(db, viewer.user(), filter).await?;
    let denials = contacts::latest_by_place(db, &search, LISTED).await?;
    let ids: Vec<_> = denials.iter().map(|denial| denial.session.0).collect();
    let mut sessions = sessions::load_many(db, &ids).await?;
    let blocked = blocked_rules(db).await?;
    sessions.iter_mut().for_each(|stored| stored.policy.blocked = blocked.clone());
    let rows = denials.into_iter().filter_map(|SessionContact { session, contact: denial }| {
        let stored = sessions.iter().find(|stored| stored.session.id == session)?;
        Some(Row {
            id: session,
            standing: Standing::of(&denial, verdict, &stored.policy, &stored.access),
            denial,
            verdict,
            session: stored.session.name.clone(),
            team: stored.session.team.clone(),
            may_change: stored.session.state != SessionState::Deleted
                && viewer.may(stored.control()),
        })
    });
    Ok(rows.collect())
}
