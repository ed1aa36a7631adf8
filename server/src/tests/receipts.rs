//! What a receipt says, and that it says so only as it was signed.

use base64::{Engine, prelude::BASE64_STANDARD};
use paddock_protocol::api::Receipt;
use paddock_trust::{chain::PublicKey, receipt::verify};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::harness::{Paddock, assert_includes, text};

#[tokio::test]
async fn a_receipt_binds_the_commit_to_what_the_run_had_when_it_ended() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/secrets/anthropic", json!({"value": "hunter2"})).await.ok();
    let session = json!({"secrets": ["anthropic"], "allow": ["a.test"]});
    paddock
        .start_endless_run(
            admin,
            "night",
            json!({"prompt": "Mend", "check": "test", "session": session}),
        )
        .await;
    admin.get("/v1/runs/night/receipt").await.refused("no_work", "once it has ended");
    super::budgets::call_model(&paddock.host(), "night", Some(250_000));
    paddock.host().end_agent("night", 0).await;
    let report = admin.report("night", "succeeded").await;
    let policy = admin.session("night").await["policy"].take();
    admin.remove("night").await.ok();
    admin.delete("/v1/secrets/anthropic").await.ok();

    let keys =
        PublicKey::parse_all(&text(&admin.get("/v1/server").await.ok()["audit_key"])).unwrap();
    assert_eq!(PublicKey::parse_all(&keys[0].to_pem().replace('\n', "\r\n")).unwrap(), keys);
    let receipt: Receipt =
        serde_json::from_value(admin.get("/v1/runs/night/receipt").await.ok()).unwrap();
    let statement = json!(verify(&receipt, &keys).unwrap().0);
    let diff = text(&admin.get("/v1/runs/night/diff").await.ok());
    assert_eq!(statement["subject"][0]["digest"]["gitCommit"], report["head_commit"]);
    assert_eq!(statement["subject"][1]["digest"]["sha256"], hex::encode(Sha256::digest(diff)));
    let expected = json!({
        "base_commit": report["base_commit"], "outcome": "succeeded", "template": "base", "policy": policy,
        "prompt_sha256": hex::encode(Sha256::digest("Mend")), "secrets": ["anthropic"], "cost_usd": 0.25,
        "check": {"command": "test", "passed": true}, "audit": {"trail": report["session"]},
    });
    assert_includes(&statement["predicate"], expected);
    let head = &statement["predicate"]["audit"];
    let is_in_chain = format!(
        "select from events where seq = {} and hash = '\\x{}'",
        head["seq"],
        text(&head["hash"])
    );
    assert_eq!(paddock.database.execute(&is_in_chain).await, 1);

    let payload = String::from_utf8(BASE64_STANDARD.decode(&receipt.payload).unwrap()).unwrap();
    let cheaper = Receipt {
        payload: BASE64_STANDARD.encode(payload.replace("0.25", "0.01")),
        ..receipt.clone()
    };
    let other_type = Receipt { payload_type: "text/plain".to_owned(), ..receipt.clone() };
    let unsigned = Receipt { signatures: Vec::new(), ..receipt.clone() };
    for forged in [cheaper, other_type, unsigned] {
        assert!(verify(&forged, &keys).unwrap_err().contains("has been changed"));
    }
    let other_key = PublicKey::parse_all(&format!("ed25519:{}", "11".repeat(32))).unwrap();
    assert!(verify(&receipt, &other_key).is_err());
}
