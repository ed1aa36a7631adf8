use super::{
    tests::{parse, request},
    *,
};

const ALLOWED: Verdict = Verdict::Allowed;
const ASKED: Verdict = Verdict::Asked;
const DENIED: Verdict = Verdict::Denied;

#[track_caller]
fn assert_requests(policy: &Policy, cases: &[(&str, Verdict)]) {
    for (line, expected) in cases {
        assert_eq!(policy.decide_request(&request(line)).summary().0, *expected, "{line}");
    }
}

fn push(name: &str, new: char) -> Subject {
    let update = RefUpdate {
        name: format!("refs/heads/{name}"),
        old: "1".repeat(40),
        new: new.to_string().repeat(40),
    };
    Subject {
        refs: vec![update],
        ..Subject::of_request(&request("POST a.test/r.git/git-receive-pack"), None)
    }
}

fn call(tool: &str) -> Subject {
    let call = Some(ToolCall { tool: tool.to_owned(), arguments: "{}".to_owned() });
    Subject { call, ..Subject::of_request(&request("POST a.test/mcp"), None) }
}

fn verdict(policy: &Policy, subject: &Subject) -> Verdict {
    policy.decide_subject(subject).summary().0
}

#[test]
fn the_narrower_destination_decides_and_deny_beats_all() {
    let policy = parse(
        "ask = ['*', '*.a.test', 'admin.b.test']\nallow = ['www.a.test', '*.b.test']\ndeny = ['no.a.test']
         http = [{ destination = 'api.test', methods = ['GET'] }]",
    );
    assert_requests(
        &policy,
        &[
            ("POST x.a.test/", ASKED),
            ("POST www.a.test/", ALLOWED),
            ("GET no.a.test/", DENIED),
            ("GET www.b.test/", ALLOWED),
            ("GET admin.b.test/", ASKED),
            ("GET else.test/", ASKED),
            ("GET api.test/", ALLOWED),
            ("POST api.test/", DENIED),
        ],
    );
    let admin = "admin.b.test".parse().unwrap();
    assert!(!policy.is_open(&admin, 443) && policy.is_open_once_approved(&admin, 443));
    assert!(policy.is_open(&"www.b.test".parse().unwrap(), 443));
    assert_eq!(policy.rule_for_records(&"admin.b.test".parse().unwrap()), None);
    assert_eq!(policy.decide(&"169.254.169.254".parse().unwrap(), Some(80)).summary().0, DENIED);
    assert!(parse("ask = ['a.test']\nallow = ['a.test']").check().is_err());
}

#[test]
fn a_rule_that_asks_catches_every_spelling_and_narrows_nothing() {
    let asking =
        "{ destination = 'a.test', methods = ['DELETE'], paths = ['/users/*'], ask = true }";
    for base in ["allow = ['a.test']", "mode = 'observe'"] {
        let policy = parse(&format!("{base}\nhttp = [{asking}]"));
        for path in [
            "/users/1",
            "/USERS/1/",
            "//users/./1",
            "/%75sers/1",
            "/users%2f1",
            "/users;x/1",
            "/users/%2e%2e%2f",
        ] {
            assert_requests(
                &policy,
                &[
                    (&format!("DELETE a.test{path}"), ASKED),
                    (&format!("delete a.test{path}"), ASKED),
                ],
            );
        }
        assert!(policy.decide_request(&request("POST a.test/users/1")).enforce().is_ok());
        assert!(!policy.is_open_once_approved(&"a.test".parse().unwrap(), 443));
    }
    let alone = parse(&format!("http = [{asking}]"));
    assert_requests(&alone, &[("DELETE a.test/users/1", ASKED), ("GET a.test/users/1", DENIED)]);
    assert_eq!(alone.decide(&"a.test".parse().unwrap(), Some(443)).summary().0, ASKED);

    let all_but_reads = parse(
        "http = [{ destination = 'a.test', methods = ['GET'] }, { destination = 'a.test', ask = true }]",
    );
    assert_requests(&all_but_reads, &[("GET a.test/x", ALLOWED), ("PUT a.test/x", ASKED)]);
    let only_deletes =
        parse(&format!("http = [{{ destination = 'a.test', paths = ['/**'] }}, {asking}]"));
    assert_requests(
        &only_deletes,
        &[("PUT a.test/users/1", ALLOWED), ("DELETE a.test/users/1", ASKED)],
    );
}

