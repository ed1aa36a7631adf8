//! The four real agents, installed by their built-in profiles, against the mock's model APIs.

use paddock_protocol::secret::Binding;
use paddock_tests::{Testbed, Tier, eventually, heavy, quote};
use serde_json::{Value, json};

const EDIT: &str = "--check 'grep new notes.txt' \
    --prompt '--version RUN<<echo new >notes.txt; env | grep _API_KEY >keys>>'";
/// The first call meets both kinds of overload, and the call after the edit meets a rate limit.
const FAULTS: &str = "overload\nlate-overload\nok\nrate-limit\n";

/// A testbed whose template `node` can install the agents.
fn testbed() -> Testbed {
    with_agents(Testbed::standin())
}

fn with_agents(bed: Testbed) -> Testbed {
    bed.start_providers();
    bed.run(&format!("ln -s {}/npm www/npm", env!("CARGO_TARGET_TMPDIR"))).ok();
    bed.api(
        "$PADDOCK_TOKEN",
        "PUT",
        "/v1/presets/npm",
        r#"-d '{"allow": ["packages.origin.test"]}'"#,
    );
    bed.write("node.toml", "from = 'dev'\nmemory = '1G'\ndisk = '4G'\nenv.npm_config_registry = 'https://packages.origin.test/files/npm'");
    bed.run("paddock template build node").ok();
    bed
}

/// What the mock's own counts come to, at the prices of the team's table.
fn billed_usd(bed: &Testbed) -> f64 {
    let as_json = "import json, sys, tomllib; print(json.dumps(tomllib.load(sys.stdin.buffer)))";
    let prices = bed.run(&format!("paddock prices show | /usr/bin/python3 -c '{as_json}'")).json();
    let cost = |line: &str| {
        let bill: Value = serde_json::from_str(line).expect("a bill is JSON");
        let price = &prices["models"][bill["model"].as_str().expect("a name")];
        let part = |kind: &str| {
            let tokens = bill[kind].as_f64().expect("a number");
            if tokens == 0.0 { 0.0 } else { tokens * price[kind].as_f64().expect("a number") }
        };
        ["input", "cache_read", "cache_write", "output"].map(part).iter().sum::<f64>() / 1e6
    };
    bed.read("bills.log").lines().map(cost).sum()
}

/// Waits for the run to succeed at the cost that the mock has billed, and returns that cost.
#[track_caller]
fn succeeds_as_billed(bed: &Testbed, name: &str) -> f64 {
    let report = bed.report(name, "succeeded");
    let cost = report["cost_usd"].as_f64().expect("a number");
    let billed = billed_usd(bed);
    assert!((cost - billed).abs() <= billed / 100.0, "{billed} was billed: {report:#}");
    assert!(cost > 0.0 && cost < 1.0 && report["unpriced_calls"] == 0, "{report:#}");
    assert_eq!(report["last_words"], "All done, and the tests pass.");
    let denied = report["denied"].as_array().expect("a list");
    assert!(denied.iter().all(|it| it["is_call_home"] == true), "{denied:#?}");
    cost
}

/// Starts the run `edit`, and returns its cost.
fn edits_through_faults_for_a_dollar(bed: &Testbed, flags: &str) -> f64 {
    bed.write("faults", FAULTS);
    let started = bed.start_run("edit", &format!("--template node --budget 1 {flags} {EDIT}"));
    let story = || bed.run("paddock logs edit --raw; paddock denied edit").stdout;
    assert_eq!(started.status, 0, "{started:#?}\n{}", story());
    let cost = succeeds_as_billed(bed, "edit");
    assert_eq!(bed.read("faults"), "");

    let diff = bed.run("paddock diff edit").ok();
    assert!(diff.contains("+new") && !diff.contains("real-"), "{diff}");
    // Some agents keep keys from the commands that they run.
    assert!(diff.contains(Binding::MARK) || !diff.contains("_API_KEY"), "{diff}");
    let log = bed.run("paddock logs edit").ok();
    assert!(log.contains("→") && !log.contains("{\"type\""), "{log}");
    assert!(log.contains("to a model failed") && log.contains("answered 429"), "{log}");
    cost
}

