//! The CAs to trust, in the forms that the stores need.

use anyhow::{Context, Result};
use yasna::ASN1Result;

use crate::atomic_file;

/// The CAs that the host last named. `update-ca-certificates` rebuilds the bundle from their folder.
pub const SOURCE: &str = "/usr/local/share/ca-certificates/paddock.crt";

pub struct Authorities {
    pub pem: String,
    pub certificates: Vec<Certificate>,
}

/// Every field is DER.
pub struct Certificate {
    pub der: Vec<u8>,
    pub serial: Vec<u8>,
    pub issuer: Vec<u8>,
    pub subject: Vec<u8>,
}

impl Authorities {
    pub fn installed() -> Result<Self> {
        atomic_file::read(SOURCE).map(Self::parse)
    }

    /// Skips whatever is not a certificate, as the readers of bundles do.
    pub fn parse(pem: String) -> Self {
        let certificates = pem
            .split_inclusive("-----END CERTIFICATE-----")
            .filter_map(|text| pem::parse(&text[text.rfind("-----BEGIN CERTIFICATE-----")?..]).ok())
            .filter_map(|block| Certificate::parse(block.into_contents()).ok())
            .collect();
        Self { pem, certificates }
    }
}

impl Certificate {
    fn parse(der: Vec<u8>) -> Result<Self> {
        const VERSION_TAG: u8 = 0xa0;
        let signed = elements(elements(&der)?.first().context("it is empty")?)?;
        let mut fields = signed.into_iter().skip_while(|field| field[0] == VERSION_TAG);
        let mut field_after = |count| fields.nth(count).context("it is cut short");
        Ok(Self { serial: field_after(0)?, issuer: field_after(1)?, subject: field_after(1)?, der })
    }
}

/// The elements of a DER sequence.
pub fn elements(sequence: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|element| element.read_der()))
}

#[cfg(test)]
pub fn example() -> Authorities {
    Authorities::parse(include_str!("example.crt").to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_crlf_and_damaged_blocks_do_not_hide_a_certificate() {
        let good = example().pem.replace('\n', "\r\n");
        let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----";
        let found = Authorities::parse(format!("\u{feff}# Ours\n{damaged}\n{good}")).certificates;
        assert_eq!(found.len(), 1);
        assert_eq!(found[0].serial, [2, 1, 7]);
        assert!(found[0].subject.ends_with(b"Example") && found[0].issuer == found[0].subject);
    }
}
