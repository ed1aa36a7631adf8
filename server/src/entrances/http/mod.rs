//! What the entrances that speak HTTP share.

pub mod attribution;
pub mod authentication;
pub mod browser;
pub mod commands;
pub mod endpoint;
pub mod extract;
pub mod files;
pub mod in_session;
pub mod listing;
pub mod paging;
mod problem;

use std::sync::Arc;

use axum::extract::State;

use crate::platform::app::App;

pub type AppState = State<Arc<App>>;
