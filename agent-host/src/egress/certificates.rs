//! Certificates for the destinations that are intercepted.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use chrono::{DateTime, Datelike, TimeDelta, Utc};
use paddock_protocol::{host_link::Authority, policy::Destination};
use rcgen::{
    CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    date_time_ymd,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::NoServerSessionStorage,
};

use crate::lock;

const KEPT: usize = 2048;
const KEPT_FOR: TimeDelta = TimeDelta::days(1);

pub struct Certificates {
    /// One key serves every name. The key never leaves this process.
    key: KeyPair,
    signer: Mutex<Option<Arc<Signer>>>,
}

type Issued = (DateTime<Utc>, Arc<ServerConfig>);

struct Signer {
    source: Authority,
    issuer: Issuer<'static, KeyPair>,
    issued: Mutex<HashMap<Destination, Issued>>,
}

impl Certificates {
    pub fn new() -> Result<Self> {
        Ok(Self { key: KeyPair::generate()?, signer: Mutex::default() })
    }

    pub fn issue_by(&self, source: Authority) -> Result<()> {
        let mut signer = lock(&self.signer);
        if signer.as_ref().is_none_or(|current| current.source != source) {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, &source.common_name);
            let issuer = Issuer::new(params, KeyPair::from_pem(source.key.expose())?);
            *signer = Some(Arc::new(Signer { source, issuer, issued: Mutex::default() }));
        }
        Ok(())
    }

    pub fn config_for(&self, destination: &Destination) -> Result<Arc<ServerConfig>> {
        // Sessions share the certificates.
        paddock_heap::uncharged(|| self.config_at(destination, Utc::now()))
    }

    /// Ages go by the wall clock, as a certificate's dates do, also when that clock is set.
    fn config_at(
        &self,
        destination: &Destination,
        now: DateTime<Utc>,
    ) -> Result<Arc<ServerConfig>> {
        let signer = lock(&self.signer).clone().context("the host has no CA yet")?;
        if let Some((_, config)) =
            lock(&signer.issued).get(destination).filter(|(at, _)| (now - *at).abs() < KEPT_FOR)
        {
            return Ok(config.clone());
        }
        let config = Arc::new(self.issue(&signer, destination, now)?);
        let mut issued = lock(&signer.issued);
        if issued.len() >= KEPT {
            issued.clear();
        }
        issued.insert(destination.clone(), (now, config.clone()));
        Ok(config)
    }

    fn issue(
        &self,
        signer: &Signer,
        destination: &Destination,
        now: DateTime<Utc>,
    ) -> Result<ServerConfig> {
        let in_days = |days| {
            let date = now + TimeDelta::days(days);
            date_time_ymd(date.year(), date.month() as u8, date.day() as u8)
        };
        let mut params = CertificateParams::new([destination.to_string()])?;
        params.distinguished_name.push(DnType::CommonName, "Intercepted by Paddock");
        params.not_before = in_days(-1);
        params.not_after = in_days(30);
        params.serial_number = Some(rand::random::<u64>().into());
        // Strict verifiers, such as Python 3.13's, want all of these extensions.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];

        let leaf = params.signed_by(&self.key, &signer.issuer)?.der().clone();
        let chain =
            vec![leaf, CertificateDer::from_pem_slice(signer.source.certificate.as_bytes())?];
        let mut config = ServerConfig::builder_with_provider(super::ciphers::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(self.key.serialize_der().into()))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        // Guests share this configuration, and must share no TLS state.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.ignore_client_order = true;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use paddock_protocol::secret::SecretValue;

    use super::*;

    #[test]
    fn a_certificate_is_replaced_long_before_it_expires_whichever_way_the_clock_moves() {
        let authority = rcgen::generate_simple_self_signed([]).unwrap();
        let certificates = Certificates::new().unwrap();
        let source = Authority {
            root: String::new(),
            certificate: authority.cert.pem(),
            common_name: "host".to_owned(),
            key: SecretValue::new(authority.signing_key.serialize_pem()),
        };
        certificates.issue_by(source).unwrap();
        let destination = Destination::Name("a.test".parse().unwrap());
        let start = Utc::now();
        let after =
            |hours| certificates.config_at(&destination, start + TimeDelta::hours(hours)).unwrap();
        let [first, same_day, next_day, set_back] = [0, 23, 25, 0].map(after);
        assert!(Arc::ptr_eq(&first, &same_day));
        assert!(!Arc::ptr_eq(&first, &next_day) && !Arc::ptr_eq(&next_day, &set_back));
    }
}
