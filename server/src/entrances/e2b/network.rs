//! A sandbox's network options. E2B starts from an open internet. Here the same options start from the
//! team's policy, and only narrow that policy.

use axum::{extract::State, http::StatusCode};
use paddock_protocol::policy::Rule;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ApiKey, Routes};
use crate::{
    entrances::http::{
        AppState,
        endpoint::endpoint,
        extract::{Json, Path},
    },
    error::Result,
    sessions::{
        StoredSession,
        access::Narrowing,
        policy::{enforcement, narrowing},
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
    /// Older SDKs send this field unasked, so the field cannot be refused. Nothing is ever public.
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

    pub fn allowed(&self) -> &[Rule] {
        &self.allow_out
    }

    pub fn narrowing(&self, has_internet: Option<bool>) -> Narrowing {
        let (all, deny): (Vec<_>, _) =
            self.deny_out.iter().cloned().partition(|rule| rule.to_string() == EVERYTHING);
        let is_closed =
            !all.is_empty() || has_internet.or(self.allow_internet_access) == Some(false);
        Narrowing { only: is_closed.then(|| self.allow_out.clone()), deny }
    }
}

async fn update(
    State(app): AppState,
    ApiKey(caller): ApiKey,
    Path(id): Path<String>,
    Json(network): Json<Network>,
) -> Result<StatusCode> {
    let id = super::find(&app, &caller, &id, StoredSession::control).await?.session.id;
    let narrowing = network.narrowing(None);
    let detail = Network::describe(&narrowing).to_string();
    narrowing::replace(&app.db, &caller.user.name, id, network.allowed(), narrowing, detail)
        .await?;
    enforcement::enforced(&app, &[id]).await.map(|()| StatusCode::NO_CONTENT)
}
