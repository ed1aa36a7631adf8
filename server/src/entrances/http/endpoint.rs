//! Handlers with their types erased.
//!
//! Axum compiles its routing once for each type of handler, and each time the compiler proves anew
//! that the handler's whole future is `Send`. As one type, all handlers share that work.

use std::sync::Arc;

use axum::{extract::Request, handler::Handler, response::Response};
use futures_util::future::BoxFuture;

use crate::platform::app::App;

#[derive(Clone, Copy)]
pub struct Endpoint(pub fn(Request, Arc<App>) -> BoxFuture<'static, Response>);

impl Handler<(), Arc<App>> for Endpoint {
    type Future = BoxFuture<'static, Response>;

    fn call(self, request: Request, app: Arc<App>) -> Self::Future {
        (self.0)(request, app)
    }
}

/// Makes an [`Endpoint`] of an async function that axum takes as a handler.
macro_rules! endpoint {
    ($handler:expr) => {
        $crate::entrances::http::endpoint::Endpoint(|request, app| {
            axum::handler::Handler::call($handler, request, app)
        })
    };
}
pub(crate) use endpoint;

/// Routes to handlers that have `#[utoipa::path]`: [`utoipa_axum::routes`], with each handler as an
/// [`Endpoint`].
macro_rules! documented {
    ($($handler:ident),+) => {{
        $(let $handler = $crate::entrances::http::endpoint::endpoint!($handler);)+
        utoipa_axum::routes!($($handler),+)
    }};
}
pub(crate) use documented;
