//! Random secrets, and signed tokens.

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

pub const API_KEY_PREFIX: &str = "pdk_";
pub const JWT_ISSUER: &str = "paddock";

pub fn new_secret(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(rand::random::<[u8; 32]>()))
}

pub fn hash(secret: &str) -> Vec<u8> {
    Sha256::digest(secret).to_vec()
}

pub fn sign(secret: &[u8], claims: &impl Serialize) -> Result<String> {
    EncodingKey::from_secret(secret)
        .and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &key))
        .map_err(Error::internal)
}

pub fn verify<T: DeserializeOwned>(secret: &[u8], token: &str, audience: &str) -> Option<T> {
    let mut validation = Validation::new(Algorithm::HS256);
    validation.leeway = 0;
    validation.set_issuer(&[JWT_ISSUER]);
    validation.set_audience(&[audience]);
    validation.set_required_spec_claims(&["exp", "iss", "aud"]);
    let decoded =
        jsonwebtoken::decode::<T>(token, &DecodingKey::from_secret(secret).ok()?, &validation);
    Some(decoded.ok()?.claims)
}
