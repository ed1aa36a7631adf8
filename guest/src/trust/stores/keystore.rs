//! Java's `cacerts`. Up to JDK 17 that is a JKS file, and from 18 a PKCS #12 file with no password.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut};
use sha1::{Digest, Sha1};
use yasna::{ASN1Result, DERWriter, Tag, models::ObjectIdentifier};

use crate::trust::authorities::{Certificate, elements};

/// Where a JDK or JRE keeps its CAs. Java prefers `jssecacerts`, which few have.
pub const IN_JAVA_HOME: &[&str] = &[
    "lib/security/cacerts",
    "lib/security/jssecacerts",
    "jre/lib/security/cacerts",
    "jre/lib/security/jssecacerts",
];

/// Starts the alias of each entry that Paddock adds.
const ALIAS: &str = "paddock:";

/// The keystore with these certificates, in place of any that Paddock added before.
pub fn with_certificates(keystore: &[u8], certificates: &[Certificate]) -> Result<Vec<u8>> {
    if keystore.starts_with(JKS_HEADER) {
        Ok(write_jks(others_in_jks(keystore)?, certificates))
    } else {
        pkcs12_with(keystore, certificates)
    }
}

/// A keystore that every version of Java reads.
pub fn create(certificates: &[Certificate]) -> Vec<u8> {
    write_jks(Vec::new(), certificates)
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// The magic number, and version 2.
const JKS_HEADER: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
const JKS_TRUSTED_CERTIFICATE: u32 = 2;

/// The checksum that ends a JKS file, under the password that every JDK ships with.
fn jks_checksum(content: &[u8]) -> [u8; 20] {
    let salted = Sha1::new().chain_update(utf16("changeit")).chain_update("Mighty Aphrodite");
    salted.chain_update(content).finalize().into()
}

fn others_in_jks(keystore: &[u8]) -> Result<Vec<&[u8]>> {
    fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
        rest.split_off(..length).context("the keystore is cut short")
    }
    let (mut rest, checksum) = keystore.split_last_chunk().context("the keystore is cut short")?;
    ensure!(*checksum == jks_checksum(rest), "the keystore has a password of its own");
    take(&mut rest, JKS_HEADER.len())?;
    let mut others = Vec::new();
    for _ in 0..rest.try_get_u32()? {
        let start = rest;
        ensure!(rest.try_get_u32()? == JKS_TRUSTED_CERTIFICATE, "the keystore holds a key");
        let alias_length = rest.try_get_u16()?;
        let alias = take(&mut rest, alias_length.into())?;
        let _created = rest.try_get_u64()?;
        let kind_length = rest.try_get_u16()?;
        take(&mut rest, kind_length.into())?;
        let certificate_length = rest.try_get_u32()?;
        take(&mut rest, certificate_length as usize)?;
        if !alias.starts_with(ALIAS.as_bytes()) {
            others.push(&start[..start.len() - rest.len()]);
        }
    }
    Ok(others)
}

fn write_jks(others: Vec<&[u8]>, certificates: &[Certificate]) -> Vec<u8> {
    let put_text = |file: &mut Vec<u8>, text: &str| {
        file.put_u16(text.len() as u16);
        file.put_slice(text.as_bytes());
    };
    let mut file = JKS_HEADER.to_vec();
    file.put_u32((others.len() + certificates.len()) as u32);
    file.extend(others.concat());
    for (index, certificate) in certificates.iter().enumerate() {
        file.put_u32(JKS_TRUSTED_CERTIFICATE);
        put_text(&mut file, &format!("{ALIAS}{index}"));
        file.put_u64(0);
        put_text(&mut file, "X.509");
        file.put_u32(certificate.der.len() as u32);
        file.put_slice(&certificate.der);
    }
    file.extend(jks_checksum(&file));
    file
}