/// `fault` is one that makes the agent quit, when the fault lasts.
fn is_resumed_after_an_outage(bed: &Testbed, fault: &str) {
    bed.write("faults", format!("ok\n{fault}*\n"));
    bed.run("paddock continue edit --prompt 'RUN<<echo outage | tee -a notes.txt>>'").ok();
    bed.wait_until("paddock logs edit | grep 'the agent quit'");
    bed.write("faults", "");
    succeeds_as_billed(bed, "edit");
    let last_call = bed.run("grep 'Carry on where' calls.log | tail -n 1").ok();
    assert!(last_call.contains("echo outage"), "it began a new conversation: {last_call}");
    assert_eq!(bed.run("paddock diff edit").ok().matches("+outage").count(), 1);
}

/// `left_usd` covers the input of the agent's call, and not its largest answer.
fn works_to_the_end_of_its_budget(bed: &Testbed, left_usd: f64) {
    let lowered = || {
        let events = bed.events("edit");
        events.iter().filter(|event| event["lowered_output_limit"].is_u64()).count()
    };
    let before = lowered();
    let go_on = |left_usd: f64| {
        let budget = billed_usd(bed) + left_usd;
        let prompt = "'RUN<<echo newer | tee -a notes.txt>>'";
        bed.run(&format!("paddock continue edit -d --budget {budget:.4} --prompt {prompt}")).ok();
    };
    go_on(left_usd);
    let cost = succeeds_as_billed(bed, "edit");
    assert!(lowered() > before && bed.run("paddock diff edit").ok().contains("+newer"));
    let remembers = |call: &str| call.contains("echo newer") && call.contains("--version RUN");
    assert!(bed.read("calls.log").lines().any(remembers), "it forgot the first prompt");

    go_on(0.0002);
    assert!(bed.report("edit", "over_budget")["cost_usd"].as_f64() < Some(cost + 0.0003));
}

/// In a new session with the agent's secret, the agent shows `prompt` on a terminal, and answers there.
fn opens_at_its_prompt(bed: &Testbed, agent: &str, secret: &str, prompt: &str) {
    let template = bed.run("paddock template ls | grep -o '^agent-[a-z0-9-]*'").ok();
    bed.run("paddock rm edit").ok();
    bed.run(&format!("paddock create day --template {template} --secret {secret} --cpus 1")).ok();
    bed.ssh("day", &format!("git init -q; tmux new -d -x 120 -y 40 '{agent}; sleep 600'")).ok();
    let screen = || bed.ssh("day", "tmux capture-pane -p").ok();
    eventually(screen, |screen| screen.contains(prompt));
    assert!(!bed.read("web.log").contains("/oauth/"));
}

fn says_hello(bed: &Testbed) {
    let screen = || bed.ssh("day", "tmux capture-pane -p").ok();
    bed.ssh("day", "tmux send-keys Greetings").ok();
    eventually(screen, |screen| screen.contains("Greetings"));
    bed.ssh("day", "tmux send-keys Enter").ok();
    eventually(screen, |screen| screen.contains("All done"));
}

/// The first attempt fails its check, whose output has the model start a long command. An instruction interrupts
/// that command, and has the model do the work.
fn tries_again_and_takes_an_instruction(agent: &str) {
    let _turn = heavy();
    let bed = testbed();
    let check =
        r#"grep told notes.txt || { printf '%s<<%s>>\n' RUN 'touch waiting; sleep 600'; false; }"#;
    let flags = format!(
        "--template node --budget 20 --attempts 3 --agent {agent} --check {}",
        quote(check)
    );
    bed.start_run("told", &format!("{flags} --prompt 'RUN<<echo first >notes.txt>>'")).ok();
    bed.wait_until("paddock diff told | grep b/waiting");
    bed.run("paddock tell told 'RUN<<echo told | tee -a notes.txt>>'").ok();
    succeeds_as_billed(&bed, "told");
    let report = bed.report("told", "succeeded");
    assert!(report["attempt"] == 2 && report["warnings"] == json!([]), "{report:#}");
    assert_eq!(bed.run("paddock diff told").ok().matches("+told").count(), 1);
    let is_whole_conversation = |call: &str| {
        ["echo first", "self.paddock.internal", "The check failed", "echo told"]
            .iter()
            .all(|it| call.contains(it))
    };
    assert!(
        bed.read("calls.log").lines().any(is_whole_conversation),
        "it began a new conversation"
    );

    bed.run("paddock continue told --prompt 'RUN<<cat absent>> REPEAT'").ok();
    // Gemini CLI notices the loop itself, and gives up.
    let report = bed.report("told", if agent == "gemini" { "failed" } else { "succeeded" });
    assert_eq!(
        report["warnings"][0]["code"],
        "looping",
        "{}",
        bed.run("paddock logs told --raw | tail").stdout
    );
}

