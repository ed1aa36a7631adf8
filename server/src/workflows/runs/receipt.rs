//! A run's receipt. Every fact in it is the server's own, or comes from the host or the check's VM.

use std::collections::{BTreeMap, BTreeSet};

use paddock_protocol::api::{
    Check, CheckResult, Receipt, RunPredicate, Statement, StatementSubject, User,
};
use sha2::{Digest, Sha256};

use super::{
    report::{self, no_work},
    run::StoredRun,
    watch,
};
use crate::{error::Result, platform::app::App, trail};

pub async fn sign(app: &App, user: &User, stored: &StoredRun) -> Result<Receipt> {
    let name = &stored.name;
    let outcome = stored.attempt.verdict.as_ref().map(|(outcome, _)| *outcome);
    let outcome = outcome.ok_or_else(|| {
        no_work(format!("{name} has a receipt once it has ended. See `paddock wait {name}`"))
    })?;
    let base_commit = stored.progress.base_commit.clone();
    let base_commit = base_commit.ok_or_else(|| {
        no_work(format!("{name} ended before it was set up, so it has no receipt"))
    })?;
    // The head is read last, so that it vouches for every call that the cost counts.
    watch::await_events(app, stored).await?;
    let report = report::of(app, user, stored).await?;
    let audit = trail::head(&app.db, stored.session()?).await?;

    let mut confinement = match stored.progress.confinement.clone() {
        Some(confinement) => confinement,
        None => report::confinement(&mut *app.db.acquire().await?, stored).await?,
    };
    let used = report.secrets.into_iter().map(|secret| secret.name);
    confinement.secrets =
        Vec::from_iter(BTreeSet::from_iter(confinement.secrets.into_iter().chain(used)));
    let run = report.run;
    let commit = run.head_commit.unwrap_or(base_commit.clone());
    let mut subjects = vec![subject(&run.branch, "gitCommit", &commit)];
    let diff_sha256 = stored.progress.current_inspection().and_then(|it| it.diff_sha256.as_ref());
    subjects.extend(diff_sha256.map(|digest| subject(&format!("{name}.patch"), "sha256", digest)));

    let sha256 = |text: &String| hex::encode(Sha256::digest(text));
    let prompts = report::prompts(&app.db, stored).await?;
    let first_prompt = stored.plan.request.prompt.as_ref();
    let result = |check: Option<Check>| {
        check.map(|Check { command, passed, exit_code, .. }| CheckResult {
            command,
            passed,
            exit_code,
        })
    };
    let predicate = RunPredicate {
        id: run.id,
        name: run.name,
        team: run.team,
        owner: run.owner,
        outcome,
        warnings: run.warnings.into_iter().map(|warning| warning.code).collect(),
        attempts: run.attempt,
        repo: run.repo,
        base_commit,
        merge_base: run.merge_base,
        commit,
        agent: run.agent,
        model: stored.named_model().map(str::to_owned),
        command: run.command,
        prompt_sha256: first_prompt.map(sha256),
        later_prompts_sha256: prompts.iter().skip(first_prompt.iter().len()).map(sha256).collect(),
        confinement,
        approvals: report.approvals,
        check: result(run.check),
        check_with_base_tests: result(run.check_with_base_tests),
        baseline: result(run.baseline),
        cost_usd: run.cost_usd,
        started_at: run.started_at,
        ended_at: run.ended_at,
        audit,
    };
    let statement = Statement {
        kind: Statement::KIND.to_owned(),
        subject: subjects,
        predicate_type: Statement::PREDICATE_TYPE.to_owned(),
        predicate,
    };
    Ok(paddock_trust::receipt::sign(&app.keys.signing.audit()?.current, &statement)?)
}

fn subject(name: &str, algorithm: &str, digest: &str) -> StatementSubject {
    let digest = BTreeMap::from([(algorithm.to_owned(), digest.to_owned())]);
    StatementSubject { name: name.to_owned(), digest }
}
