//! Signs a request for AWS again. The guest signed it with a placeholder, which says what for.

use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use http::{HeaderValue, header, request::Parts};
use paddock_protocol::{policy::Request, secret::SecretValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::egress::{
    error::Stop,
    http::{body::Flow, head::authority},
};

/// All but RFC 3986's unreserved characters.
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub const TOKEN: &str = "x-amz-security-token";
/// For services other than S3, which do not send the body's hash ahead of it.
const MAX_BODY_BYTES: usize = 32 << 20;

pub struct Claim {
    /// `DATE/REGION/SERVICE/aws4_request`.
    scope: String,
    headers: Vec<String>,
}

impl Claim {
    pub fn of(head: &Parts, placeholder: &str) -> Option<Self> {
        let fields =
            head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix(ALGORITHM)?;
        let field =
            |name| fields.split(',').find_map(|field: &str| field.trim().strip_prefix(name));
        let scope = field("Credential=")?.strip_prefix(placeholder)?.strip_prefix('/')?.to_owned();
        Some(Self {
            scope,
            headers: field("SignedHeaders=")?
                .split(';')
                .take(128)
                .map(str::to_ascii_lowercase)
                .collect(),
        })
    }

    pub async fn sign_again(
        mut self,
        value: &SecretValue,
        request: &Request,
        head: &mut Parts,
        body: &mut Flow,
        buffers: &Arc<Semaphore>,
    ) -> Result<(), Stop> {
        let unusable = || Stop::Failed("the secret is not an AWS key".to_owned());
        let (id, secret, token) = value.aws_parts().ok_or_else(unusable)?;
        let payload = payload_hash(head, body, buffers).await?;
        head.headers.remove(TOKEN);
        self.headers.retain(|name| name != TOKEN);
        if let Some(token) = token {
            head.headers.insert(TOKEN, HeaderValue::from_str(token).map_err(|_| unusable())?);
            self.headers.push(TOKEN.to_owned());
        }
        // A signature that covers the host is of no use anywhere else.
        let host = authority(&request.destination, request.port, 443);
        head.headers.insert(header::HOST, host.try_into().map_err(|_| unusable())?);
        self.headers.push("host".to_owned());
        self.headers.sort();
        self.headers.dedup();

        let text = |name: &str| {
            let values = head.headers.get_all(name).iter().map(|value| {
                String::from_utf8_lossy(value.as_bytes())
                    .split_whitespace()
                    .collect::<Vec<_>>()
                    .join(" ")
            });
            values.collect::<Vec<_>>().join(",")
        };
        let line = |name: &String| format!("{name}:{}\n", text(name));
        let lines = self.headers.iter().map(line).collect::<String>();
        let names = self.headers.join(";");
        let path = self.canonical_path(head.uri.path());
        let query = canonical_query(head.uri.query().unwrap_or_default());
        let canonical = format!("{}\n{path}\n{query}\n{lines}\n{names}\n{payload}", head.method);
        let statement = format!(
            "{ALGORITHM}\n{}\n{}\n{}",
            text("x-amz-date"),
            self.scope,
            hex::encode(Sha256::digest(canonical))
        );
        let signature = self
            .scope
            .split('/')
            .chain([statement.as_str()])
            .fold(format!("AWS4{secret}").into_bytes(), |key, part| hmac(&key, part));

        let signed = format!(
            "{ALGORITHM} Credential={id}/{}, SignedHeaders={names}, Signature={}",
            self.scope,
            hex::encode(signature)
        );
        head.headers.insert(header::AUTHORIZATION, signed.try_into().map_err(|_| unusable())?);
        Ok(())
    }

    /// S3 signs the path as it is sent. All other services encode it a second time.
    fn canonical_path(&self, path: &str) -> String {
        if self.scope.split('/').nth(2).is_some_and(|service| service.starts_with("s3")) {
            return path.to_owned();
        }
        let segments = path.split('/').filter(|segment| !segment.is_empty());
        let encoded: String = segments
            .map(|segment| format!("/{}", percent_encode(segment.as_bytes(), RESERVED)))
            .collect();
        encoded + if path.ends_with('/') { "/" } else { "" }
    }
}

fn canonical_query(query: &str) -> String {
    let encode = |text: &str| {
        percent_encode(&percent_decode_str(text).collect::<Vec<u8>>(), RESERVED).to_string()
    };
    let pairs = query
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut pairs: Vec<_> = pairs.map(|(name, value)| (encode(name), encode(value))).collect();
    pairs.sort();
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&")
}

async fn payload_hash(
    head: &Parts,
    body: &mut Flow,
    buffers: &Arc<Semaphore>,
) -> Result<String, Stop> {
    let text = |name| head.headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    match text("x-amz-content-sha256") {
        Some(declared) if declared.starts_with("STREAMING-AWS4") => {
            Err(Stop::Refused("chunks that are signed one by one cannot be signed again. Turn off chunked encoding in the SDK".into()))
        }
        Some(declared) => Ok(declared.to_owned()),
        None => Ok(hex::encode(Sha256::digest(body.hold(&head.headers, MAX_BODY_BYTES, buffers).await?))),
}
}

fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    // HMAC takes a key of any length.
    Hmac::<Sha256>::new_from_slice(key)
        .map(|mac| mac.chain_update(text).finalize().into_bytes().to_vec())
        .unwrap_or_default()
}
