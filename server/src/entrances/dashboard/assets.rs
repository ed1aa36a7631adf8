//! Scripts and styles. These assets are in the binary, so the dashboard needs nothing from elsewhere.

use axum::{
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use sha2::{Digest, Sha256};

use crate::entrances::http::extract::Path;

macro_rules! xterm {
    ($path:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/node_modules/@xterm/", $path))
    };
}

const XTERM: &str = xterm!("xterm/lib/xterm.mjs");
pub const HAS_XTERM: bool = !XTERM.is_empty();

pub async fn get(Path(name): Path<String>, headers: HeaderMap) -> Response {
    let (kind, content) = match name.as_str() {
        "app.js" => ("text/javascript", include_str!("assets/app.js")),
        "editors.js" => ("text/javascript", include_str!("assets/editors.js")),
        "forms.js" => ("text/javascript", include_str!("assets/forms.js")),
        "live.js" => ("text/javascript", include_str!("assets/live.js")),
        "morph.js" => ("text/javascript", include_str!("assets/morph.js")),
        "notice.js" => ("text/javascript", include_str!("assets/notice.js")),
        "load.js" => ("text/javascript", include_str!("assets/load.js")),
        "proof.js" => ("text/javascript", include_str!("assets/proof.js")),
        "terminal.js" => ("text/javascript", include_str!("assets/terminal.js")),
        "style.css" => ("text/css", include_str!("assets/style.css")),
        "icon.svg" => ("image/svg+xml", include_str!("assets/icon.svg")),
        "xterm.js" => ("text/javascript", XTERM),
        "xterm-fit.js" => ("text/javascript", xterm!("addon-fit/lib/addon-fit.mjs")),
        "xterm.css" => ("text/css", xterm!("xterm/css/xterm.css")),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let tag = format!("\"{}\"", hex::encode(&Sha256::digest(content)[..8]));
    let is_known = headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag);
    let headers = [
        (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
        (header::CACHE_CONTROL, "no-cache".to_owned()),
        (header::ETAG, tag),
    ];
    if is_known {
        (StatusCode::NOT_MODIFIED, headers).into_response()
    } else {
        (headers, content).into_response()
    }
}
