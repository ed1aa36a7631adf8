use proptest::prelude::*;

use super::*;

fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    Policy { allow: rules(allow), deny: rules(deny), ..Policy::default() }
}

fn allows(policy: &Policy, destination: &str, port: u16) -> bool {
    matches!(policy.decide(&destination.parse().unwrap(), Some(port)), Decision::Allow(_))
}

#[test]
fn a_wildcard_covers_whole_labels_below_its_name() {
    let policy = policy(&["*.a.test"], &["no.a.test"]);
    for name in ["x.a.test", "y.x.a.test", "X.A.TEST."] {
        assert!(allows(&policy, name, 443), "{name}");
    }
    for name in ["a.test", "xa.test", "a.test.b.test", "NO.a.test."] {
        assert!(!allows(&policy, name, 443), "{name}");
    }
}

#[test]
fn no_port_means_the_web_when_allowing_and_everything_when_denying() {
    let policy = policy(&["web.test", "db.test:5432", "*.x.test:22"], &["no.x.test"]);
    assert!(allows(&policy, "web.test", 80) && allows(&policy, "web.test", 443));
    assert!(!allows(&policy, "web.test", 22));
    assert!(allows(&policy, "db.test", 5432) && !allows(&policy, "db.test", 443));
    assert!(allows(&policy, "yes.x.test", 22) && !allows(&policy, "no.x.test", 22));
}

#[test]
fn a_block_beats_every_way_of_allowing_and_every_mode() {
    let name = "a.test".parse().unwrap();
    for allowing in [
        "allow = ['a.test']",
        "passthrough = ['a.test']",
        "mode = 'observe'",
        "git = [{ repo = 'a.test/r' }]",
    ] {
        let policy = Policy { blocked: vec!["a.test".parse().unwrap()], ..parse(allowing) };
        for decision in [
            policy.decide(&name, None),
            policy.decide(&name, Some(443)),
            policy.decide_request(&request("GET a.test/r/info/refs?service=git-upload-pack")),
            policy.decide_lfs_store(&name, 443),
        ] {
            assert!(
                matches!(decision, Decision::Deny(Denial::Blocked(_))),
                "{allowing}: {decision:?}"
            );
        }
    }
}

#[test]
fn a_mode_is_read_in_any_case() {
    assert_eq!(parse("mode = ' Observe'").mode, Mode::Observe);
    assert!(toml::from_str::<Policy>("mode = 'observ'").is_err());
}

#[test]
fn unicode_and_punycode_are_the_same_name() {
    assert!(allows(&policy(&["Bücher.test"], &[]), "xn--bcher-kva.test", 443));
    assert!(allows(&policy(&["xn--bcher-kva.test"], &[]), "bücher.test", 443));
}

#[test]
fn names_and_addresses_never_match_each_other() {
    let policy = policy(&["192.0.2.0/24:22", "*.test"], &[]);
    assert!(allows(&policy, "192.0.2.9", 22));
    assert!(!allows(&policy, "192.0.3.9", 22) && !allows(&policy, "192.0.2.9", 443));
    assert!(!allows(&policy, "192.0.2.9.test", 22));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn deny_beats_any_allow(name in "[ab]{1,2}(\\.[ab]{1,2}){1,3}", port in 1u16..) {
        let allow = format!("{name}:{port}");
        prop_assert!(allows(&policy(&[&allow], &[]), &name, port));
        prop_assert!(!allows(&policy(&[&allow], &[&name]), &name, port));
    }

    #[test]
    fn a_wildcard_agrees_with_comparing_labels(
        base in prop::collection::vec("[ab]{1,2}", 1..3),
        name in prop::collection::vec("[ab]{1,2}", 1..5),
    ) {
        let policy = policy(&[&format!("*.{}", base.join("."))], &[]);
        let below = name.len() > base.len() && name.ends_with(&base);
        prop_assert_eq!(allows(&policy, &name.join("."), 443), below);
    }
}

const RULES: &str = r#"
    allow = ["*.test", "api.test:8443"]
    deny = ["no.test"]
    http = [
        { destination = "api.test", methods = ["get"], paths = ["/v2/**"] },
        { destination = "no.test" },
        { destination = "git.test" },
    ]
    git = [
        { repo = "https://Git.test/Acme/web.git", push = ["agent/*"], delete = ["agent/old*"] },
        { repo = "git.test/docs/*" },
    ]
"#;
const GRANTS: &str = r#"
    grants.presets = [
        { name = "npm", to = ["npm.test"] },
        { name = "github", to = ["github.com", "api.github.com"] },
        { name = "anthropic", to = ["api.anthropic.com"] },
    ]
    grants.secrets = [
        { name = "github", to = ["forge.test"] },
        { name = "stripe", to = ["pay.test"] },
        { name = "openai", to = ["api.openai.com", "gateway.test"] },
        { name = "mine", to = ["generativelanguage.googleapis.com"] },
    ]