#[test]
fn claude_code_tries_again_and_takes_an_instruction() {
    tries_again_and_takes_an_instruction("claude");
}

#[test]
fn codex_tries_again_and_takes_an_instruction() {
    tries_again_and_takes_an_instruction("codex");
}

#[test]
fn gemini_cli_tries_again_and_takes_an_instruction() {
    tries_again_and_takes_an_instruction("gemini");
}

#[test]
fn opencode_tries_again_and_takes_an_instruction() {
    tries_again_and_takes_an_instruction("opencode");
}

/// The agent's command needs approval, and its run sleeps until there is one. The model takes the command's failure
/// for the end of its task, and so has to be told to try again.
fn sleeps_until_a_yes_and_tries_again(bed: &Testbed, agent: &str) {
    let prompt =
        format!("'RUN<<curl -sSf https://asked.origin.test/app/{agent} -d order -o answer>>'");
    let flags = format!("--template node --budget 20 --ask '*' --agent {agent} --prompt {prompt}");
    bed.run(&format!("paddock run {agent} --repo github.com/acme/web --cpus 1 {flags}")).ok();
    let asked = bed.questions(agent, 1).remove(0);
    assert_eq!(asked["what"], format!("POST asked.origin.test/app/{agent}"));
    bed.wait_for_state(agent, "paused");
    assert!(!bed.read("web.log").contains(&format!("/app/{agent}")));

    bed.answer(agent, "approve");
    let report = bed.report(agent, "succeeded");
    assert_eq!(bed.read("seen.log").matches(&format!("/app/{agent}")).count(), 1);
    assert!(
        report["warnings"] == json!([]) && report["approvals"].as_array().map(Vec::len) == Some(1),
        "{report:#}"
    );
    assert!(bed.run(&format!("paddock diff {agent}")).ok().contains(r#""body": "order""#));
    assert!(bed.run(&format!("paddock logs {agent}")).ok().contains("Try again now"));
    bed.run(&format!("paddock rm {agent}")).ok();
}

const AGENTS: [&str; 4] = ["claude", "codex", "gemini", "opencode"];

/// The stand-in has no memory to keep, so each agent wakes with only its disk.
#[test]
fn each_agent_is_resumed_after_a_yes_that_finds_its_memory_gone() {
    let _turn = heavy();
    let bed = testbed();
    AGENTS.iter().for_each(|agent| sleeps_until_a_yes_and_tries_again(&bed, agent));
}

#[test]
#[ignore = "`make test-agents-asleep` runs it"]
fn each_agent_sleeps_with_its_memory_until_a_yes() {
    let _turn = heavy();
    let bed = with_agents(Testbed::start(&paddock_tests::World::unique_name(), Tier::Firecracker));
    AGENTS.iter().for_each(|agent| sleeps_until_a_yes_and_tries_again(&bed, agent));
}

/// Claude Code waits out an outage by itself.
#[test]
fn claude_code() {
    let _turn = heavy();
    let bed = testbed();
    edits_through_faults_for_a_dollar(&bed, "--agent claude");
    assert!(bed.run("paddock logs edit").ok().contains("overloaded (529). Trying again"));
    works_to_the_end_of_its_budget(&bed, 0.7);
    opens_at_its_prompt(&bed, "claude", "anthropic", "? for shortcuts");
    says_hello(&bed);
}

#[test]
fn claude_code_by_day_edits_the_laptops_folder_and_is_returned_to() {
    let _turn = heavy();
    let bed = testbed();
    bed.in_folder("web", "git init -q; echo old >notes.txt").ok();
    let work = "paddock work claude --template node --cpus 1";
    bed.on_terminal("first", "web", work);
    bed.wait_for_text("first.log", "shortcuts");
    bed.press("first", "RUN<<echo new >notes.txt>>", "notes.txt>>");
    // The agent keeps its own question before a command.
    bed.press("first", r"\r", "proceed");
    // The question ignores keys for its first moment, so that nobody answers it by accident.
    bed.wait_until(r"printf '\r' >first.keys; grep new web/notes.txt");
    bed.wait_for_text("first.log", "pass.");
    assert!(bed.read("calls.log").contains("real-") && !bed.read("web.log").contains("/oauth/"));

    bed.run("kill -KILL $(cat first.pid)").ok();
    bed.on_terminal("second", "web", work);
    bed.wait_for_text("second.log", "pass.");
    bed.press("second", r"\033[93;5u", "ended with 0");
}

#[test]
fn the_other_agents_open_at_their_prompts_by_day() {
    let _turn = heavy();
    let bed = testbed();
    bed.in_folder("web", "git init -q").ok();
    for (agent, prompt) in
        [("codex", "shortcuts"), ("gemini", "Type your"), ("opencode", "anything")]
    {
        bed.on_terminal(agent, "web", &format!("paddock work {agent} --template node --cpus 1"));
        bed.wait_for_text(&format!("{agent}.log"), prompt);
        bed.press(agent, r"\035", "ended with 0");
        bed.run("paddock rm web").ok();
    }
}

#[test]
fn codex() {
    let _turn = heavy();
    let bed = testbed();
    edits_through_faults_for_a_dollar(&bed, "--agent codex");
    is_resumed_after_an_outage(&bed, "rate-limit");
    works_to_the_end_of_its_budget(&bed, 0.3);
    opens_at_its_prompt(&bed, "codex", "openai", "Trust this folder?");
}

#[test]
fn gemini_cli() {
    let _turn = heavy();
    let bed = testbed();
    // The side call that chooses a model works, and the model that it chooses is refused.
    bed.write("faults", "no-model*\n");
    bed.start_run("refused", &format!("--template node --agent gemini {EDIT}"))
        .fails_with(&["answered 404"]);
    bed.run("paddock rm refused; rm bills.log").ok();

    edits_through_faults_for_a_dollar(&bed, "--agent gemini");
    is_resumed_after_an_outage(&bed, "late-overload");
    works_to_the_end_of_its_budget(&bed, 0.1);
    opens_at_its_prompt(&bed, "gemini", "gemini", "Type your message");
}

#[test]
fn opencode() {
    let _turn = heavy();
    let bed = testbed();
    edits_through_faults_for_a_dollar(&bed, "--agent opencode");
    is_resumed_after_an_outage(&bed, "rate-limit");
    works_to_the_end_of_its_budget(&bed, 0.25);

    bed.run("rm bills.log").ok();
    let flags = "--template node --budget 1 --agent opencode --model google/gemini-3.8-flash";
    bed.start_run("google", &format!("{flags} {EDIT}")).ok();
    succeeds_as_billed(&bed, "google");
    bed.run("paddock rm google").ok();
    opens_at_its_prompt(&bed, "opencode", "anthropic", "Ask anything");
}

#[test]
fn claude_code_through_litellm_below_the_root() {
    let _turn = heavy();
    let bed = testbed();
    let upstream = json!({"model": "anthropic/*", "api_key": "real-upstream-key", "api_base": "http://127.0.0.1:8004"});
    let config = json!({
        "model_list": [{"model_name": "*", "litellm_params": upstream}],
        // The provider's failures are to reach the agent.
        "router_settings": {"num_retries": 0, "disable_cooldowns": true},
        "general_settings": {"master_key": "sk-real-gateway-key"},
    });
    bed.write("litellm.yaml", config.to_string());
    let python = Testbed::python("litellm");
    bed.background(
        "litellm",
        &format!(
            "nsenter --net=internet.ns env LITELLM_LOCAL_MODEL_COST_MAP=True SERVER_ROOT_PATH=/team/llm \
             {python} $(dirname {python})/litellm --config litellm.yaml --port 9400 \
             --ssl_certfile_path origin.crt --ssl_keyfile_path origin.key"
        ),
    );
    bed.wait_until("curl -sf https://llm.origin.test:9400/team/llm/health/liveliness");

    bed.run(
        r#"echo sk-real-gateway-key | paddock secret set anthropic --to llm.origin.test:9400
           paddock prices show | sed 's/^destinations = \[/&"llm.origin.test:9400", /' >prices.toml
           paddock prices set prices.toml"#,
    )
    .ok();
    let flags = "--agent claude --env ANTHROPIC_BASE_URL=https://llm.origin.test:9400/team/llm";
    edits_through_faults_for_a_dollar(&bed, flags);
    assert!(bed.read("calls.log").lines().all(|call| call.contains("real-upstream-key")));
}
