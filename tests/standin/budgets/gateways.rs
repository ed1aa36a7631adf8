//! OpenRouter, Azure OpenAI, Bedrock and a local server, under the built-in price table and secrets.

use paddock_tests::{Testbed, quote};
use serde_json::{Value, json};

const CALLS: &str = r#"
    chat() { url=$1; model=$2; shift 2; curl -sS "$url" "$@" -d '{"model": "'$model'", "stream": true}'; }
    sonnet=https://bedrock-runtime.us-east-1.amazonaws.com/model/us.anthropic.claude-sonnet-5-5
    claude='{"anthropic_version": "bedrock-2023-05-31", "max_tokens": 128000}'
    "#;

fn testbed() -> Testbed {
    let bed = Testbed::standin();
    bed.write("gateways.py", include_str!("gateways.py"));
    bed.background("gateways", "nsenter --net=internet.ns /usr/bin/python3 gateways.py");
    bed.run(
        "git init -q web; git -C web -c user.name=Tester -c user.email=tester@a.test commit -qm Start --allow-empty
         echo real-openrouter-key | paddock secret set openrouter
         echo real-bedrock-key | paddock secret set bedrock",
    )
    .ok();
    bed.wait_for_text("gateways.log", "ready");
    bed
}

/// Returns the run's report and its `model` events.
fn run(bed: &Testbed, name: &str, flags: &str, script: &str) -> (Value, Vec<Value>) {
    let script = quote(&format!("{CALLS}{script}"));
    bed.run(&format!(
        "paddock run {name} --repo web --cpus 1 --memory 512M {flags} -- sh -c {script}"
    ))
    .ok();
    let report = bed.report(name, "succeeded");
    (report, bed.events(name).into_iter().filter(|event| event["kind"] == "model").collect())
}

fn column(events: &[Value], field: &str) -> Value {
    events.iter().map(|event| event[field].clone()).collect()
}

#[test]
fn gateways_are_metered_with_their_own_secrets_and_a_local_server_is_free() {
    let bed = testbed();
    let azure = "echo real-azure-key | paddock secret set azure-openai";
    bed.run(azure).fails_with(&["--to NAME.openai.azure.com"]);
    bed.run(&format!("{azure} --to acme.openai.azure.com")).ok();
    let calls = r#"
        chat https://openrouter.ai/api/v1/chat/completions anthropic/claude-sonnet-5.5 -H "Authorization: Bearer $OPENROUTER_API_KEY"
        for deployment in gpt-6.1-sol unlisted; do
            chat "https://acme.openai.azure.com/openai/deployments/$deployment/chat/completions?api-version=1" gpt-6-luna -H "api-key: $AZURE_OPENAI_API_KEY"
        done
        bedrock() { curl -sSo /dev/null -H "Authorization: Bearer $AWS_BEARER_TOKEN_BEDROCK" "$sonnet/$1" -d "$2"; }
        bedrock invoke "$claude"; bedrock converse-stream '{"requestMetadata": {}}'; bedrock converse-stream {}
        chat http://llm.origin.test:8005/v1/chat/completions llama
        curl -sS https://openrouter.ai/api/v1/keys -H "Authorization: Bearer $OPENROUTER_API_KEY""#;
    let flags = "--budget 1 --secret openrouter --secret azure-openai --secret bedrock --allow llm.origin.test:8005";
    let (report, calls) = run(&bed, "many", flags, calls);
    assert_eq!(column(&calls, "cost"), json!([4200, 3000, 3300, 0, 3300, 0]));
    assert_eq!(
        column(&calls, "error"),
        json!([null, null, null, "throttlingException", null, null])
    );
    assert_eq!(calls[5]["tokens"]["output"], 100);
    assert_eq!(report["unpriced_calls"], 0);
    let log = bed.run("paddock logs many --raw").ok();
    assert_eq!((log.matches("Hello").count(), log.contains("usage")), (3, false), "{log}");
    assert!(log.contains("the secret openrouter only runs inference"), "{log}");
    let trail = bed.run("paddock audit many").ok();
    assert!(
        trail.contains("output limit lowered to") && trail.contains("FAILED: throttlingException"),
        "{trail}"
    );

    // The refusal's command makes the unlisted deployment work. Bedrock now gets a key that signs.
    let command = log.split('`').find(|text| text.starts_with("paddock prices fallback")).unwrap();
    bed.run(&format!(
        "{command}; echo AKIAREALREALREAL:real-aws-secret | paddock secret set bedrock"
    ))
    .ok();
    let calls = r#"
        chat https://acme.openai.azure.com/openai/deployments/unlisted/chat/completions m -H "api-key: $AZURE_API_KEY"
        curl -sSfo /dev/null --aws-sigv4 aws:amz:us-east-1:bedrock -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
            -H "x-amz-content-sha256: $(printf %s "$claude" | sha256sum | cut -c-64)" "$sonnet-v1%3A0/invoke-with-response-stream" -d "$claude""#;
    let (report, calls) =
        run(&bed, "signed", "--budget 1 --secret azure-openai --secret bedrock", calls);
    assert_eq!(column(&calls, "cost"), json!([15_000, 3300]));
    assert_eq!(column(&calls, "at_fallback_price"), json!([true, null]));
    assert!(report["warnings"].to_string().contains("fallback price"), "{report:#}");
    let sent: Value = serde_json::from_str(&bed.run("tail -n 1 calls.log").ok()).unwrap();
    assert_eq!(sent["body"]["max_tokens"], calls[1]["lowered_output_limit"]);
}