"#;

pub(super) fn parse(text: &str) -> Policy {
    toml::from_str(text).unwrap()
}

/// `METHOD URL`, with `+data` or `+query` after the method where the body is not the usual one.
pub(super) fn request(line: &str) -> Request {
    let (method, url) = line.split_once(' ').unwrap();
    let (method, body) = match method.split_once('+') {
        Some((method, "query")) => (method, Body::Query),
        Some((method, _)) => (method, Body::Data),
        None if ["GET", "HEAD"].contains(&method) => (method, Body::Absent),
        None => (method, Body::Data),
    };
    Request::to_url(method, &format!("https://{url}").parse().unwrap(), body).unwrap()
}

#[track_caller]
pub(super) fn assert_requests(policy: &Policy, passing: &[&str], refused: &[&str]) {
    for line in passing {
        assert!(policy.decide_request(&request(line)).enforce().is_ok(), "{line} is refused");
    }
    for line in refused {
        assert!(policy.decide_request(&request(line)).enforce().is_err(), "{line} passes");
    }
}

fn decide_ref(
    policy: &Policy,
    repo: &str,
    name: &str,
    change: RefChange,
) -> Result<Permit, Denial> {
    let push = request(&format!("POST {repo}/git-receive-pack"));
    policy.decide_ref(&push, &GitRequest::of(&push).unwrap(), name, change).enforce()
}

#[test]
fn only_matching_requests_reach_a_destination_that_has_a_rule() {
    let passing = [
        "GET api.test/v2/x?a=/b",
        "HEAD api.test/v2",
        "POST other.test/anything",
        "GET git.test/acme/web/issues",
        "GET git.test/ACME/Web/info/refs?service=git-upload-pack",
        "POST git.test/acme/web.git/git-receive-pack",
        "POST git.test/docs/any/git-upload-pack",
        "PUT git.test/acme/web.git/info/lfs/objects/ab/2",
    ];
    let refused = [
        "POST api.test/v2/x",
        "GET+data api.test/v2/x",
        "GET api.test/v1/x",
        "GET api.test:8443/v2/x",
        "GET no.test/",
        "POST git.test/acme/other/git-upload-pack",
        "POST git.test/docs/any/git-receive-pack",
        "PUT git.test/docs/any/info/lfs/objects/ab/2",
        "POST git.test/acme/other%2Fgit-receive-pack",
        "PUT git.test/acme/web/git-receive-pack",
    ];
    assert_requests(&parse(RULES), &passing, &refused);
}

#[test]
fn a_preset_only_downloads() {
    let passing = [
        "GET npm.test/@scope%2fname",
        "HEAD api.github.com/gists",
        "POST npm.test/-/npm/v1/security/advisories/bulk",
        "POST+query github.com/a/b.git/git-upload-pack",
        "POST+query github.com/a/b.git/info/lfs/objects/batch",
    ];
    let refused = [
        "PUT npm.test/name",
        "GET+data npm.test/name",
        "POST npm.test/-/user;/-/npm/v1/security/audits",
        "POST api.github.com/gists",
        "POST api.github.com/-/npm/v1/security/audits",
        "POST github.com/a/b.git/git-upload-pack",
        "GET github.com/a/b.git/info/refs?service=git-receive-pack",
        "POST github.com/a/b.git/git-receive-pack",
        "POST github.com/a/b.git/info/lfs/objects/batch",
        "POST api.anthropic.com/v1/files",
    ];
    assert_requests(&parse(GRANTS), &passing, &refused);
}

#[test]
fn a_model_key_only_runs_inference_even_where_its_destination_is_allowed() {
    let google = "generativelanguage.googleapis.com/v1beta";
    let passing = [
        "POST api.openai.com/v1/responses",
        "POST api.openai.com/v1/responses/input_tokens",
        "GET api.openai.com/v1/models/gpt",
        "POST gateway.test/api/v1/chat/completions",
        &format!("POST {google}/models/m:streamGenerateContent?alt=sse"),
    ];
    let refused = [
        "GET api.openai.com/v1/files",
        "GET api.openai.com/v1/chat/completions",
        "GET api.openai.com/v1/responses/resp_1",
        "DELETE api.openai.com/v1/models/ft:gpt",
        "POST api.openai.com/v1/batches",
        "POST api.openai.com/v1/fine_tuning/jobs",
        "POST api.openai.com/v1/threads/t/messages",
        "POST api.openai.com/v1/responses;/../files",
        "POST api.openai.com/files/v1/responses",
        "GET gateway.test/v1/files/v1/models",
        &format!("POST {google}/models/m:batchGenerateContent"),
        &format!("GET {google}/models/m?$httpMethod=DELETE"),
    ];
    assert_requests(&parse(&format!("allow = ['*.openai.com']{GRANTS}")), &passing, &refused);
}

