//! Finding out who has sent a request.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, header, request::Parts},
};

use super::browser;
use crate::{
    error::{AccessError, Error, Result},
    identity::{caller::Caller, streams::Authentication},
    platform::app::App,
};

pub fn bearer(headers: &HeaderMap) -> Result<&str> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => Err(AccessError::NoToken.into()),
    }
}

impl FromRequestParts<Arc<App>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let caller = identify(app, parts).await?;
        parts.extensions.insert(Authentication::new(caller.clone(), app.db.clone()));
        Ok(caller)
    }
}

async fn identify(app: &App, parts: &Parts) -> Result<Caller> {
    if !parts.headers.contains_key(header::AUTHORIZATION)
        && browser::session_cookie(app, parts).is_some()
    {
        browser::require_own_page(app, &parts.headers)?;
        return browser::caller(app, parts).await;
    }
    Caller::with_bearer(app, bearer(&parts.headers)?).await
}
