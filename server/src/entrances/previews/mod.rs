//! A session's web server, in a browser.
//!
//! Each port of each session has an origin of its own, `PORT-ID.DOMAIN`, on which no route of ours answers.
//! What is served there is the guest's, and may be hostile to its neighbours, which the browser takes for
//! the same site. So the pass is a cookie for that one host, the guest never sees the cookie, and no other
//! origin can make a request with the cookie.

mod localhost;

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use hyper_util::rt::TokioIo;
use paddock_protocol::{
    SessionId,
    guest::{Address, Channel, Target},
};
use url::Url;

use self::localhost::Localhost;
use crate::{
    error::{Error, PreviewError, Result},
    identity::{authorization::Action, caller::Caller, tokens::verify},
    platform::app::App,
    sessions::{
        self,
        guest::Attachment,
        previews::{AUDIENCE, LIFETIME, Pass, SIGN_IN_PATH},
    },
};

/// Browsers let no other host set a cookie with this prefix.
const COOKIE: &str = "__Host-paddock-preview";

/// Takes every request for a name under the preview domain away from the API.
pub async fn divert(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let host = text(request.headers(), header::HOST)
        .and_then(|host| host.split(':').next())
        .unwrap_or_default();
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    let Some(base) = app.config.preview_url.clone() else { return next.run(request).await };
    match host
        .strip_suffix(base.0.domain().unwrap_or_default())
        .and_then(|start| start.strip_suffix('.'))
    {
        Some(label) => serve(app, &base.0, label, request).await.into_response(),
        None => next.run(request).await,
    }
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

async fn serve(app: Arc<App>, base: &Url, label: &str, mut request: Request) -> Result<Response> {
    let is_sign_in = request.uri().path() == SIGN_IN_PATH;
    let from_cookie = take_cookie(request.headers_mut());
    let token = if is_sign_in { request.uri().query().map(str::to_owned) } else { from_cookie }
        .unwrap_or_default();
    let pass = verify::<Pass>(&app.keys.signing.jwt()?, &token, AUDIENCE)
        .filter(|pass| label == format!("{}-{}", pass.port, pass.session.0.simple()));
    let pass = pass.ok_or_else(|| Error::from(PreviewError::NoPass))?;
    if is_sign_in {
        let cookie = format!(
            "{COOKIE}={token}; Path=/; Secure; HttpOnly; SameSite=Lax; Max-Age={}",
            LIFETIME.num_seconds()
        );
        return Ok((
            StatusCode::SEE_OTHER,
            [(header::SET_COOKIE, cookie.as_str()), (header::LOCATION, "/")],
        )
            .into_response());
    }
    let headers = request.headers();
    let is_visit =
        request.method() == Method::GET && text(headers, "sec-fetch-dest") == Some("document");
    let is_foreign = headers.get(header::ORIGIN).is_some_and(|origin| *origin != pass.origin(base))
        || (matches!(text(headers, "sec-fetch-site"), Some("same-site" | "cross-site"))
            && !is_visit);
    if is_foreign {
        return Err(PreviewError::ForeignOrigin.into());
    }

    let caller = Caller::with_key(&app.db, pass.key).await?;
    let stored =
        sessions::find(&app.db, &caller.user, &pass.session.to_string(), |it| Action::Use(it.team))
            .await?;
    let target = Target::Connect(Address::Tcp("localhost".to_owned(), pass.port));
    let attachment = Attachment::start(
        app.clone(),
        caller.user.name.clone(),
        stored,
        target,
        Channel::default(),
    );
    let localhost = Localhost { preview: pass.origin(base), port: pass.port };
    localhost.rewrite_request(request.headers_mut());
    let mut response =
        forward(app, caller, pass.session, attachment.opened().await?, request).await?;
    localhost.rewrite_response(response.headers_mut());
    Ok(response)
}

async fn forward(
    app: Arc<App>,
    caller: Caller,
    session: SessionId,
    attachment: Attachment,
    mut request: Request,
) -> Result<Response> {
    let no_answer =
        |error: hyper::Error| Error::from(PreviewError::NotHttp { error: error.to_string() });
    let browser = hyper::upgrade::on(&mut request);
    let channel = attachment.channel.clone();
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(attachment.into_stream()))
            .await
            .map_err(no_answer)?;
    tokio::spawn(connection.with_upgrades());
    tokio::spawn(async move {
        tokio::select! {
            _ = sessions::until_revoked(&app, &caller, session) => channel.close(),
            () = channel.closed() => {}
        }
    });
    let mut response = sender.send_request(request).await.map_err(no_answer)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guest = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (browser, guest) = tokio::try_join!(browser, guest).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(browser), &mut TokioIo::new(guest))
                .await
                .ok()
        });
    }
    confine(response.headers_mut());
    Ok(response.map(Body::new))
}

/// Removes our cookie and returns its value. The other cookies stay.
fn take_cookie(headers: &mut HeaderMap) -> Option<String> {
    let all: Vec<HeaderValue> = headers.get_all(header::COOKIE).iter().cloned().collect();
    let pairs = all
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .map(<[u8]>::trim_ascii);
    let (ours, theirs): (Vec<_>, Vec<_>) =
        pairs.partition(|pair| pair.starts_with(COOKIE.as_bytes()));
    headers.remove(header::COOKIE);
    if let (false, Ok(rest)) =
        (theirs.is_empty(), HeaderValue::from_bytes(&theirs.join(&b"; "[..])))
    {
        headers.insert(header::COOKIE, rest);
    }
    Some(String::from_utf8_lossy(ours.first()?.get(COOKIE.len() + 1..)?).into_owned())
}

/// Removes the headers that would reach beyond the preview's own origin.
fn confine(headers: &mut HeaderMap) {
    let stays_here = |cookie: &&HeaderValue| {
        let cookie = String::from_utf8_lossy(cookie.as_bytes())
            .to_ascii_lowercase()
            .replace([' ', '\t'], "");
        !cookie.contains(";domain=") && !cookie.contains(&COOKIE.to_ascii_lowercase())
    };
    let cookies: Vec<HeaderValue> =
        headers.get_all(header::SET_COOKIE).iter().filter(stays_here).cloned().collect();
    for name in ["set-cookie", "clear-site-data", "alt-svc"] {
        headers.remove(name);
    }
    cookies.into_iter().for_each(|cookie| _ = headers.append(header::SET_COOKIE, cookie));
}
