//! Getting a short-lived token for a long-lived key: from GitHub for an app, or by OAuth's client credentials grant.
//! No error holds a key or a token.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use paddock_protocol::{
    api::Issuer,
    policy::{Repo, Rule},
    secret::SecretValue,
    text::quoted,
};
use reqwest::{Client, RequestBuilder, StatusCode, header};
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use url::Url;

use crate::platform::{
    clock,
    outbound::{Guard, root_cause},
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 4 << 20;
const MAX_TOKEN_BYTES: usize = 16 * 1024;
/// For a provider that does not say how long its tokens last.
const ASSUMED_LIFETIME: TimeDelta = TimeDelta::minutes(10);
const SHORTEST_LIFETIME: TimeDelta = TimeDelta::seconds(5);
const LONGEST_LIFETIME: TimeDelta = TimeDelta::days(1);

pub struct Token {
    pub value: SecretValue,
    pub lifetime: TimeDelta,
}

/// Says what is wrong with an issuer and its key, as far as that shows without asking the issuer.
pub fn check(issuer: &Issuer, key: &SecretValue) -> Result<(), String> {
    let is_text = |text: &String| {
        (1..=1024).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
    };
    match issuer {
        Issuer::GithubApp { id } if !is_text(id) => {
            Err("give the app's id, such as 123456".to_owned())
        }
        Issuer::GithubApp { id } => app_token(id, key).map(drop),
        Issuer::Oauth { client_id, scope, .. }
            if !is_text(client_id) || !scope.iter().all(is_text) =>
        {
            Err("a client's id and its scope each hold 1 to 1024 ASCII characters".to_owned())
        }
        Issuer::Oauth { token_url, .. } => token_endpoint(token_url).map(drop),
    }
}

/// The repositories that a GitHub App's token is narrowed to: those of `repositories` at the secret's destinations
/// that have the first one's owner. One token is for one installation, and so for one owner.
pub fn narrowed_to<'a>(to: &[Rule], repositories: impl Iterator<Item = &'a Repo>) -> Vec<String> {
    let is_at_destination = |repo: &&Repo| {
        let (destination, port) = repo.destination().example();
        to.iter().any(|rule| rule.allows(&destination, port))
    };
    let mut paths =
        Vec::from_iter(repositories.filter(is_at_destination).map(|repo| repo.path().to_owned()));
    let owner = paths.first().map(|path| owner_of(path).to_owned());
    paths.retain(|path| Some(owner_of(path)) == owner.as_deref());
    paths.sort();
    paths.dedup();
    paths
}

fn owner_of(repository: &str) -> &str {
    repository.split('/').next().unwrap_or_default()
}

pub async fn issue(
    guard: &Guard,
    issuer: &Issuer,
    key: &SecretValue,
    to: &[Rule],
    repositories: &[String],
) -> Result<Token, String> {
    let client = client(guard)?;
    let issued = match issuer {
        Issuer::GithubApp { id } => {
            let api = github_api(to)?;
            guard.check_url(&api)?;
            installation_token(&client, &api, &app_token(id, key)?, repositories).await
        }
        Issuer::Oauth { token_url, client_id, scope } => {
            let url = token_endpoint(token_url)?;
            guard.check_url(&url)?;
            client_credentials(&client, url, client_id, key, scope.as_deref()).await
        }
    };
    // A provider may quote what it was sent.
    issued.map_err(|cause| cause.replace(key.expose(), "REDACTED"))
}

/// Asks the issuer whether it takes the key. GitHub is asked for no token, since no repository is known yet.
pub async fn try_key(
    guard: &Guard,
    issuer: &Issuer,
    key: &SecretValue,
    to: &[Rule],
) -> Result<(), String> {
    let Issuer::GithubApp { id } = issuer else {
        return issue(guard, issuer, key, to, &[]).await.map(drop);
    };
    let api = github_api(to)?;
    guard.check_url(&api)?;
    let request =
        client(guard)?.get(format!("{api}app/installations")).bearer_auth(app_token(id, key)?);
    let (status, answer) = send(request).await?;
    require_success("GitHub", status, answer).map(drop)
}

fn client(guard: &Guard) -> Result<Client, String> {
    guard.client().timeout(ANSWER_TIMEOUT).build().map_err(|error| error.to_string())
}

fn token_endpoint(text: &str) -> Result<Url, String> {
    let is_plain = |url: &Url| {
        url.scheme() == "https" && url.username().is_empty() && url.password().is_none()
    };
    let url =
        Url::parse(text.trim()).ok().filter(|url| is_plain(url) && url.as_str().len() <= 2048);
    url.ok_or("a token's URL starts with https://, and holds no login".to_owned())
}

async fn client_credentials(
    client: &Client,
    url: Url,
    id: &str,
    secret: &SecretValue,
    scope: Option<&str>,
) -> Result<Token, String> {
    let mut form = vec![("grant_type", "client_credentials")];
    form.extend(scope.map(|scope| ("scope", scope)));
    let encode =
        |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    let request = client.post(url.clone()).basic_auth(encode(id), Some(encode(secret.expose())));
    let (mut status, mut answer) = send(request.form(&form)).await?;
    // RFC 6749 has every provider take a Basic login, and many take only the form's fields.
    if [StatusCode::BAD_REQUEST, StatusCode::UNAUTHORIZED].contains(&status) {
        form.extend([("client_id", id), ("client_secret", secret.expose())]);
        (status, answer) = send(client.post(url).form(&form)).await?;
    }
    let answer = require_success("the token endpoint", status, answer)?;
    let seconds =
        answer["expires_in"].as_i64().or_else(|| answer["expires_in"].as_str()?.parse().ok());
    token(&answer["access_token"], seconds.and_then(TimeDelta::try_seconds))
}

