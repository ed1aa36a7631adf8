//! What is reserved for a request, and how the request is cut down.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::*;
use crate::egress::http::models::request::{Cuts, input::UNBOUNDED};

fn bound(endpoint: Endpoint, request: &Value) -> u64 {
    History::default().bound(&read(endpoint, request).input)
}

fn with_block(block: &Value) -> Value {
    json!({"messages": [{"role": "user", "content": [block]}]})
}

fn counted(history: &mut History, endpoint: Endpoint, request: &Value, tokens: u64) {
    let usage = json!({"input_tokens": tokens, "output_tokens": 100});
    let answer = whole(&json!({"id": "answer", "output": [{"id": "item"}], "usage": usage}));
    history.remember(&read(endpoint, request).input, &answer);
}

#[test]
fn an_image_or_a_document_counts_as_what_it_is_and_not_by_its_bytes() {
    let data = "A".repeat(400_000);
    let url = format!("data:image/png;base64,{data}");
    let pdf = BASE64_STANDARD.encode(format!("%PDF-1.4 <</Type /Page>> %{data}"));
    let image = json!({"type": "image", "source": {"type": "base64", "data": data}});
    for block in [
        json!({"type": "tool_result", "content": [image]}),
        json!({"type": "image", "source": {"type": "url", "url": "https://a.test"}}),
        json!({"type": "image", "source": {"type": "file", "file_id": "f"}}),
        json!({"type": "input_image", "image_url": url}),
        json!({"type": "image_url", "image_url": {"url": url}}),
        json!({"inlineData": {"mimeType": "image/png", "data": data}}),
        json!({"image": {"format": "png", "source": {"bytes": data}}}),
        json!({"type": "document", "source": {"type": "base64", "data": pdf}}),
        json!({"type": "input_file", "file_data": format!("data:application/pdf;base64,{pdf}")}),
        json!({"type": "file", "file": {"file_data": pdf}}),
        json!({"inline_data": {"mime_type": "application/pdf", "data": pdf}}),
        json!({"document": {"format": "pdf", "source": {"bytes": pdf}}}),
    ] {
        let tokens = bound(Endpoint::Messages, &with_block(&block));
        assert!((7400..7800).contains(&tokens), "{tokens} for {:.100}", block.to_string());
    }
}

#[test]
fn text_counts_by_its_bytes_wherever_it_is_and_whatever_it_looks_like() {
    let text = "a".repeat(100_000);
    let image = json!({"type": "image", "source": {"data": text}});
    for request in [
        json!({"tools": [{"name": "file", "input_schema": {"file": {"type": "document"}, "image": image}}]}),
        json!({"text": {"format": image}}),
        with_block(&json!({"type": "tool_use", "input": image})),
        with_block(&json!({"type": "document", "source": {"type": "text", "data": text}})),
        with_block(&json!({"type": "image", "text": text})),
        json!({"messages": [{"type": "image", "content": [{"type": "redacted_thinking", "data": text}]}]}),
    ] {
        let tokens = bound(Endpoint::Messages, &request);
        assert!((100_000..105_000).contains(&tokens), "{tokens} for {:.100}", request.to_string());
    }
}

#[test]
fn input_that_the_proxy_cannot_see_is_refused_without_ending_the_run() {
    for request in [
        json!({"previous_response_id": "unknown"}),
        json!({"thread": {"type": "continue", "previous_message_id": "unknown"}}),
        json!({"input": [{"type": "item_reference", "id": "unknown"}]}),
        json!({"input": [{"id": "unknown"}]}),
        json!({"conversation": "c"}),
        json!({"cachedContent": "c"}),
        json!({"tools": [{"type": "web_search_20250305"}]}),
        json!({"mcp_servers": [{"url": "https://a.test"}]}),
        with_block(&json!({"type": "document", "source": {"type": "file", "file_id": "f"}})),
        with_block(
            &json!({"type": "document", "source": {"type": "url", "url": "https://a.test"}}),
        ),
        with_block(&json!({"inlineData": {"mimeType": "video/mp4", "data": "AAAA"}})),
        with_block(&json!({"fileData": {"fileUri": "https://a.test"}})),
    ] {
        assert!(bound(Endpoint::Responses, &request) >= UNBOUNDED, "{request}");
        let estimate = estimate(&read(Endpoint::Responses, &request), &History::default());
        assert!(estimate.fit(unspent(DOLLAR)).unwrap_err().cause.is_some());
        assert!(estimate.fit(unspent(10 * DOLLAR)).is_ok());
    }
}

