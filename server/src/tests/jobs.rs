//! The health of background jobs, as `doctor` and Prometheus read it.

use serde_json::{Value, json};

use super::harness::{MINUTE, Paddock, assert_includes, assert_says, text};

fn jobs_where(diagnostics: &Value, fits: fn(&Value) -> bool) -> Vec<String> {
    let jobs = diagnostics["jobs"].as_array().unwrap().iter();
    jobs.filter(|job| fits(job)).map(|job| text(&job["job"])).collect()
}

#[tokio::test]
async fn every_job_reports_its_last_success() {
    let paddock = Paddock::start().await;
    let diagnostics = async || paddock.admin.get("/v1/diagnostics").await.ok();
    let have_all_run =
        |it: &Value| jobs_where(it, |job| job["last_success_at"].is_null()).is_empty();
    let jobs = jobs_where(&paddock.tick_until(diagnostics, have_all_run).await, |_| true);
    assert!(jobs.contains(&"expiry".to_owned()), "{jobs:?}");
    let metrics = paddock.admin.get("/metrics").await.ok();
    for job in jobs {
        assert_says(&metrics, &format!("paddock_job_last_success_seconds{{job_name=\"{job}\""));
        assert_says(&metrics, &format!("paddock_job_failures_total{{job_name=\"{job}\""));
    }
}

#[tokio::test]
async fn a_job_that_keeps_failing_is_overdue_alone_until_it_recovers() {
    let paddock = Paddock::start().await;
    let diagnostics = async || paddock.admin.get("/v1/diagnostics").await.ok();
    let overdue = |it: &Value| jobs_where(it, |job| job["is_overdue"] == true);
    paddock.database.execute("alter table departures rename to hidden").await;
    paddock.tick_until(&diagnostics, |it| it["job_failures"] != json!([])).await;
    paddock.advance(2 * MINUTE).await;
    let has_one_fault =
        |it: &Value| overdue(it) == ["departures"] && it["job_failures"][1].is_null();
    let failure = &paddock.tick_until(&diagnostics, has_one_fault).await["job_failures"][0];
    assert_includes(failure, json!({"job": "departures", "subject": null}));
    assert_says(&failure["error"], "does not exist");

    paddock.database.execute("alter table hidden rename to departures").await;
    let is_healthy = |it: &Value| overdue(it).is_empty() && it["job_failures"] == json!([]);
    paddock.tick_until(&diagnostics, is_healthy).await;
}
