//! The CA that guests trust, so that their hosts can intercept TLS. Nothing else trusts this CA.

use anyhow::{Context, Result};
use chrono::{Datelike, TimeDelta};
use paddock_protocol::{HostId, host_link::Authority, secret::SecretValue};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    date_time_ymd,
};

use super::clock;

const ROOT_NAME: &str = "Paddock sessions' root CA";
const ROOT_DAYS: i64 = 25 * 365;
/// A host gets a new certificate daily, so this lifetime only limits how long the host can do without the
/// server.
const HOST_DAYS: i64 = 90;

pub struct RootCa {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl RootCa {
    pub fn generate() -> Result<String> {
        let key = KeyPair::generate()?;
        Ok(key.serialize_pem() + &params(ROOT_NAME, ROOT_DAYS, 1).self_signed(&key)?.pem())
    }

    pub fn read(pem: &str) -> Result<Self> {
        let (key, certificate) =
            pem.split_at(pem.find("-----BEGIN CERTIFICATE").context("it holds no certificate")?);
        // The certificate goes into every guest.
        anyhow::ensure!(!certificate.contains("PRIVATE KEY"), "its key must come first");
        let issuer = Issuer::new(params(ROOT_NAME, ROOT_DAYS, 1), KeyPair::from_pem(key)?);
        Ok(Self { certificate: certificate.to_owned(), issuer })
    }

    pub fn issue_to(&self, host: HostId) -> Result<Authority> {
        let key = KeyPair::generate()?;
        let common_name = format!("Paddock host {host}");
        let certificate = params(&common_name, HOST_DAYS, 0).signed_by(&key, &self.issuer)?.pem();
        Ok(Authority {
            root: self.certificate.clone(),
            certificate,
            common_name,
            key: SecretValue::new(key.serialize_pem()),
        })
    }
}

fn params(name: &str, days: i64, levels_below: u8) -> CertificateParams {
    let in_days = |days| {
        let date = clock::now() + TimeDelta::days(days);
        date_time_ymd(date.year(), date.month() as u8, date.day() as u8)
    };
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (in_days(-1), in_days(days));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(levels_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.use_authority_key_identifier_extension = true;
    params
}
