//! Answers, shaped as the types of the providers' SDKs have them.

use base64::{Engine, prelude::BASE64_STANDARD};
use paddock_protocol::run::prices::Tokens;

use super::*;
use crate::egress::http::models::answer::UsageChunkFilter;

const FRAMES: &str = "application/vnd.amazon.eventstream";

fn frame(header: &str, value: &str, payload: &Value) -> Vec<u8> {
    let mut headers = b"\x05:flag\x00".to_vec();
    headers.push(header.len() as u8);
    headers.extend([header.as_bytes(), &[7, 0, value.len() as u8], value.as_bytes()].concat());
    let payload = payload.to_string().into_bytes();
    let lengths = [16 + headers.len() + payload.len(), headers.len(), 0];
    let prelude = lengths.map(|length| (length as u32).to_be_bytes()).concat();
    [prelude, headers, payload, vec![0; 4]].concat()
}

fn chunk(message: &Value) -> Vec<u8> {
    frame(":event-type", "chunk", &json!({"bytes": BASE64_STANDARD.encode(message.to_string())}))
}

fn message_start() -> Value {
    let usage = json!({
        "input_tokens": 7, "output_tokens": 1, "cache_read_input_tokens": 3, "cache_creation_input_tokens": 6,
        "cache_creation": {"ephemeral_5m_input_tokens": 2, "ephemeral_1h_input_tokens": 4},
    });
    json!({"type": "message_start", "message": {"model": MODEL, "usage": usage}})
}

fn cost(message: &Value) -> u64 {
    bill(&whole(message), Ending::Whole, DOLLAR).cost.unwrap()
}

#[test]
fn every_providers_counts_are_found_even_if_the_guest_leaves_right_after_them() {
    let all = Tokens { input: 7, output: 5, cache_read: 3, cache_write: 2, long_cache_write: 4 };
    let unwritten = Tokens { cache_write: 0, long_cache_write: 0, ..all };
    let delta = json!({"type": "message_delta", "usage": {"input_tokens": 0, "output_tokens": 5}});
    let responses = json!({"input_tokens": 16, "output_tokens": 5, "input_tokens_details": {
        "cached_tokens": 3, "cache_write_tokens": 6, "cache_write_tokens_details": {"ttl_12h_tokens": 4},
    }});
    let litellm = json!({
        "prompt_tokens": 16, "completion_tokens": 5, "cache_read_input_tokens": 3, "cache_creation_input_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 3, "cache_creation_token_details": {"ephemeral_1h_input_tokens": 4}},
    });
    let reasoned = json!({
        "prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 15, "prompt_tokens_details": {"cached_tokens": 3},
    });
    let gemini = json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": {
        "promptTokenCount": 9, "toolUsePromptTokenCount": 1, "cachedContentTokenCount": 3,
        "candidatesTokenCount": 2, "thoughtsTokenCount": 3,
    }});
    let converse = json!({"usage": {
        "inputTokens": 7, "outputTokens": 5, "cacheReadInputTokens": 3, "cacheWriteInputTokens": 6,
        "cacheDetails": [{"ttl": "1h", "inputTokens": 4}, {"ttl": "5m", "inputTokens": 2}],
    }});
    let metrics = json!({"amazon-bedrock-invocationMetrics": {
        "inputTokenCount": 7, "outputTokenCount": 5, "cacheReadInputTokenCount": 3,
    }});
    let forged = json!([{"input": {"usage": {"output_tokens": 0}}}]);
    for (content_type, body, tokens) in [
        (EVENTS, events(&[message_start(), delta.clone()]), all),
        (
            EVENTS,
            events(&[json!({"type": "response.incomplete", "response": {"usage": responses}})]),
            all,
        ),
        (JSON, json!({"content": forged, "usage": litellm}).to_string().into(), all),
        (EVENTS, events(&[json!({"choices": [], "usage": reasoned})]), unwritten),
        (EVENTS, events(std::slice::from_ref(&gemini)), unwritten),
        (JSON, json!([{}, gemini]).to_string().into(), unwritten),
        (FRAMES, [chunk(&message_start()), chunk(&delta)].concat(), all),
        (FRAMES, frame(":event-type", "metadata", &converse), all),
        (FRAMES, chunk(&metrics), unwritten),
    ] {
        let bill = bill(&receive(200, content_type, &body, Ending::Cut), Ending::Cut, DOLLAR);
        assert_eq!((bill.tokens, bill.error), (Some(tokens), None), "{}", body.escape_ascii());
        assert_eq!(bill.cost, Some(if tokens == all { 171 } else { 129 }));
    }
}