#[test]
fn a_limit_that_the_provider_might_read_otherwise_is_not_relied_on() {
    let output = |fields: &str| {
        let terms = try_read(CHAT, &format!(r#"{{"model": "m", {fields}}}"#)).ok()?;
        Some(terms.output.limit.unwrap_or(1000) * terms.output.answers)
    };
    for (fields, tokens) in [
        (r#""max_tokens": 100"#, Some(100)),
        (r#""max_tokens": 100, "max_completion_tokens": 2000"#, Some(2000)),
        (r#""max_tokens": 0"#, Some(1000)),
        (r#""max_tokens": 1, "max_completion_tokens": -1"#, Some(1000)),
        (r#""max_output_tokens": 1"#, Some(1000)),
        (r#""n": 3"#, Some(3000)),
        (r#""maxTokens": 1"#, None),
        (r#""MAX_TOKENS": null"#, None),
        (r#""max_tokens": 1, "max_tokens": 9999"#, None),
        (r#""m\u006fdel": "dearer""#, None),
        (r#""max_tokens": "9999""#, None),
    ] {
        assert_eq!(output(fields), tokens, "{fields}");
    }
}

#[test]
fn each_api_is_given_the_lower_limit_in_its_own_terms() {
    let thinking = |tokens: u64| json!({"type": "enabled", "budget_tokens": tokens});
    for (endpoint, request, expected) in [
        (
            Endpoint::Messages,
            json!({"max_tokens": 32_000, "thinking": thinking(31_999)}),
            json!({"max_tokens": 3000, "thinking": thinking(1500)}),
        ),
        (
            Endpoint::Messages,
            json!({"max_tokens": 32_000, "thinking": thinking(2000)}),
            json!({"max_tokens": 3000, "thinking": thinking(2000)}),
        ),
        (
            Endpoint::Responses,
            json!({"max_output_tokens": null}),
            json!({"max_output_tokens": 3000}),
        ),
        (CHAT, json!({"model": "llama"}), json!({"model": "llama", "max_tokens": 3000})),
        (
            CHAT,
            json!({"model": "openai/o3"}),
            json!({"model": "openai/o3", "max_completion_tokens": 3000}),
        ),
        (
            CHAT,
            json!({"max_tokens": 5, "max_completion_tokens": 9000, "stream": true}),
            json!({"max_tokens": 5, "max_completion_tokens": 3000, "stream": true, "stream_options": {"include_usage": true}}),
        ),
        (gemini(), json!({}), json!({"generationConfig": {"maxOutputTokens": 3000}})),
        (
            gemini(),
            json!({"generation_config": {"max_output_tokens": 9000, "thinkingConfig": {"thinkingBudget": 8192}}}),
            json!({"generation_config": {"max_output_tokens": 3000, "thinkingConfig": {"thinkingBudget": 1500}}}),
        ),
        (
            converse(),
            json!({"additionalModelRequestFields": {"thinking": thinking(4000)}}),
            json!({"additionalModelRequestFields": {"thinking": thinking(1500)}, "inferenceConfig": {"maxTokens": 3000}}),
        ),
    ] {
        let body = request.to_string();
        let cuts = Cuts { output_limit: Some(3000), ..Cuts::default() };
        let rewritten = try_read(endpoint, &body).unwrap().rewrite(body.as_bytes(), cuts).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&rewritten.unwrap()).unwrap(), expected);
    }
}

#[test]
fn a_call_is_cut_down_only_as_far_as_the_funds_require() {
    let fit = |request: Value, funds: Funds| {
        let fitted = estimate(&read(Endpoint::Messages, &request), &History::default()).fit(funds);
        fitted.ok().map(|(_, cuts)| (cuts.output_limit, cuts.removes_fallbacks))
    };
    let large = json!({"max_tokens": 128_000});
    assert_eq!(fit(large.clone(), unspent(3 * DOLLAR)), Some((None, false)));
    let (limit, _) = fit(large.clone(), unspent(DOLLAR)).unwrap();
    assert!((36_000..38_000).contains(&limit.unwrap()), "{limit:?}");
    // Other calls hold most of the budget, so this call does better to wait.
    assert_eq!(fit(large.clone(), Funds { free: DOLLAR / 10, ..unspent(DOLLAR) }), None);

    let last_cents = Funds { budget: DOLLAR, left: 20_000, free: 20_000 };
    assert!(fit(large, last_cents).is_some());
    assert_eq!(
        fit(json!({"max_tokens": 9000, "thinking": {"budget_tokens": 2000}}), last_cents),
        None
    );

    for fallbacks in [json!("default"), json!([{"model": "claude-dear"}])] {
        let request = json!({"max_tokens": 20_000, "fallbacks": fallbacks});
        assert_eq!(fit(request.clone(), unspent(2 * DOLLAR)), Some((None, false)));
        assert_eq!(fit(request, unspent(DOLLAR)), Some((None, true)));
    }
}

#[test]
fn only_what_is_new_since_a_counted_call_is_bounded_by_its_bytes() {
    let text = "a".repeat(100_000);
    let marked = json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]);
    let thought = json!({"content": [{"type": "thinking", "thinking": "b".repeat(10_000)}]});
    let turn = json!({"content": text});
    let request =
        |turns: Value| json!({"system": [{"text": "1"}, {"text": text}], "messages": turns});
    let mut history = History::default();
    counted(
        &mut history,
        Endpoint::Messages,
        &request(json!([thought, {"content": marked}])),
        50_000,
    );
    let thousands =
        |request: &Value| history.bound(&read(Endpoint::Messages, request).input) / 1000;

    let mut next = request(json!([thought, turn, {"content": "c".repeat(2000)}]));
    next["system"][0]["text"] = json!("2");
    assert_eq!(thousands(&next), 52);
    assert_eq!(thousands(&request(json!([thought, turn, turn]))), 150);
    // Reasoning that the provider left out counts again once the turn after it is gone.
    assert_eq!(thousands(&request(json!([thought, {"content": "c"}]))), 60);
    next["tool_choice"] = json!({"type": "any"});
    assert_eq!(thousands(&next), 213);

    let summary = json!({"content": [{"type": "compaction", "content": "Short"}]});
    let mut history = History::default();
    counted(&mut history, Endpoint::Messages, &json!({"messages": [turn, summary]}), 10);
    let moved = read(Endpoint::Messages, &json!({"messages": [summary, turn]}));
    assert!(history.bound(&moved.input) > 100_000);
}

#[test]
fn a_stored_conversation_counts_as_the_provider_counted_it() {
    let instructions = "a".repeat(100_000);
    let mut history = History::default();
    counted(
        &mut history,
        Endpoint::Responses,
        &json!({"instructions": instructions, "input": "Hi"}),
        25_000,
    );
    for request in [
        json!({"instructions": instructions, "previous_response_id": "answer", "input": "More"}),
        json!({"instructions": instructions, "input": [{"type": "item_reference", "id": "item"}]}),
    ] {
        let tokens = history.bound(&read(Endpoint::Responses, &request).input);
        assert!((25_100..25_500).contains(&tokens), "{tokens}");
    }
}
