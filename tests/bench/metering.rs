//! A large call to a model, with and without the meter. The origin answers at once, where a model takes minutes.

use anyhow::{Result, ensure};
use paddock_tests::eventually;
use serde_json::{Value, json};

use crate::{
    report::{Report, Target, figure, numbers, percentile, rounds},
    site,
};

const BYTES: usize = 1_000_000;
const ROUNDS: usize = 15;
const CALLS: usize = 15;
const PRICES: &str = "destinations = ['metered.origin.test']
    models.m = { input = 1, output = 1, max_input = 1000000, max_output = 100000 }";

pub fn run(report: &mut Report) -> Result<()> {
    let bed = site::testbed();
    bed.write("prices.toml", PRICES);
    bed.write("request.json", request().to_string());
    bed.write("www/answer", answer());
    bed.run(
        "paddock prices set prices.toml
         echo real-value | paddock secret set anthropic --to metered.origin.test:9443 --to free.origin.test:9443",
    )
    .ok();
    let guest =
        site::guest(&bed, "--secret anthropic --budget 1000 --allow plain.origin.test:9443");
    let key = bed.ssh("s", "echo $ANTHROPIC_API_KEY").ok();
    let call = |host: &str, key: &str| {
        let curl = format!(
            "curl -sSf --http1.1 -H 'x-api-key:{key}' -H Expect: --json @request.json -w '%{{stderr}}%{{time_total}}\\n'"
        );
        let url = format!("https://{host}.origin.test:9443/v1/messages#[1-{CALLS}]");
        let times = numbers(&bed.run(&format!("{guest} {curl} {url} 2>&1 >/dev/null")).ok())?;
        anyhow::Ok(percentile(times.into_iter(), 50) * 1e3)
    };
    let [metered, free, plain] =
        rounds(ROUNDS, || Ok([call("metered", &key)?, call("free", &key)?, call("plain", "")?]))?;

    let counted = "select count(*) from events where kind = 'model' and detail #>> '{tokens,output}' = '90000'";
    let expected = ((ROUNDS + 1) * CALLS).to_string();
    eventually(|| bed.sql(counted), |count| *count == expected);
    let others = bed.sql("select count(*) from events where kind = 'model' and detail ->> 'destination' !~ '^metered'");
    ensure!(others == "0", "{others} of the peer's calls were metered");

    let work = "A streamed answer of 1 MB after a request of 1 MB, beside no metering";
    report.row(work, "ms", &[metered, free], Target::AtMost(1.2));
    report.note(format!(
        "With no screening and no secret either, that call to a model takes {} ms.",
        figure(plain.median())
    ));
    Ok(())
}

/// A conversation in which an agent has read many files.
fn request() -> Value {
    let code = "fn main() {\n    println!(\"Hello, {}!\", std::env::args().nth(1).unwrap_or_default());\n}\n".repeat(40);
    let turns = (0..BYTES / (code.len() + 450)).flat_map(|turn| {
        let id = format!("toolu_{turn}");
        let call = json!({"type": "tool_use", "id": id, "name": "Read", "input": {"path": format!("src/{turn}.rs")}});
        [
            json!({"role": "assistant", "content": [{"type": "text", "text": "I will read the next file."}, call]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": code}]}),
        ]
    });
    json!({"model": "m", "max_tokens": 100_000, "stream": true, "messages": Vec::from_iter(turns)})
}

fn answer() -> String {
    let event = |data: Value| {
        format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
    };
    let usage = json!({"input_tokens": 250_000, "output_tokens": 1});
    let text = json!({"type": "text_delta", "text": "The next few words of the answer, "});
    let delta = event(json!({"type": "content_block_delta", "index": 0, "delta": text}));
    [
        event(json!({"type": "message_start", "message": {"id": "msg_1", "model": "m", "usage": usage}})),
        event(json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}})),
        delta.repeat(BYTES / delta.len()),
        event(json!({"type": "content_block_stop", "index": 0})),
        event(json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 90_000}})),
        event(json!({"type": "message_stop"})),
    ]
    .concat()
}
