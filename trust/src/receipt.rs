//! Signing and checking a run's receipt, which is an in-toto statement in a DSSE envelope.

use base64::{Engine, prelude::BASE64_STANDARD};
use paddock_protocol::api::{Receipt, ReceiptSignature, Statement};

use crate::chain::{PublicKey, SigningKey};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

/// DSSE's pre-authentication encoding. No message about a trail starts like this, so one key can sign both.
fn message(payload_type: &str, payload: &[u8]) -> Vec<u8> {
    let head = format!("DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len());
    [head.as_bytes(), payload].concat()
}

pub fn sign(key: &SigningKey, statement: &Statement) -> serde_json::Result<Receipt> {
    let payload = serde_json::to_vec(statement)?;
    let sig = BASE64_STANDARD.encode(key.sign_message(&message(PAYLOAD_TYPE, &payload)));
    Ok(Receipt {
        payload_type: PAYLOAD_TYPE.to_owned(),
        payload: BASE64_STANDARD.encode(payload),
        signatures: vec![ReceiptSignature { sig }],
    })
}

/// Returns the statement, and which of the keys has signed it. Nothing of the payload is read before that is known.
pub fn verify<'a>(
    receipt: &Receipt,
    keys: &'a [PublicKey],
) -> Result<(Statement, &'a PublicKey), String> {
    let payload =
        BASE64_STANDARD.decode(&receipt.payload).map_err(|_| "its payload is not base64")?;
    let message = message(&receipt.payload_type, &payload);
    let signatures = receipt.signatures.iter().flat_map(|it| BASE64_STANDARD.decode(&it.sig));
    let signatures = Vec::from_iter(signatures);
    let signer = keys.iter().find(|key| signatures.iter().any(|it| key.has_signed(&message, it)));
    let signer = signer.ok_or("it has been changed, or none of the keys has signed it")?;
    let statement = serde_json::from_slice(&payload).ok().filter(|it: &Statement| {
        receipt.payload_type == PAYLOAD_TYPE && it.predicate_type == Statement::PREDICATE_TYPE
    });
    Ok((statement.ok_or("it is signed, but is no receipt that this release can read")?, signer))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_signed_message_is_that_of_the_specifications_example() {
        assert_eq!(
            super::message("http://example.com/HelloWorld", b"hello world"),
            b"DSSEv1 29 http://example.com/HelloWorld 11 hello world"
        );
    }
}