#[test]
fn a_call_that_the_guest_cuts_or_that_has_no_counts_costs_its_reservation() {
    let running = json!({"prompt_tokens": 5, "completion_tokens": 1});
    let counts = json!({"usage": {"output_tokens": 5}});
    for (content_type, body, ending) in [
        (EVENTS, events(&[message_start()]), Ending::Cut),
        (EVENTS, events(&[json!({"response": {"usage": null, "error": null}})]), Ending::Cut),
        (
            EVENTS,
            events(&[json!({"choices": [{"finish_reason": null}], "usage": running})]),
            Ending::Cut,
        ),
        (EVENTS, events(&[json!({"usageMetadata": {"promptTokenCount": 5}})]), Ending::Cut),
        (FRAMES, chunk(&message_start()), Ending::Cut),
        (FRAMES, vec![0xff; 40], Ending::Cut),
        (EVENTS, b"data: {}\n\ndata: [DONE]\n\n".to_vec(), Ending::Whole),
        (JSON, events(std::slice::from_ref(&counts)), Ending::Whole),
        ("text/plain", counts.to_string().into(), Ending::Whole),
    ] {
        let bill = bill(&receive(200, content_type, &body, ending), ending, DOLLAR);
        assert_eq!((bill.cost, bill.error), (Some(DOLLAR), None), "{}", body.escape_ascii());
        assert!(bill.is_estimated);
    }
}

