//! The exchange with an OpenID provider: discovery, the authorization code flow with PKCE, and the checks
//! of OpenID Connect Core, section 3.1.3.7, on the provider's ID token.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http_body_util::{BodyExt, Limited};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, jwk::Jwk};
use paddock_protocol::text::quoted;
use reqwest::{Client, RequestBuilder, redirect};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::{Url, form_urlencoded};

use crate::{identity::tokens::new_secret, platform::config::Oidc};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// The random values that tie the provider's answer to the browser that began the sign-in.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    pub state: String,
    nonce: String,
    verifier: String,
}

impl Attempt {
    pub fn generate() -> Self {
        Self { state: new_secret(""), nonce: new_secret(""), verifier: new_secret("") }
    }
}

#[derive(Deserialize)]
pub struct Account {
    pub sub: String,
    pub email: Option<String>,
    #[serde(default, deserialize_with = "flag")]
    pub email_verified: Option<bool>,
}

/// Some providers, such as Cognito and Apple, write a flag as a string.
fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<bool>, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(text) => Some(text.eq_ignore_ascii_case("true")),
        other => other.as_bool(),
    })
}

impl Account {
    /// Takes the address together with its flag, so that one address never vouches for another.
    fn completed_by(self, userinfo: Self) -> Result<Self> {
        ensure!(userinfo.sub == self.sub, "the provider described another account");
        Ok(if userinfo.email.is_some() { userinfo } else { self })
    }
}

#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    authorization_endpoint: Url,
    token_endpoint: Url,
    userinfo_endpoint: Option<Url>,
    jwks_uri: Url,
    id_token_signing_alg_values_supported: Vec<Value>,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: String,
    access_token: String,
}

/// Each key is read apart, so that a key of an unknown kind does not spoil the others.
#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

pub struct Provider {
    http: Client,
    metadata: Metadata,
    client_id: String,
    client_secret: Option<String>,
    callback: Url,
}

impl Provider {
    pub async fn discover(settings: &Oidc, callback: Url) -> Result<Self> {
        // The operator chose the provider, so requests to the provider need no address guard.
        let http =
            Client::builder().redirect(redirect::Policy::none()).timeout(ANSWER_TIMEOUT).build()?;
        let issuer = settings.issuer.trim();
        let document = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let metadata: Metadata = fetch_json(http.get(document)).await?;
        ensure!(
            metadata.issuer == issuer,
            "the provider calls itself {}. Set `issuer` to exactly that",
            quoted(&metadata.issuer)
        );
        Ok(Self {
            http,
            metadata,
            client_id: settings.client_id.trim().to_owned(),
            client_secret: settings.client_secret.as_ref().map(|it| it.expose().trim().to_owned()),
            callback,
        })
    }

    pub fn issuer(&self) -> &str {
        &self.metadata.issuer
    }