#[test]
fn no_secret_pushes_without_a_git_rule() {
    let policy = parse(&format!("allow = ['*.test']{GRANTS}"));
    let passing = [
        "POST+query forge.test/a/b/git-upload-pack",
        "GET forge.test/a/b/info/refs?service=git-receive-pack",
        "DELETE pay.test/v1/cards/1",
    ];
    let refused = [
        "POST forge.test/a/b/git-receive-pack",
        "PATCH forge.test/api/v3/repos/a/b/git/refs/heads/main",
        "POST pay.test/a/b/git-receive-pack?x",
        "POST pay.test/a/x/..;/b/git-receive-pack",
        "PUT pay.test/a/b/info/lfs/objects/ab/2",
    ];
    assert_requests(&policy, &passing, &refused);
    assert!(decide_ref(&policy, "pay.test/a/b", "refs/heads/x", RefChange::Push).is_err());
    assert!(decide_ref(&policy, "open.test/a/b", "refs/heads/x", RefChange::Delete).is_ok());
}

#[test]
fn a_push_changes_only_the_listed_refs() {
    for (name, change, is_allowed) in [
        ("refs/heads/agent/x/y", RefChange::Push, true),
        ("refs/heads/agent/old", RefChange::Delete, true),
        ("refs/heads/agent/x", RefChange::Delete, false),
        ("refs/heads/main", RefChange::Push, false),
        ("refs/tags/agent/x", RefChange::Push, false),
        ("refs/heads/agent/../main", RefChange::Push, false),
        ("agent/x", RefChange::Push, false),
    ] {
        let decided = decide_ref(&parse(RULES), "git.test/acme/web", name, change);
        assert_eq!(decided.is_ok(), is_allowed, "{name}");
    }
}

#[test]
fn the_guests_own_credentials_pass_only_where_a_person_has_allowed_the_request() {
    let extra = "allow = ['open.test', 'pay.test', 'api.github.com']
        grants.http = [{ destination = 'npm.test', methods = ['PUT'] }]";
    let policy = parse(&format!("{extra}{GRANTS}"));
    let passes =
        |policy: &Policy, line| policy.decide_foreign_credential(&request(line)).enforce().is_ok();
    for line in ["GET open.test/", "POST api.github.com/gists", "PUT npm.test/name"] {
        assert!(passes(&policy, line), "{line}");
    }
    for line in ["GET npm.test/name", "GET pay.test/", "POST api.anthropic.com/v1/messages"] {
        assert!(!passes(&policy, line), "{line}");
    }
    let wide = parse("allow = ['npm.test']\nforeign_credentials = true");
    assert!(!passes(&wide.under(parse(GRANTS)), "GET npm.test/name"));
}

#[test]
fn each_refusal_has_a_command_that_allows_it_and_closes_nothing() {
    for (line, command) in [
        ("PUT npm.test/name", "npm.test --method PUT --path /name"),
        ("PUT npm.test/@scope%2fname", "npm.test --method PUT --path /@scope%2fname"),
        ("PUT npm.test/a/$(reboot)", "npm.test --method PUT --path '/a/$(reboot)'"),
        ("GET+data npm.test/socket", "npm.test --path /socket"),
        ("GET api.openai.com/v1/files", "api.openai.com --method GET --path /v1/files"),
        ("GET github.com/a/b.git/info/refs?service=git-receive-pack", "--push github.com/a/b"),
        ("GET new.test:8443/", "new.test:8443"),
    ] {
        let mut policy = parse(GRANTS);
        let denial = policy.decide_request(&request(line)).enforce().unwrap_err();
        let widening = denial.widening().unwrap();
        assert_eq!(widening.command("s"), format!("paddock allow s {command}"));
        match widening {
            Widening::Requests(rule) => policy.grants.http.push(rule),
            Widening::Push(refs) => policy.grants.git.push(refs.rule(RefChange::Push)),
            Widening::Allow(rule) => policy.allow.push(rule),
            other => panic!("{other:?}"),
        }
        let passing = [
            line,
            "GET npm.test/other",
            "POST api.openai.com/v1/responses",
            "POST+query github.com/c/d/git-upload-pack",
        ];
        let refused = [
            "PUT npm.test/other",
            "PUT npm.test/@scope%2fother",
            "PUT npm.test/@scope/name",
            "POST github.com/c/d/git-receive-pack",
        ];
        assert_requests(&policy, &passing, &refused);
    }
    let command = |name| {
        let denial = decide_ref(&parse(GRANTS), "forge.test/a/b", name, RefChange::Push);
        denial.unwrap_err().widening().map(|widening| widening.command("s"))
    };
    assert_eq!(command("refs/heads/x;y").unwrap(), "paddock allow s --push 'forge.test/a/b:x;y'");
    assert_eq!(command("refs/heads/*"), None);
}

