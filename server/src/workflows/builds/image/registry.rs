//! Pulling an image's manifests and blobs from a registry.
//!
//! Any member chooses the address, and the registry chooses where tokens and blobs come from. So each
//! hop must pass the address guard, which the OCI client libraries have no place for.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use paddock_protocol::{
    api::RegistryLogin,
    duration::retry_after,
    text::{printable, quoted},
};
use reqwest::{Client, RequestBuilder, Response, StatusCode, header, redirect};
use serde::Deserialize;
use url::Url;

use super::manifest;
use crate::{
    error::{Error, Result, TemplateError},
    platform::{
        clock,
        objects::Content,
        outbound::{Guard, root_cause},
    },
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

const RETRY_PAUSES: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(3),
    Duration::from_secs(10),
    Duration::from_secs(30),
];
/// A registry that asks for a longer pause has a quota of hours, which a build does not wait for.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

pub struct Repository {
    client: Client,
    guard: Guard,
    /// The repository's address, which ends in `/v2/NAME/`.
    url: Url,
    login: Option<RegistryLogin>,
}

impl Repository {
    pub fn new(
        registry: &str,
        repository: &str,
        login: Option<RegistryLogin>,
        guard: Guard,
    ) -> Result<Self> {
        let url = format!("https://{registry}/v2/{repository}/").parse().map_err(|error| {
            TemplateError::bad_image(format!(
                "{} is not a registry's address: {error}",
                quoted(registry)
            ))
        })?;

        let on_redirect = guard.clone();
        let redirects =
            redirect::Policy::custom(move |attempt| match on_redirect.check_url(attempt.url()) {
                Ok(()) if attempt.previous().len() < 5 => attempt.follow(),
                Ok(()) => attempt.error("it redirects too often"),
                Err(reason) => attempt.error(reason),
            });
        let client =
            guard.client().https_only(true).redirect(redirects).build().map_err(Error::internal)?;
        Ok(Self { client, guard, url, login })
    }

    /// Asks for a new token for each blob, as a token may not outlast the download of the blob before.
    pub async fn get(&self, kind: &str, version: &str) -> Result<Content> {
        let url = self.url.join(&format!("{kind}/{version}")).map_err(Error::internal)?;
        let request = || {
            self.request(url.clone()).map(|request| request.header(header::ACCEPT, MANIFEST_TYPES))
        };
        let mut response = self.send(request()?).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = response
                .headers()
                .get(header::WWW_AUTHENTICATE)
                .and_then(|value| value.to_str().ok());
            let authorized = match challenge.and_then(token_url) {
                Some(service) => request()?.bearer_auth(self.token(service).await?),
                None => self.logged_in(request()?),
            };
            response = self.send(authorized).await?;
        }
        self.content(response)
    }

    async fn token(&self, service: Url) -> Result<String> {
        #[derive(Deserialize)]
        struct Granted {
            token: Option<String>,
            access_token: Option<String>,
        }
        let response = self.send(self.logged_in(self.request(service)?)).await?;
        let Granted { token, access_token } = manifest::parse(self.content(response)?).await?;
        token.or(access_token).ok_or_else(|| TemplateError::bad_image("the registry gave no token"))
    }

    fn request(&self, url: Url) -> Result<RequestBuilder> {
        self.guard.check_url(&url).map_err(|reason| self.failure(&reason))?;
        Ok(self.client.get(url))
    }

    fn logged_in(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.login {
            Some(RegistryLogin { user, password }) => request.basic_auth(user, Some(password)),
            None => request,
        }
    }

    /// Sends the request again, a few times, while the registry is busy or drops the connection.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        for pause in RETRY_PAUSES {
            let copy = request.try_clone().ok_or_else(|| Error::internal("a GET has no body"))?;
            let pause = match copy.send().await {
                Ok(response) if is_busy(response.status()) => match requested_pause(&response) {
                    Some(pause) if pause > LONGEST_PAUSE => return Ok(response),
                    requested => requested.unwrap_or(pause),
                },
                Ok(response) => return Ok(response),
                Err(error) if error.is_request() && !error.is_connect() => pause,
                Err(error) => return Err(self.failure(&root_cause(&error))),
            };
            clock::sleep(pause).await;
        }
        request.send().await.map_err(|error| self.failure(&root_cause(&error)))
    }

    fn content(&self, response: Response) -> Result<Content> {
        let broke_off = |error| {
            TemplateError::bad_image(format!("the registry broke off: {}", root_cause(&error)))
        };
        Err(self.failure(&match response.status() {
            StatusCode::OK => return Ok(response.bytes_stream().map_err(broke_off).boxed()),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "access is denied. Check the image's name, and log in with `--registry-user` or `docker login`".to_owned()
            }
            StatusCode::NOT_FOUND => "it has no such image".to_owned(),
            StatusCode::TOO_MANY_REQUESTS => {
                "it limits how much may be pulled. Try later, or log in with `--registry-user` or `docker login`".to_owned()
            }
            other => format!("it answered {other}"),
        }))
    }

    fn failure(&self, reason: &str) -> Error {
        TemplateError::bad_image(format!(
            "cannot pull from {}: {}",
            self.url.authority(),
            printable(reason)
        ))
    }
}