#[test]
fn a_call_that_the_provider_fails_costs_what_the_provider_has_counted() {
    let overloaded = json!({"type": "error", "error": {"type": "overloaded_error"}});
    let google = json!({"error": {"code": 503, "status": "UNAVAILABLE"}});
    let failed = |usage: Value| {
        let response =
            json!({"status": "failed", "error": {"code": "server_error"}, "usage": usage});
        events(&[json!({"type": "response.failed", "response": response})])
    };
    let quota = json!({"error": {"type": "invalid_request_error", "code": "insufficient_quota"}});
    let blocked = json!({"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 5}});
    let throttled = frame(":exception-type", "throttlingException", &json!({"message": "Wait"}));
    for (status, content_type, body, error, cost) in [
        (529, JSON, overloaded.to_string().into(), "overloaded_error", 0),
        (429, JSON, quota.to_string().into(), "insufficient_quota", 0),
        (503, EVENTS, google.to_string().into(), "UNAVAILABLE", 0),
        (502, "text/html", b"<html>".to_vec(), "http_502", 0),
        (200, JSON, json!({"error": {"code": 502}}).to_string().into(), "http_502", 0),
        (200, EVENTS, events(std::slice::from_ref(&overloaded)), "overloaded_error", 0),
        (200, EVENTS, events(&[message_start(), overloaded.clone()]), "overloaded_error", 91),
        (200, EVENTS, b"event: error\ndata: Overloaded\n\n".to_vec(), "error", 0),
        (200, EVENTS, failed(Value::Null), "server_error", 0),
        (200, EVENTS, failed(json!({"input_tokens": 10})), "server_error", 40),
        (
            200,
            EVENTS,
            events(&[json!({"type": "error", "code": "slow_down", "message": "Wait"})]),
            "slow_down",
            0,
        ),
        (200, EVENTS, events(&[json!({"choices": [{"finish_reason": "error"}]})]), "error", 0),
        (200, EVENTS, events(std::slice::from_ref(&google)), "UNAVAILABLE", 0),
        (200, EVENTS, format!("data: {{}}\n\n{google:#}").into(), "UNAVAILABLE", 0),
        (200, EVENTS, events(&[blocked]), "SAFETY", 20),
        (200, FRAMES, [chunk(&message_start()), throttled].concat(), "throttlingException", 91),
    ] {
        // A client leaves as soon as it has read the error.
        let bill = bill(&receive(status, content_type, &body, Ending::Cut), Ending::Cut, DOLLAR);
        assert_eq!(
            (bill.error.as_deref(), bill.cost),
            (Some(error), Some(cost)),
            "{}",
            body.escape_ascii()
        );
    }
}

#[test]
fn a_stream_that_the_provider_drops_costs_its_input_and_what_its_time_allowed() {
    for ending in [Ending::Broken, Ending::Whole] {
        let bill = bill(&receive(200, EVENTS, &events(&[message_start()]), ending), ending, DOLLAR);
        assert_eq!(
            (bill.error.as_deref(), bill.cost),
            (Some("broken_stream"), Some(71 + 500 * 20))
        );
    }
}

#[test]
fn each_pass_is_billed_at_the_price_of_its_own_model() {
    let pass = |kind: &str, model: Value| json!({"type": kind, "model": model, "input_tokens": 100, "output_tokens": 10});
    let answer = |model: &str, iterations: Value| json!({"model": model, "usage": {"input_tokens": 100, "output_tokens": 10, "iterations": iterations}});
    let own = pass("message", Value::Null);
    let compaction = pass("compaction", Value::Null);
    let fell_back =
        answer("claude-dear", json!([own, pass("fallback_message", json!("claude-dear"))]));
    for (message, expected) in [
        (answer("claude-main-20260101", Value::Null), 600),
        (answer("a gateway's own name", json!([])), 600),
        (answer("anthropic/claude-dear", Value::Null), 1500),
        (answer(MODEL, json!([compaction, own, own])), 1800),
        (answer(MODEL, json!([compaction])), 1200),
        (answer(MODEL, json!([own, pass("advisor_message", json!("claude-dear"))])), 2100),
        (fell_back.clone(), 2100),
    ] {
        assert_eq!(cost(&message), expected, "{message}");
    }
    let bill = bill(&whole(&fell_back), Ending::Whole, DOLLAR);
    assert_eq!(bill.answered_by.as_deref(), Some("claude-dear"));
    assert_eq!(bill.tokens.unwrap().input, 200);
}

#[test]
fn tiers_regions_fees_and_a_stated_cost_count() {
    let search = json!({"type": "web_search_call", "action": {"type": "search"}});
    let opening = json!({"type": "web_search_call", "action": {"type": "open_page"}});
    let grounded = json!([{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]);
    let byok =
        json!({"cost": 0.001, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.02}});
    for (mut message, expected) in [
        (json!({"usage": {"speed": "fast"}}), 400),
        (json!({"usage": {"service_tier": "priority"}}), 200),
        (json!({"service_tier": "priority"}), 400),
        (json!({"service_tier": "flex"}), 100),
        (json!({"usage": {"inference_geo": "us"}}), 220),
        (json!({"usage": {"server_tool_use": {"web_search_requests": 2}}}), 20_200),
        (json!({"output": [search, opening, search]}), 20_200),
        (json!({"candidates": grounded}), 20_200),
        (json!({"usage": {"cost": 0.003}}), 3000),
        (json!({"usage": byok}), 21_000),
    ] {
        message["usage"]["output_tokens"] = json!(10);
        assert_eq!(cost(&message), expected, "{message}");
    }
}

#[test]
fn a_client_that_asked_for_no_counts_gets_its_stream_without_them() {
    let text =
        events(&[json!({"choices": [{"delta": {"content": "x".repeat(9000)}}], "usage": null})]);
    let counts = events(&[json!({"choices": [], "usage": {"prompt_tokens": 1}})]);
    let stream = [&text[..], &counts, b"data: [DONE]"].concat();
    for step in [1, 50, stream.len()] {
        let mut filter = UsageChunkFilter::default();
        let mut passed: Vec<u8> =
            stream.chunks(step).flat_map(|piece| filter.pass(piece)).collect();
        passed.extend(filter.finish());
        assert_eq!(passed, [&text[..], b"data: [DONE]"].concat(), "{step}");
    }
}