#[test]
fn a_repository_and_branch_are_told_apart_from_a_port() {
    for (text, clean) in [
        (" https://Git.test:8443/a/b.git:agent/* ", "git.test:8443/a/b:agent/*"),
        ("git.test:8443/a/b", "git.test:8443/a/b"),
        ("https://git.test/a/b", "git.test/a/b"),
    ] {
        assert_eq!(text.parse::<RepoRefs>().unwrap().to_string(), clean);
    }
    assert!(["git.test/a/b:", "acme/web"].iter().all(|text| text.parse::<RepoRefs>().is_err()));
}

#[test]
fn nothing_passes_a_ceiling_however_wide_the_policy_under_it() {
    let wide = "mode = 'observe'\nallow = ['*.test']\nreverse_forwarding = true";
    let rules = "http = [{ destination = 'api.test' }]
        git = [{ repo = 'git.test/*/*', push = ['*'] }]";
    for below in [wide, &format!("{wide}\n{rules}")] {
        let policy = parse(below).under(parse(RULES));
        let refused = [
            "POST api.test/v2/x",
            "GET no.test/",
            "GET example.com/",
            "POST git.test/docs/a/git-receive-pack",
        ];
        assert_requests(&policy, &["GET api.test/v2/x", "POST other.test/"], &refused);
        assert!(!policy.reverse_forwarding);
        let push = |name| decide_ref(&policy, "git.test/acme/web", name, RefChange::Push);
        assert!(push("refs/heads/agent/x").is_ok());
        assert!(matches!(push("refs/heads/main"), Err(Denial::Ceiling(_))));
    }
}

#[test]
fn a_ceiling_that_observes_denies_only_what_it_names() {
    let ceiling = parse("mode = 'observe'\ndeny = ['no.test', '192.0.2.0/24']");
    let policy = policy(&["*.test"], &[]).under(ceiling);
    assert!(allows(&policy, "yes.test", 443) && !allows(&policy, "example.com", 443));
    let denial = policy.decide_request(&request("GET no.test/")).enforce().unwrap_err();
    assert!(denial.to_string().contains("ceiling") && denial.widening().is_none());
    let reaches = |ip: &str| policy.decide_address(ip.parse().unwrap(), 443).enforce().is_ok();
    assert!(reaches("198.51.100.1") && !reaches("192.0.2.1") && !reaches("::ffff:192.0.2.1"));
}

#[test]
fn nothing_that_must_be_read_is_passed_through() {
    let policy =
        parse(&format!("passthrough = ['*.test']\ngit = [{{ repo = 'g.test/a' }}]{GRANTS}"));
    let passes = |policy: &Policy, name: &str| policy.passes_through(&name.parse().unwrap(), 443);
    assert!(passes(&policy, "vault.test") && allows(&policy, "vault.test", 443));
    assert!(!["npm.test", "pay.test", "g.test"].iter().any(|name| passes(&policy, name)));
    assert_requests(&policy, &[], &["PUT npm.test/name"]);
    assert!(!passes(&policy.clone().under(parse("allow = ['*.test']")), "vault.test"));
    assert!(passes(&policy.under(parse("passthrough = ['vault.test']")), "vault.test"));
    let fault = parse("presets = ['github']\npassthrough = ['github.com']").check().unwrap_err();
    assert!(fault.contains("the preset github"), "{fault}");
}

#[test]
fn one_name_stands_for_a_tool_in_every_version_and_at_every_provider() {
    for text in
        [" Web_Search ", "web_search_20250305", "web_search_preview_2025_03_11", "googleSearch"]
    {
        assert_eq!(text.parse::<ProviderTool>().unwrap().as_str(), "web_search", "{text}");
    }
}

#[test]
fn a_host_of_the_first_release_gets_none_of_the_newer_keys() {
    let newer = format!(
        "passthrough = ['v.test']\nprovider_tools = ['mcp']\nonly = ['a.test']{GRANTS}{RULES}"
    );
    let older = parse(&newer).under(parse(&newer)).as_of_first_release();
    let json = serde_json::to_string(&older).unwrap();
    for key in ["passthrough", "provider_tools", "only", "grants", "delete"] {
        assert!(!json.contains(&format!("\"{key}\"")), "{json}");
    }
    assert!(allows(&older, "a.test", 443) && !allows(&older, "b.test", 443));
    assert!(allows(&parse(GRANTS).as_of_first_release(), "npm.test", 443));
}