    pub fn authorization_url(&self, attempt: &Attempt) -> Url {
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&attempt.verifier));
        let mut url = self.metadata.authorization_endpoint.clone();
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("scope", "openid email"),
            ("client_id", &self.client_id),
            ("redirect_uri", self.callback.as_str()),
            ("state", &attempt.state),
            ("nonce", &attempt.nonce),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ]);
        url
    }

    /// Trades the code that the browser has brought back for the account that signed in.
    pub async fn redeem(&self, code: &str, attempt: &Attempt) -> Result<Account> {
        let tokens: Tokens = fetch_json(self.token_request(code, attempt)).await?;
        let keys: KeySet = fetch_json(self.http.get(self.metadata.jwks_uri.clone())).await?;
        let account = self.read_id_token(&tokens.id_token, &keys, attempt)?;
        let is_complete = account.email.is_some() && account.email_verified.is_some();
        let Some(url) = self.metadata.userinfo_endpoint.as_ref().filter(|_| !is_complete) else {
            return Ok(account);
        };
        match self.userinfo(url, &tokens.access_token, &keys).await {
            Ok(userinfo) => account.completed_by(userinfo),
            // An address that is not verified may do, for a known subject or with `trust_email`.
            Err(error) if account.email.is_some() => {
                tracing::warn!("cannot read the provider's userinfo: {error:#}");
                Ok(account)
            }
            Err(error) => Err(error),
        }
    }

    async fn userinfo(&self, url: &Url, access_token: &str, keys: &KeySet) -> Result<Account> {
        let answer = fetch(self.http.get(url.clone()).bearer_auth(access_token)).await?;
        // A provider may be set up to sign this answer too.
        Ok(match jsonwebtoken::decode_header(&answer) {
            Ok(_) => serde_json::from_value(self.verify(&answer, keys, &["iss", "aud"])?)?,
            Err(_) => serde_json::from_str(&answer)?,
        })
    }

    fn token_request(&self, code: &str, attempt: &Attempt) -> RequestBuilder {
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", &attempt.verifier),
            ("redirect_uri", self.callback.as_str()),
        ];
        let mut request = self.http.post(self.metadata.token_endpoint.clone());
        // OAuth encodes both halves before HTTP's Basic scheme does (RFC 6749, section 2.3.1).
        let encode =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        match &self.client_secret {
            Some(secret) => {
                request = request.basic_auth(encode(&self.client_id), Some(encode(secret)))
            }
            None => form.push(("client_id", &self.client_id)),
        }
        request.form(&form)
    }

    fn read_id_token(&self, token: &str, keys: &KeySet, attempt: &Attempt) -> Result<Account> {
        let claims = self
            .verify(token, keys, &["iss", "aud", "exp"])
            .context("its ID token is not valid")?;
        // A token for several audiences must name the party that it was issued to.
        let is_ours = match claims.get("azp") {
            Some(party) => *party == self.client_id,
            None => [json!(self.client_id), json!([self.client_id])].contains(&claims["aud"]),
        };
        ensure!(is_ours, "its ID token may have been issued to another client");
        ensure!(claims["nonce"] == attempt.nonce, "its ID token belongs to another sign-in");
        Ok(serde_json::from_value(claims)?)
    }

    /// Returns the claims of a token that the provider has signed for this client.
    fn verify(&self, token: &str, keys: &KeySet, required: &[&str]) -> Result<Value> {
        let header = jsonwebtoken::decode_header(token)?;
        ensure!(
            self.metadata.id_token_signing_alg_values_supported.contains(&json!(header.alg)),
            "the provider does not list the algorithm {:?}",
            header.alg
        );
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[self.issuer()]);
        validation.set_audience(&[&self.client_id]);
        validation.set_required_spec_claims(required);

        // A published key must never serve as a shared secret.
        let key = if header.alg.family() == AlgorithmFamily::Hmac {
            let secret = self.client_secret.as_ref().context("it needs a `client_secret`")?;
            DecodingKey::from_secret(secret.as_bytes())?
        } else {
            keys.keys
                .iter()
                .filter(|key| key["use"] != "enc")
                .filter(|key| header.kid.as_ref().is_none_or(|id| key["kid"] == *id))
                .filter_map(|key| DecodingKey::from_jwk(&Jwk::deserialize(key).ok()?).ok())
                .find(|key| key.family() == header.alg.family())
                .context("the provider does not publish the key that signed it")?
        };
        Ok(jsonwebtoken::decode(token, &key, &validation)?.claims)
    }
}

async fn fetch(request: RequestBuilder) -> Result<String> {
    let answer = request.header(http::header::ACCEPT, "application/json").send().await?;
    let source = answer.url().clone();
    let status = answer.status();
    let body = Limited::new(reqwest::Body::from(answer), MAX_ANSWER_BYTES).collect().await;
    let bytes = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    let text = String::from_utf8_lossy(&bytes).into_owned();
    ensure!(status.is_success(), "{source} answered {status}: {text:.300}");
    Ok(text)
}

