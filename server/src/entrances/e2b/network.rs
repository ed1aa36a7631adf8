//! E2B starts from an open internet. Here the same options start from the team's policy, and only narrow it.

use axum::{extract::State, http::StatusCode};
use paddock_protocol::{
    TeamId,
    policy::{MAX_RULES, Rule},
};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::{ApiKey, Routes, find};
use crate::{
    entrances::{
        api::AppState,
        http::{
            endpoint::endpoint,
            extract::{Json, Path},
        },
    },
    error::{Error, Result},
    sessions::{
        Stored,
        access::{self, Access, Narrowing},
        lifecycle,
    },
};

const EVERYTHING: &str = "0.0.0.0/0";

pub fn routes(routes: Routes) -> Routes {
    routes.add("PUT /sandboxes/{id}/network", endpoint!(update))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    allow_out: Vec<Rule>,
    deny_out: Vec<Rule>,
    /// Older SDKs send this unasked, so it cannot be refused. Nothing is ever public.
    #[serde(rename = "allowPublicTraffic")]
    _allow_public_traffic: bool,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
}

impl Network {
    pub fn describe(Narrowing { only, deny }: &Narrowing) -> Value {
        let denied =
            deny.iter().map(Rule::to_string).chain(only.as_ref().map(|_| EVERYTHING.to_owned()));
        json!({"allowOut": only.clone().unwrap_or_default(), "denyOut": denied.collect::<Vec<_>>(), "allowPublicTraffic": false})
    }

    /// What is asked for and cannot be had is an error, since the caller counts on it.
    pub async fn narrow(
        self,
        db: &mut PgConnection,
        team: TeamId,
        access: &Access,
        has_internet: Option<bool>,
    ) -> Result<Narrowing> {
        if self.allow_out.len() > MAX_RULES {
            return Err(Error::invalid(format!("there are more than {MAX_RULES} rules")));
        }
        let (policy, _) = Access { narrowing: Narrowing::default(), ..access.clone() }
            .effective(db, team)
            .await?;
        let is_allowed = |rule: &&Rule| {
            let (destination, port) = rule.example();
            policy.decide(&destination, Some(port)).enforce().is_ok()
        };
        if let Some(rule) = self.allow_out.iter().find(|rule| !is_allowed(rule)) {
            return Err(Error::forbidden(&format!(
                "the team's policy does not allow {rule}, and an SDK can only narrow it"
            )));
        }
        let (all, deny): (Vec<_>, _) =
            self.deny_out.into_iter().partition(|rule| rule.to_string() == EVERYTHING);
        let is_closed =
            !all.is_empty() || has_internet.or(self.allow_internet_access) == Some(false);
        Ok(Narrowing { only: is_closed.then_some(self.allow_out), deny })
    }
}

async fn update(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(network): Json<Network>,
) -> Result<StatusCode> {
    let id = find(&app, &caller, &id, Stored::control).await?.session.id;
    let mut tx = app.db.begin().await?;
    access::hold(&mut tx).await?;
    let stored = lifecycle::lock(&mut tx, id).await?;
    let narrowing = network.narrow(&mut tx, stored.team, &stored.access, None).await?;
    let detail = Network::describe(&narrowing).to_string();
    Access { narrowing, ..stored.access.clone() }.save(&mut tx, stored.team, id).await?;
    lifecycle::revise(&mut tx, &stored, stored.goal, false).await?;
    access::share_with_check(&mut tx, id).await?;
    lifecycle::record(&mut tx, &caller.user.name, id, "session.narrow", Some(detail)).await?;
    tx.commit().await?;
    access::enforced(&app, &[id]).await.map(|()| StatusCode::NO_CONTENT)
}
