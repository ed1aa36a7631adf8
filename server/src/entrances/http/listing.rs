//! The parameters that narrow a list of sessions or runs.

use axum::{extract::FromRequestParts, http::request::Parts};
use paddock_protocol::{Name, api::ListFilter, text::quoted};
use serde::Deserialize;
use utoipa::IntoParams;

use super::extract::Query;
use crate::error::{Error, Result};

pub struct Listing(pub ListFilter);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Narrowing {
    #[param(value_type = Option<String>)]
    team: Option<Name>,
    /// A user's name.
    #[param(value_type = Option<String>)]
    owner: Option<Name>,
    /// States, separated by commas. For runs, outcomes too.
    state: Option<String>,
    /// Only those that were created more than this long ago.
    older_than_seconds: Option<u32>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it is only described, since `Query` takes no parameter twice")]
pub struct Labelled {
    /// `KEY=VALUE`. Repeat the parameter to ask for several labels.
    label: Option<Vec<String>>,
}

impl<S: Sync> FromRequestParts<S> for Listing {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Query(Narrowing { team, owner, state: states, older_than_seconds }) =
            Query::from_request_parts(parts, state).await?;
        let Query::<Vec<(String, String)>>(pairs) = Query::from_request_parts(parts, state).await?;
        let labels = pairs.iter().filter(|(name, _)| name == "label").map(|(_, label)| {
            let pair =
                label.split_once('=').map(|(key, value)| (key.trim().to_owned(), value.to_owned()));
            pair.ok_or_else(|| {
                Error::invalid(format!("write the label {} as KEY=VALUE", quoted(label)))
            })
        });
        let states = states.iter().flat_map(|states| states.split(',')).map(String::from).collect();
        Ok(Self(ListFilter {
            team,
            owner,
            labels: labels.collect::<Result<_>>()?,
            states,
            older_than_seconds,
        }))
    }
}
