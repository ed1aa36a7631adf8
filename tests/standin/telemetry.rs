//! Traces, metrics, logs and health.

use paddock_tests::{TOOLS, Testbed, eventually};
use serde_json::Value;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const EXPORT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 OTEL_BSP_SCHEDULE_DELAY=200 \
    OTEL_METRIC_EXPORT_INTERVAL=500 PADDOCK_LOG_FORMAT=json";

#[test]
fn one_trace_leads_from_the_api_through_the_host_to_the_guest() {
    let bed = Testbed::standin();
    bed.background("collector", &format!("{} {TOOLS}/collector.py", Testbed::python("tools")));
    bed.wait_for_text("collector.log", "ready");
    bed.signal("server", "TERM");
    bed.run(&format!("{EXPORT} paddock up --no-host --no-install")).ok();
    bed.start_host(EXPORT);
    bed.wait_for_text("up/logs/host.log", "{\"timestamp\"");
    bed.wait_for_host();

    let script = format!(
        "export TRACEPARENT=00-{TRACE}-b7ad6b7169203331-01; paddock create s >&2; paddock exec s printenv TRACEPARENT"
    );
    let in_guest = bed.run(&script).ok();
    assert_eq!(in_guest.split('-').nth(1), Some(TRACE));
    let parent = in_guest.split('-').nth(2).unwrap();
    for line in [
        format!("span paddock-server request {TRACE}"),
        format!("span paddock-server guest {TRACE} {parent}"),
        "metric paddock-server paddock.sessions".to_owned(),
        "metric paddock-server http.server.request.duration".to_owned(),
    ] {
        bed.wait_for_text("collector.log", &line);
    }
    bed.wait_until(&format!("grep '^span paddock-host .* {TRACE}' collector.log"));
    let logged: Value = bed.run(&format!("grep {TRACE} up/logs/host.log | tail -n 1")).json();
    assert!(logged["level"].is_string() && logged["message"].is_string(), "{logged}");

    bed.run("paddock audit s --otlp=http://127.0.0.1:4318").ok();
    bed.wait_for_text("collector.log", "log ");
}

#[test]
fn prometheus_can_scrape_and_readiness_follows_the_database() {
    let bed = Testbed::standin();
    bed.create_session("s", "");
    let parse = "import sys, prometheus_client.parser as parser
for family in parser.text_string_to_metric_families(sys.stdin.read()):
    for it in family.samples: print(it.name, it.labels.get('state'), it.value)";
    bed.write("parse.py", parse);
    let scrape = format!(
        r#"curl -sSf -H "Authorization: Bearer $(paddock token create scraper --scope read)" $PADDOCK_URL/metrics | {} parse.py"#,
        Testbed::python("tools")
    );
    let samples = bed.run(&scrape).ok();
    for sample in [
        "paddock_sessions running 1",
        "paddock_host_online None 1",
        "http_server_request_duration_seconds_count",
    ] {
        assert!(samples.contains(sample), "{samples}");
    }
    let statuses = || ["/healthz", "/readyz"].map(|path| bed.api("", "GET", path, "").0);
    assert_eq!(statuses(), [200, 200]);
    bed.signal("database", "INT");
    assert_eq!(statuses(), [200, 503]);
    bed.up();
    eventually(statuses, |statuses| *statuses == [200, 200]);
}

/// Rotel is an OpenTelemetry collector. It passes the logs on to `collector.py`, which keeps them.
#[test]
fn a_real_collector_takes_the_trail_from_a_sink_and_its_heads_give_away_a_rewrite() {
    let bed = Testbed::standin();
    let python = Testbed::python("tools");
    bed.background("collector", &format!("{python} {TOOLS}/collector.py"));
    bed.wait_for_text("collector.log", "ready");
    let rotel = bed.run(&format!("{python} -c 'import rotel; print(rotel.__path__[0])'")).ok();
    bed.background(
        "rotel",
        &format!(
            "{rotel}/rotel-agent start --otlp-http-endpoint 127.0.0.1:4319 --otlp-exporter-protocol http \
             --otlp-exporter-endpoint http://127.0.0.1:4318"
        ),
    );
    bed.wait_until("curl -s http://127.0.0.1:4319");
    let id = bed.create_session("s", "");
    bed.run("paddock sink set logs --otlp http://127.0.0.1:4319; paddock exec s echo marked; paddock stop s").ok();
    bed.wait_until(
        "paddock audit s --export s.audit; paddock verify s.audit --heads collected.jsonl",
    );
    for event in bed.events("s") {
        bed.wait_for_text("collected.jsonl", event["hash"].as_str().unwrap());
    }
    let last = bed.events("s").len();
    bed.wait_for_text("collected.jsonl", &format!("signed up to event {last}"));

    // Someone with the database takes away the end of the trail, with its signatures.
    bed.sql(&format!(
        "delete from events where session_id = '{id}' and seq > 1;
         delete from event_checkpoints where session_id = '{id}';
         update event_heads set seq = 1, signed_seq = 0, hash = (select hash from events where session_id = '{id}')
         where session_id = '{id}'"
    ));
    bed.run("paddock audit s --export cut.audit").ok();
    bed.run("paddock verify cut.audit --heads collected.jsonl").fails_with(&["does not verify"]);
}