#[test]
fn a_push_is_asked_about_by_its_refs() {
    let policy = parse(
        "git = [{ repo = 'a.test/r', push = ['*', 'release/nightly'], delete = ['*'], ask = ['release/*'] }]",
    );
    for (subject, expected) in [
        (push("topic", '2'), ALLOWED),
        (push("release/1", '2'), ASKED),
        (push("release/1", '0'), ASKED),
        (push("release/nightly", '2'), ALLOWED),
    ] {
        assert_eq!(verdict(&policy, &subject), expected, "{subject:?}");
    }
    let only_asks = parse(
        "git = [{ repo = 'a.test/r', ask = ['main'] }]\nhttp = [{ destination = 'a.test', ask = true }]",
    );
    assert_eq!(verdict(&only_asks, &push("main", '2')), ASKED);
    assert_eq!(verdict(&only_asks, &push("other", '2')), DENIED);
    assert_requests(&only_asks, &[("POST a.test/else.git/git-receive-pack", DENIED)]);
}

#[test]
fn an_mcp_rule_allows_its_server_for_its_tools_only() {
    let policy = parse(
        "allow = ['a.test']
         mcp = [{ url = 'https://A.test/mcp', tools = ['search_*'], ask = ['create_issue'], deny = ['search_private'] }]",
    );
    for (tool, expected) in [
        ("search_code", ALLOWED),
        ("Search_code", DENIED),
        ("search_private", DENIED),
        ("search_-PRIVATE", DENIED),
        ("create_issue", ASKED),
        ("delete_repo", DENIED),
    ] {
        assert_eq!(verdict(&policy, &call(tool)), expected, "{tool}");
    }
    assert_requests(
        &policy,
        &[
            ("POST a.test/mcp/", ALLOWED),
            ("GET a.test/mcp", ALLOWED),
            ("PUT a.test/mcp", DENIED),
            ("POST a.test/MCP", DENIED),
            ("POST a.test/messages", DENIED),
        ],
    );
}

#[test]
fn a_ceiling_can_ask_and_no_question_passes_it() {
    let own = "ask = ['*']\nallow = ['watched.test', 'a.test']";
    let ceiling = "allow = ['fine.test']\nask = ['watched.test']\nask_timeout = '1h'
                   mcp = [{ url = 'https://a.test/mcp', tools = ['read'], ask = ['write'] }]";
    let policy = parse(own).under(parse(ceiling));
    assert_requests(
        &policy,
        &[("GET fine.test/", ASKED), ("GET watched.test/", ASKED), ("GET else.test/", DENIED)],
    );
    assert_eq!(
        ["read", "write", "other"].map(|tool| verdict(&policy, &call(tool))),
        [ALLOWED, ASKED, DENIED]
    );
    assert!(!policy.is_open(&"a.test".parse().unwrap(), 443));
    assert_eq!(policy.time_to_answer().to_string(), "1h");
    let watched = policy.decide(&"watched.test".parse().unwrap(), Some(443));
    assert_eq!(watched.summary().1.unwrap(), "watched.test of the team's ceiling");
    assert_requests(&parse("").under(parse(ceiling)), &[("GET watched.test/", DENIED)]);
}

#[test]
fn always_adds_the_narrowest_rule_and_never_a_guests_wildcard() {
    let policy = parse(
        "ask = ['*.b.test']\nhttp = [{ destination = 'c.test', ask = true }]
         git = [{ repo = 'a.test/r', ask = ['*'] }]\nmcp = [{ url = 'https://a.test/mcp', ask = ['*'] }]",
    );
    let of = |line: &str| Subject::of_request(&request(line), None);
    for (subject, expected) in [
        (of("GET x.b.test/a"), "x.b.test"),
        (of("DELETE c.test/a"), "c.test --method DELETE --path /a"),
        (of("DELETE c.test/*"), ""),
        (push("main", '2'), "--push a.test/r:main"),
        (push("main", '0'), "--delete a.test/r:main"),
        (call("write"), "--tool 'https://a.test/mcp#write'"),
        (call("*"), ""),
    ] {
        let rules = policy.standing_rules(&subject);
        assert_eq!(rules.iter().map(ToString::to_string).collect::<String>(), expected);
    }
}