const DATA: &[u64] = &[1, 2, 840, 113549, 1, 7, 1];
const CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 3];
const X509: &[u64] = &[1, 2, 840, 113549, 1, 9, 22, 1];
const FRIENDLY_NAME: &[u64] = &[1, 2, 840, 113549, 1, 9, 20];
/// Java trusts only the certificates that have this attribute.
const TRUSTED_USAGE: &[u64] = &[2, 16, 840, 1, 113894, 746875, 1, 1];
const ANY_USAGE: &[u64] = &[2, 5, 29, 37, 0];

/// RFC 7292: the file holds a list of safes, and each safe a list of bags.
fn pkcs12_with(keystore: &[u8], certificates: &[Certificate]) -> Result<Vec<u8>> {
    let [version, content] = &elements(keystore)?[..] else {
        bail!("the keystore has a password of its own");
    };
    let alias = utf16(ALIAS);
    let mut safes = Vec::new();
    for safe in unwrap_list(content)? {
        let mut bags = unwrap_list(&safe)?;
        bags.retain(|bag| !bag.windows(alias.len()).any(|part| part == alias));
        safes.push(bags);
    }
    safes.push(certificates.iter().enumerate().map(trusted_bag).collect());
    let safes: Vec<_> =
        safes.iter().filter(|bags| !bags.is_empty()).map(|bags| wrap_list(bags)).collect();
    Ok(sequence(&[version.clone(), wrap_list(&safes)]))
}

fn trusted_bag((index, certificate): (usize, &Certificate)) -> Vec<u8> {
    let attribute = |name, value: Vec<u8>| {
        let values =
            yasna::construct_der(|set| set.write_set_of(|set| set.next().write_der(&value)));
        sequence(&[oid(name), values])
    };
    let alias = yasna::construct_der(|writer| writer.write_bmp_string(&format!("{ALIAS}{index}")));
    let attributes = yasna::construct_der(|writer| {
        writer.write_set_of(|set| {
            set.next().write_der(&attribute(FRIENDLY_NAME, alias));
            set.next().write_der(&attribute(TRUSTED_USAGE, oid(ANY_USAGE)));
        })
    });
    let value = sequence(&[oid(X509), explicit(|writer| writer.write_bytes(&certificate.der))]);
    sequence(&[oid(CERTIFICATE_BAG), explicit(|writer| writer.write_der(&value)), attributes])
}

/// The list inside a `ContentInfo` that is not encrypted.
fn unwrap_list(content: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    let list = yasna::parse_der(content, |reader| {
        reader.read_sequence(|fields| {
            fields.next().read_oid()?;
            fields.next().read_tagged(Tag::context(0), |inner| inner.read_bytes())
        })
    })?;
    elements(&list)
}

fn wrap_list(list: &[Vec<u8>]) -> Vec<u8> {
    sequence(&[oid(DATA), explicit(|writer| writer.write_bytes(&sequence(list)))])
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|list| elements.iter().for_each(|der| list.next().write_der(der)))
    })
}

fn explicit(content: impl FnOnce(DERWriter)) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_tagged(Tag::context(0), content))
}

fn oid(arcs: &[u64]) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_oid(&ObjectIdentifier::from_slice(arcs)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trust::authorities::example;

    /// Made by keytool, each with the example certificate under the alias `theirs`.
    const KEYSTORES: [&[u8]; 2] = [include_bytes!("example.jks"), include_bytes!("example.p12")];

    #[test]
    fn a_keystore_gets_each_certificate_once_and_then_its_own_bytes_back() {
        let ours = example().certificates;
        let copies = |file: &[u8]| {
            file.windows(ours[0].der.len()).filter(|part| *part == ours[0].der).count()
        };
        for original in KEYSTORES {
            let added = with_certificates(original, &ours).unwrap();
            assert_eq!(copies(&added), 2);
            assert_eq!(with_certificates(&added, &ours).unwrap(), added);
            assert_eq!(with_certificates(&added, &[]).unwrap(), original);
        }
    }

    #[test]
    fn a_keystore_that_is_cut_short_is_refused() {
        for original in KEYSTORES {
            assert!(
                (0..original.len())
                    .all(|length| with_certificates(&original[..length], &[]).is_err())
            );
        }
    }
}