async fn fetch_json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    serde_json::from_str(&fetch(request).await?).context("cannot read the provider's answer")
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, routing::any};
    use jsonwebtoken::{Algorithm, EncodingKey, Header};
    use tokio::net::TcpListener;

    use super::*;

    const ISSUER: &str = "https://id.test";
    const CLIENT_SECRET: &str = "a secret that the provider shares with this client alone";

    fn provider() -> Provider {
        let url: Url = ISSUER.parse().unwrap();
        Provider {
            http: Client::builder().tls_certs_only([]).build().unwrap(),
            metadata: Metadata {
                issuer: ISSUER.to_owned(),
                authorization_endpoint: url.clone(),
                token_endpoint: url.clone(),
                userinfo_endpoint: None,
                jwks_uri: url.clone(),
                id_token_signing_alg_values_supported: vec![json!("ES256"), json!("HS256")],
            },
            client_id: "paddock".to_owned(),
            client_secret: Some(CLIENT_SECRET.to_owned()),
            callback: url,
        }
    }

    fn new_key() -> EncodingKey {
        EncodingKey::from_ec_der(
            &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
        )
    }

    #[tokio::test]
    async fn an_address_is_verified_by_the_id_token_or_by_userinfo_as_a_flag_or_a_string() {
        let attempt = Attempt::generate();
        let sign_in = async |mut claims: Value, userinfo: Value| {
            let expiry = jsonwebtoken::get_current_timestamp() + 3600;
            let fixed = json!({"iss": ISSUER, "aud": "paddock", "exp": expiry, "sub": "s", "nonce": attempt.nonce});
            claims.as_object_mut().unwrap().extend(fixed.as_object().unwrap().clone());
            let key = EncodingKey::from_secret(CLIENT_SECRET.as_bytes()).unwrap();
            let token = jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key);
            let tokens = json!({"id_token": token.unwrap(), "access_token": "a", "keys": []});
            let routes = Router::new()
                .route("/userinfo", any(async move || Json(userinfo)))
                .fallback(async move || Json(tokens));
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url: Url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
            tokio::spawn(axum::serve(listener, routes).into_future());
            let mut provider = provider();
            provider.metadata.userinfo_endpoint = url.join("userinfo").ok();
            provider.metadata.token_endpoint = url.clone();
            provider.metadata.jwks_uri = url;
            let account = provider.redeem("code", &attempt).await.ok()?;
            Some(format!("{} {:?}", account.email?, account.email_verified))
        };
        let bare = || json!({"email": "a@a.test"});
        let described = |sub, email| json!({"sub": sub, "email": email, "email_verified": "true"});
        for (claims, userinfo, expected) in [
            (
                json!({"email": "a@a.test", "email_verified": "True"}),
                json!(0),
                Some("a@a.test Some(true)"),
            ),
            (
                json!({"email": "a@a.test", "email_verified": "false"}),
                json!(0),
                Some("a@a.test Some(false)"),
            ),
            (bare(), described("s", json!("a@a.test")), Some("a@a.test Some(true)")),
            (bare(), described("s", json!("b@a.test")), Some("b@a.test Some(true)")),
            (bare(), described("s", Value::Null), Some("a@a.test None")),
            (bare(), json!("broken"), Some("a@a.test None")),
            (bare(), described("other", json!("a@a.test")), None),
        ] {
            assert_eq!(sign_in(claims, userinfo.clone()).await.as_deref(), expected, "{userinfo}");
        }
    }

    #[test]
    fn only_the_providers_own_token_for_this_client_and_this_attempt_is_believed() {
        let provider = provider();
        let attempt = Attempt::generate();
        let own = new_key();
        let published = json!(Jwk::from_encoding_key(&own, Algorithm::ES256).unwrap());
        let keys = KeySet { keys: vec![json!({"kty": 1}), published.clone()] };
        let now = jsonwebtoken::get_current_timestamp();
        let claims = json!({"iss": ISSUER, "aud": "paddock", "exp": now + 3600, "sub": "s", "nonce": attempt.nonce});
        let is_believed = |algorithm, key: &EncodingKey, claims: &Value| {
            let token = jsonwebtoken::encode(&Header::new(algorithm), claims, key).unwrap();
            provider.read_id_token(&token, &keys, &attempt).is_ok()
        };
        let shared = |secret: &str| EncodingKey::from_secret(secret.as_bytes()).unwrap();

        assert!(is_believed(Algorithm::ES256, &own, &claims));
        assert!(is_believed(Algorithm::HS256, &shared(CLIENT_SECRET), &claims));
        assert!(!is_believed(Algorithm::ES256, &new_key(), &claims));
        assert!(!is_believed(Algorithm::HS256, &shared(&published.to_string()), &claims));
        assert!(!is_believed(Algorithm::HS384, &shared(CLIENT_SECRET), &claims));
        for (audience, party, is_ours) in [
            (json!(["paddock", "api"]), "paddock", true),
            (json!(["paddock", "api"]), "api", false),
            (json!("paddock"), "api", false),
            (json!(["api"]), "paddock", false),
        ] {
            let mut changed = claims.clone();
            changed["aud"] = audience;
            changed["azp"] = json!(party);
            assert_eq!(is_believed(Algorithm::ES256, &own, &changed), is_ours, "{changed}");
        }
        for (name, wrong) in [
            ("iss", json!("https://other.test")),
            ("aud", json!("other")),
            ("aud", json!(["paddock", "other"])),
            ("exp", json!(now - 3600)),
            ("nonce", json!("other")),
        ] {
            let mut changed = claims.clone();
            changed[name] = wrong;
            assert!(!is_believed(Algorithm::ES256, &own, &changed), "{changed}");
            changed.as_object_mut().unwrap().remove(name);
            assert!(!is_believed(Algorithm::ES256, &own, &changed), "{changed}");
        }
    }
}