/// GitHub's own API has a name of its own, and an Enterprise Server's has a path.
fn github_api(to: &[Rule]) -> Result<Url, String> {
    let forge = to.first().map(ToString::to_string).unwrap_or_default();
    let forge = forge.strip_prefix("api.").unwrap_or(&forge);
    let api = match forge == "github.com" || forge.ends_with(".ghe.com") {
        true => format!("https://api.{forge}/"),
        false => format!("https://{forge}/api/v3/"),
    };
    Url::parse(&api).map_err(|_| format!("{forge} is not the name of a GitHub server"))
}

/// The JWT by which the app proves who it is.
fn app_token(id: &str, key: &SecretValue) -> Result<String, String> {
    let unusable =
        || "the value is not an app's private key. Give the .pem file that GitHub made".to_owned();
    let Ok(PrivateKeyDer::Pkcs1(der)) = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())
    else {
        return Err(unusable());
    };
    // GitHub takes ten minutes at most, and its clock may differ from ours.
    let now = clock::now().timestamp();
    let claims = json!({"iss": id, "iat": now - 60, "exp": now + 8 * 60});
    let key = EncodingKey::from_rsa_der(der.secret_pkcs1_der());
    jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key).map_err(|_| unusable())
}

async fn installation_token(
    client: &Client,
    api: &Url,
    jwt: &str,
    repositories: &[String],
) -> Result<Token, String> {
    let call = async |request: RequestBuilder| {
        let (status, answer) = send(request.bearer_auth(jwt)).await?;
        require_success("GitHub", status, answer)
    };
    let is_exact = !repositories.iter().any(|repository| repository.contains('*'));
    let installation = match repositories.first() {
        Some(first) if is_exact => {
            let found = call(client.get(format!("{api}repos/{first}/installation"))).await;
            found.map_err(|cause| {
                format!("the app's installation on {first} was not found: {cause}")
            })?
        }
        first => {
            let all = call(client.get(format!("{api}app/installations?per_page=100"))).await?;
            let owner =
                first.map(|repository| owner_of(repository)).filter(|owner| !owner.contains('*'));
            let login = |installation: &Value| {
                installation["account"]["login"].as_str().map(str::to_ascii_lowercase)
            };
            let mut fitting = all
                .as_array()
                .into_iter()
                .flatten()
                .filter(|it| owner.is_none() || login(it).as_deref() == owner);
            match (fitting.next(), fitting.next()) {
                (Some(only), None) => only.clone(),
                _ => return Err("the app has no single installation. Name the repository in a [[git]] rule, or with `paddock allow NAME --fetch REPO`".to_owned()),
            }
        }
    };
    let id = installation["id"].as_u64().ok_or("GitHub's answer names no installation")?;
    let names = Vec::from_iter(repositories.iter().filter_map(|it| Some(it.split_once('/')?.1)));
    let narrowing =
        if is_exact && !names.is_empty() { json!({"repositories": names}) } else { json!({}) };
    let answer =
        call(client.post(format!("{api}app/installations/{id}/access_tokens")).json(&narrowing))
            .await?;
    let expires_at =
        answer["expires_at"].as_str().and_then(|time| time.parse::<DateTime<Utc>>().ok());
    token(&answer["token"], expires_at.map(|time| time - clock::now()))
}

fn token(value: &Value, lifetime: Option<TimeDelta>) -> Result<Token, String> {
    let fits_header = |text: &&str| {
        (4..=MAX_TOKEN_BYTES).contains(&text.len()) && text.bytes().all(|it| it.is_ascii_graphic())
    };
    let value = value.as_str().filter(fits_header).ok_or("the answer holds no usable token")?;
    match lifetime.unwrap_or(ASSUMED_LIFETIME) {
        lifetime if lifetime < SHORTEST_LIFETIME => {
            Err("the token expires at once. Check the server's clock".to_owned())
        }
        lifetime => Ok(Token {
            value: SecretValue::new(value.to_owned()),
            lifetime: lifetime.min(LONGEST_LIFETIME),
        }),
    }
}

async fn send(request: RequestBuilder) -> Result<(StatusCode, Value), String> {
    let unreachable = |error: reqwest::Error| {
        format!("its issuer cannot be reached: {}", root_cause(&error.without_url()))
    };
    let mut response =
        request.header(header::ACCEPT, "application/json").send().await.map_err(unreachable)?;
    let mut body = Vec::new();
    while body.len() < MAX_ANSWER_BYTES
        && let Some(chunk) = response.chunk().await.map_err(unreachable)?
    {
        body.extend(chunk);
    }
    Ok((response.status(), serde_json::from_slice(&body).unwrap_or_default()))
}

/// A guest is told the cause. So the cause has OAuth's code or GitHub's message, and no free description.
fn require_success(who: &str, status: StatusCode, answer: Value) -> Result<Value, String> {
    if status.is_success() {
        return Ok(answer);
    }
    let words = answer["error"].as_str().or(answer["message"].as_str().filter(|_| who == "GitHub"));
    Err(format!(
        "{who} answered {status}{}",
        words.map(|words| format!(", {}", quoted(words))).unwrap_or_default()
    ))
}