fn is_busy(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504)
}

fn requested_pause(response: &Response) -> Option<Duration> {
    retry_after(response.headers().get(header::RETRY_AFTER)?.to_str().ok()?, clock::now())
}

/// Reads a challenge such as `Bearer realm="https://…",service="…",scope="…"`.
fn token_url(challenge: &str) -> Option<Url> {
    let (_, fields) =
        challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let field = |name: &str| fields.split_once(&format!("{name}=\""))?.1.split('"').next();
    let mut url: Url = field("realm")?.parse().ok()?;
    url.query_pairs_mut().extend_pairs(
        ["service", "scope"].into_iter().filter_map(|name| Some((name, field(name)?))),
    );
    Some(url)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::Router;
    use tokio::net::TcpListener;

    use super::*;

    /// Pulls from a registry that gives these statuses in turn. Returns the error, if there is one, and the
    /// statuses that were not asked for.
    async fn pull_after(statuses: &[u16], pause: &'static str) -> (Option<String>, Vec<u16>) {
        let left = Arc::new(Mutex::new(statuses.to_vec()));
        let answers = left.clone();
        let routes = Router::new().fallback(async move || {
            let status = StatusCode::from_u16(answers.lock().unwrap().remove(0)).unwrap();
            (status, [(header::RETRY_AFTER, pause)])
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let repository = Repository {
            client: Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
            guard: Guard::new(&["127.0.0.1/32".parse().unwrap()]),
            url: format!("http://{}/v2/app/", listener.local_addr().unwrap()).parse().unwrap(),
            login: None,
        };
        tokio::spawn(axum::serve(listener, routes).into_future());
        let error = repository.get("manifests", "1").await.err().map(|error| error.to_string());
        (error, left.lock().unwrap().clone())
    }

    #[tokio::test]
    async fn a_busy_registry_is_asked_again_a_few_times() {
        assert_eq!(pull_after(&[429, 401, 503, 502, 200], "0").await, (None, vec![]));
        for (statuses, pause, words) in [
            (&[503, 503, 503, 503, 503, 200][..], "0", "503"),
            (&[429, 200], "21600", "limits how much"),
            (&[404, 200], "0", "no such image"),
        ] {
            let (error, left) = pull_after(statuses, pause).await;
            assert!(error.as_ref().is_some_and(|it| it.contains(words)), "{error:?}");
            assert_eq!(left, [200]);
        }
    }

    #[test]
    fn a_challenge_becomes_the_address_of_a_token() {
        let url = token_url(
            r#"Bearer realm="https://t.test/x",service="r",scope="repository:a/b:pull,push""#,
        );
        assert_eq!(
            url.unwrap().as_str(),
            "https://t.test/x?service=r&scope=repository%3Aa%2Fb%3Apull%2Cpush"
        );
        assert_eq!(token_url(r#"Basic realm="x""#), None);
    }
}
