//! `receipt`, and what `verify` does with a receipt.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::api::{CheckResult, Receipt, RunPredicate, wire_name};
use paddock_text::{encoding, money};
use paddock_trust::{chain::PublicKey, receipt};

use super::keys;

/// A receipt holds a policy, and is otherwise small.
const MAX_BYTES: u64 = 4 << 20;

pub async fn print(name: &str) -> Result<()> {
    let client = Client::logged_in()?;
    let receipt: Receipt = client.get(&["runs", name, "receipt"]).await?;
    keys::remember(&keys::of_server(&client).await?)?;
    output::json_line(&serde_json::to_string(&receipt)?);
    Ok(())
}

/// `None` if the file is something else, such as an exported trail.
pub fn read(file: &Path) -> Result<Option<Receipt>> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|opened| opened.take(MAX_BYTES).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", file.display()))?;
    Ok(encoding::decode(&bytes).and_then(|text| serde_json::from_str(&text).ok()))
}

pub fn verify(
    file: &Path,
    receipt: &Receipt,
    keys: &[PublicKey],
    commit: Option<&str>,
    format: Format,
) -> Result<()> {
    let file = file.display();
    let (statement, signer) = receipt::verify(receipt, keys)
        .map_err(|fault| anyhow!("{file} does not verify: {fault}"))?;
    let found = &statement.predicate.commit;
    ensure!(
        commit.is_none_or(|wanted| wanted.trim().eq_ignore_ascii_case(found)),
        "{file} is genuine, but is for the commit {found}. The run may have been continued since"
    );
    format.show(&statement, |statement| {
        let run = &statement.predicate;
        let outcome = wire_name(&run.outcome);
        output::line(&format!(
            "{file} is a genuine receipt of the run {}, whose outcome is {outcome}.",
            run.name
        ));
        let rows = rows(run).into_iter().chain([("signed by", Some(signer.to_string()))]);
        output::table(rows.filter_map(|(label, value)| Some([label.to_owned(), value?])));
    })
}

fn rows(run: &RunPredicate) -> Vec<(&'static str, Option<String>)> {
    let check = |check: &Option<CheckResult>| {
        let CheckResult { command, passed, .. } = check.as_ref()?;
        Some(format!("{}: {command}", if *passed { "passed" } else { "DID NOT PASS" }))
    };
    let list =
        |names: &[String]| Some(if names.is_empty() { "none".to_owned() } else { names.join(" ") });
    let confinement = &run.confinement;
    let approvals = run.approvals.iter().map(|it| {
        ("approval", Some(format!("{}: {}", it.what, paddock_text::approval::outcome(it))))
    });
    let rows = [
        ("repo", run.repo.clone()),
        ("commit", Some(run.commit.clone())),
        ("base", Some(run.base_commit.clone())),
        ("prompt's SHA-256", run.prompt_sha256.clone()),
        ("agent", run.agent.clone()),
        ("template", Some(confinement.template.clone())),
        ("built on", confinement.built_on.clone()),
        (
            "policy",
            Some(
                confinement
                    .policy_name
                    .clone()
                    .unwrap_or("the run's own, which --json shows".to_owned()),
            ),
        ),
        ("secrets", list(&confinement.secrets)),
        ("check", check(&run.check).or(Some("none".to_owned()))),
        ("with the base's tests", check(&run.check_with_base_tests)),
        ("warnings", list(&run.warnings)),
        ("cost", Some(money(run.cost_usd))),
        ("audit trail", Some(format!("event {} has the hash {}", run.audit.seq, run.audit.hash))),
    ];
    rows.into_iter().chain(approvals).collect()
}
