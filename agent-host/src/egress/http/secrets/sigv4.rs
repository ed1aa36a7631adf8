//! Signs a request for AWS again. The guest's own signature, made with a placeholder, names the
//! region, the service and the headers to sign.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{
        PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
        UriPathNormalizationMode, sign,
    },
    sign::v4::SigningParams,
};
use chrono::NaiveDateTime;
use http::{HeaderValue, header, request::Parts};
use paddock_protocol::{policy::Request, secret::SecretValue};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::egress::{
    error::ProxyError,
    http::{body::ProxyBody, head::authority},
};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub const TOKEN: &str = "x-amz-security-token";
/// For services other than S3, which do not send the body's hash ahead of the body.
const MAX_BODY_BYTES: usize = 32 << 20;
/// Encoding can triple a target, and `aws-sigv4` panics if the result passes a URI's 64 KiB.
const MAX_TARGET_BYTES: usize = 20 << 10;
const MAX_SIGNED_HEADERS: usize = 128;

/// What the guest's `Authorization` header says was signed.
pub struct Claim {
    region: String,
    service: String,
    headers: Vec<String>,
}

impl Claim {
    pub fn of(head: &Parts, placeholder: &str) -> Option<Self> {
        let fields =
            head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix(ALGORITHM)?;
        let field =
            |name| fields.split(',').find_map(|field: &str| field.trim().strip_prefix(name));
        let scope = field("Credential=")?.strip_prefix(placeholder)?.strip_prefix('/')?;
        let [_date, region, service, "aws4_request"] = scope.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let headers = field("SignedHeaders=")?.split(';').take(MAX_SIGNED_HEADERS);
        Some(Self {
            region: region.to_owned(),
            service: service.to_owned(),
            headers: headers.map(str::to_ascii_lowercase).collect(),
        })
    }

    pub async fn sign_again(
        &self,
        value: &SecretValue,
        request: &Request,
        head: &mut Parts,
        body: &mut ProxyBody,
        buffers: &Arc<Semaphore>,
    ) -> Result<(), ProxyError> {
        let not_a_key = || ProxyError::Failed("the secret is not an AWS key".to_owned());
        let (id, secret, token) = value.aws_parts().ok_or_else(not_a_key)?;
        let key = Credentials::new(id, secret, token.map(str::to_owned), None, "paddock");
        let payload_hash = payload_hash(head, body, buffers).await?;
        let host = authority(&request.destination, request.port, 443);
        self.sign(key, &host, payload_hash, head).map_err(|error| {
            ProxyError::Refused(format!("the request cannot be signed again: {error}"))
        })
    }

    fn sign(
        &self,
        key: Credentials,
        host: &str,
        payload_hash: String,
        head: &mut Parts,
    ) -> anyhow::Result<()> {
        let target = head.uri.to_string();
        anyhow::ensure!(target.len() <= MAX_TARGET_BYTES, "its path and query are too long");
        head.headers.remove(TOKEN);
        // A signature that covers the host is of no use anywhere else.
        head.headers.insert(header::HOST, host.try_into()?);
        let headers: Vec<(&str, &str)> = head
            .headers
            .iter()
            .filter(|(name, _)| {
                *name == header::HOST || self.headers.iter().any(|signed| name.as_str() == signed)
            })
            .map(|(name, value)| Ok((name.as_str(), str::from_utf8(value.as_bytes())?)))
            .collect::<anyhow::Result<_>>()?;
        let payload = SignableBody::Precomputed(payload_hash);
        let request =
            SignableRequest::new(head.method.as_str(), target, headers.into_iter(), payload)?;

        let identity = key.into();
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name(&self.service)
            .time(signing_time(head).context("it has no valid X-Amz-Date")?)
            .settings(self.settings())
            .build()?;
        let (instructions, _) = sign(request, &params.into())?.into_parts();
        for added in instructions.into_parts().0 {
            let mut value = HeaderValue::from_str(added.value())?;
            value.set_sensitive(true);
            head.headers.insert(added.name(), value);
        }
        Ok(())
    }

    fn settings(&self) -> SigningSettings {
        let mut settings = SigningSettings::default();
        // S3 signs the path as it is sent. All other services encode the path a second time.
        if self.service.starts_with("s3") {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        settings
    }
}

fn signing_time(head: &Parts) -> Option<SystemTime> {
    let text = head.headers.get("x-amz-date")?.to_str().ok()?;
    let time = NaiveDateTime::parse_from_str(text, "%Y%m%dT%H%M%SZ").ok()?;
    let seconds = u32::try_from(time.and_utc().timestamp()).ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))
}

async fn payload_hash(
    head: &Parts,
    body: &mut ProxyBody,
    buffers: &Arc<Semaphore>,
) -> Result<String, ProxyError> {
    let text = |name| head.headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    match text("x-amz-content-sha256") {
        Some(declared) if declared.starts_with("STREAMING-AWS4") => Err(ProxyError::Refused(
            "chunks that are signed one by one cannot be signed again. Turn off chunked encoding \
             in the SDK"
                .into(),
        )),
        Some(declared) => Ok(declared.to_owned()),
        None => {
            let whole = body.buffer_all(&head.headers, MAX_BODY_BYTES, buffers).await?;
            Ok(hex::encode(Sha256::digest(whole)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATE: &str = "20260102T030405Z";

    fn signed(target: &str, date: &str) -> anyhow::Result<Parts> {
        let claim = format!(
            "{ALGORITHM} Credential=placeholder/20260102/eu-west-1/sqs/aws4_request, \
             SignedHeaders=x-amz-date, Signature=0"
        );
        let request = http::Request::get(target)
            .header(header::AUTHORIZATION, claim)
            .header("x-amz-date", date)
            .header(TOKEN, "the guest's");
        let (mut head, ()) = request.body(()).unwrap().into_parts();
        let key = Credentials::new("ID", "secret", Some("token".to_owned()), None, "test");
        Claim::of(&head, "placeholder").unwrap().sign(key, "a.test", "0".repeat(64), &mut head)?;
        Ok(head)
    }

    #[test]
    fn the_host_and_the_secrets_token_are_signed_whatever_the_guest_listed() {
        let headers = signed("/", DATE).unwrap().headers;
        let expected = "Credential=ID/20260102/eu-west-1/sqs/aws4_request, \
                        SignedHeaders=host;x-amz-date;x-amz-security-token,";
        assert!(headers[header::AUTHORIZATION].to_str().unwrap().contains(expected));
        assert_eq!(headers[TOKEN], "token");
    }

    #[test]
    fn an_outsize_target_or_date_is_refused() {
        let target = |length: usize| format!("/?{}", "!".repeat(length - 2));
        assert!(signed(&target(MAX_TARGET_BYTES), DATE).is_ok());
        assert!(signed(&target(MAX_TARGET_BYTES + 1), DATE).is_err());
        assert!(signed("/", "99991231T235960Z").is_err());
    }
}
