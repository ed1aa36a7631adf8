//! Quarantines and blocks.

use paddock_protocol::{
    host_link::{Capabilities, Goal},
    policy::Policy,
};
use serde_json::{Value, json};

use super::harness::{
    Answer, Client, HOUR, MINUTE, Paddock, Receiver, assert_includes, assert_says, text,
};

async fn impose(client: &Client, target: Value) -> Answer {
    client.post("/v1/quarantines", target).await
}

async fn lift(client: &Client, target: Value) -> Answer {
    client.post("/v1/quarantines/lift", target).await
}

#[track_caller]
fn assert_cut_off(paddock: &Paddock, session: &str, goal: Goal) {
    let intent = paddock.host().intent(session);
    assert_eq!((intent.goal, intent.spec.policy), (goal, Policy::default()), "{session}");
    assert!(intent.spec.secrets.is_empty() && intent.secret_values.is_empty(), "{session}");
}

#[tokio::test]
async fn nothing_in_quarantine_is_woken_entered_copied_widened_or_deleted_by_anyone() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;
    member.put("/v1/secrets/anthropic", json!({"value": "value"})).await.ok();
    member
        .create("s", json!({"allow": ["a.test"], "secrets": ["anthropic"], "ttl_seconds": 3600}))
        .await
        .ok();
    member.create("other", json!({})).await.ok();
    member.post("/v1/sessions/s/snapshots", json!({"label": "v"})).await.ok();

    let imposed = impose(admin, json!({"session": "s", "reason": "odd"})).await.ok();
    assert_includes(
        &imposed,
        json!({"session": "s", "rank": "admin", "sessions": 1, "unconfirmed_hosts": []}),
    );
    assert_cut_off(&paddock, "s", Goal::Paused);
    assert_includes(&member.session("s").await, json!({"state": "paused", "quarantined": true}));
    for client in [&member, admin] {
        for answer in [
            client.change("s", "resume").await,
            client.change("s", "start").await,
            client.change("s", "stop").await,
            client.remove("s").await,
            client.delete("/v1/sessions/s?force=true").await,
            client.post("/v1/sessions/s/exec", json!({"argv": ["true"]})).await,
            client.post("/v1/sessions/s/fork", json!({"names": ["twin"]})).await,
            client.post("/v1/sessions/s/rescue", json!({})).await,
            client.post("/v1/sessions/s/snapshots", json!({"label": "w"})).await,
            client.post("/v1/sessions/s/restore", json!({"snapshot": "v"})).await,
            client.post("/v1/sessions/s/access", json!({"allow": ["b.test"]})).await,
            client.post("/v1/sessions/other/restore", json!({"snapshot": "s:v"})).await,
            client.create("copy", json!({"from": "s:v"})).await,
            client.start_run("run", json!({"session": {"from": "s:v"}})).await,
            client.delete("/v1/snapshots/s:v").await,
        ] {
            answer.refused("quarantined", "admin has put the session s in quarantine (odd)");
        }
    }

    paddock.advance(2 * HOUR).await;
    admin.create("marker", json!({"ttl_seconds": 1})).await.ok();
    paddock.tick_until_session("marker", "deleted").await;
    assert_cut_off(&paddock, "s", Goal::Paused);
    assert_eq!(admin.state("other").await, "running");
}

#[tokio::test]
async fn only_the_same_rank_or_a_higher_one_lifts_a_quarantine() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let owner = admin.add_user("owner", "default", "owner").await;
    let second = admin.add_user("second", "default", "owner").await;
    let member = admin.add_user("member", "default", "member").await;
    member.create("s", json!({"allow": ["a.test"]})).await.ok();
    let session = || json!({"session": "s"});

    impose(&member, json!({"team": "default"})).await.refused("forbidden", "team owner");
    impose(&owner, json!({"all": true})).await.refused("forbidden", "admin");
    impose(&owner, json!({})).await.refused("invalid_request", "name one of");
    impose(&owner, session()).await.ok();
    lift(&member, session()).await.refused("forbidden", "Only a team owner or an admin");
    lift(&second.add_token(json!({"scope": "use"})).await, session())
        .await
        .refused("forbidden", "scope");
    impose(admin, json!({"user": "member"})).await.ok();
    assert_includes(
        &lift(&second, session()).await.ok(),
        json!({"woken": 0, "still_quarantined": 1}),
    );
    lift(&owner, json!({"user": "member"})).await.refused("not_found", "no quarantine of its own");
    assert_eq!(member.column("/v1/quarantines", "user").await, ["member"]);
    assert_cut_off(&paddock, "s", Goal::Paused);

    // What an investigator takes away meanwhile stays away.
    admin.post("/v1/sessions/s/access", json!({"deny": ["b.test"]})).await.ok();
    assert_includes(&lift(admin, json!({"user": "member"})).await.ok(), json!({"woken": 1}));
    member.until_session("s", "running").await;
    assert_includes(
        &json!(paddock.host().intent("s").spec.policy),
        json!({"allow": ["a.test"], "deny": ["b.test"]}),
    );

    impose(&owner, json!({"user": "second"})).await.ok();
    lift(&second, json!({"user": "second"})).await.refused("forbidden", "someone else");
}

#[tokio::test]
async fn a_teams_quarantine_stops_new_work_there_and_leaves_what_was_at_rest_at_rest() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("other").await;
    let outsider = admin.add_user("outsider", "other", "member").await;
    for name in ["awake", "paused", "stopped"] {
        admin.create(name, json!({})).await.ok();
    }
    admin.change("paused", "pause").await.ok();
    admin.change("stopped", "stop").await.ok();
    admin.post("/v1/volumes", json!({"name": "data", "size_mib": 1024})).await.ok();

    assert_eq!(impose(admin, json!({"team": "default"})).await.ok()["sessions"], 3);
    for answer in [
        admin.create("new-one", json!({})).await,
        admin.start_run("run", json!({})).await,
        admin.change("stopped", "start").await,
        admin.delete("/v1/volumes/data").await,
    ] {
        answer.refused("quarantined", "the team default");
    }
    outsider.create("theirs", json!({})).await.ok();
    assert_eq!(outsider.list("/v1/quarantines").await, [] as [Value; 0]);

    assert_eq!(lift(admin, json!({"team": "default"})).await.ok()["woken"], 1);
    admin.until_session("awake", "running").await;
    assert_eq!([admin.state("paused").await, admin.state("stopped").await], ["paused", "stopped"]);
}

#[tokio::test]
async fn a_run_carries_on_after_its_quarantine_with_the_time_that_it_had_left() {
    let mut paddock = Paddock::start().await;
    let admin = paddock.admin.clone();
    paddock.start_endless_run(&admin, "night", json!({"limits": {"timeout_seconds": 3600}})).await;
    impose(&admin, json!({"all": true})).await.ok();
    assert_says(&admin.run("night").await["reason"], "the whole installation in quarantine");
    admin.delete("/v1/runs/night").await.refused("quarantined", "quarantine");

    paddock.stop_server();
    paddock.advance(3 * HOUR).await;
    paddock.start_server().await;
    paddock.host().until_online(true).await;
    assert_cut_off(&paddock, "night", Goal::Paused);
    lift(&admin, json!({"all": true})).await.ok();
    admin.until_session("night", "running").await;
    paddock.advance(50 * MINUTE).await;
    paddock.host().end_agent("night", 0).await;
    paddock.tick_until_run("night", "ended").await;
    let report = admin.report("night", "succeeded").await;
    assert_eq!(report["attempt"], 1);
    assert_includes(&report["warnings"][0], json!({"code": "quarantined"}));
}

#[tokio::test]
async fn a_run_that_is_cancelled_in_quarantine_is_saved_and_never_gets_its_network_back() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    paddock.start_endless_run(admin, "night", json!({"session": {"allow": ["a.test"]}})).await;
    impose(admin, json!({"session": "night"})).await.ok();
    admin.cancel("night").await;
    assert_cut_off(&paddock, "night", Goal::Paused);
    lift(admin, json!({"session": "night"})).await.ok();
    assert_eq!(paddock.host().intent("night").spec.policy, Policy::default());
    paddock.tick_until_run("night", "ended").await;
    assert_includes(&admin.report("night", "cancelled").await, json!({"diffstat": {"files": 1}}));
}

#[tokio::test]
async fn a_session_whose_room_was_taken_meanwhile_wakes_once_there_is_room() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.put("/v1/teams/default/quota", json!({"cpus": 1})).await.ok();
    admin.create("s", json!({})).await.ok();
    impose(admin, json!({"session": "s"})).await.ok();
    admin.create("later", json!({})).await.ok();
    assert_says(
        &lift(admin, json!({"session": "s"})).await.ok()["waiting"][0],
        "s: the team's quota",
    );
    admin.remove("later").await.ok();
    paddock.tick_until_session("s", "running").await;
}

#[tokio::test]
async fn a_host_that_cannot_be_reached_is_named_and_catches_up() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("s", json!({"allow": ["a.test"]})).await.ok();
    paddock.host().disconnect().await;
    let unreached = "host cannot be reached, so s may still be running";
    admin.post("/v1/blocks", json!({"rule": "b.test"})).await.refused("host_offline", unreached);
    admin.delete("/v1/blocks/b.test").await.refused("host_offline", unreached);
    impose(admin, json!({"all": true})).await.refused("host_offline", unreached);
    assert_eq!(admin.list("/v1/quarantines").await[0]["unconfirmed_hosts"], json!(["host"]));

    paddock.host().connect().await;
    impose(admin, json!({"all": true})).await.ok();
    assert_cut_off(&paddock, "s", Goal::Paused);
    assert_eq!(admin.list("/v1/quarantines").await.len(), 1);
}

#[tokio::test]
async fn an_investigator_enters_a_copy_that_has_no_network_and_leads_to_no_other() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let owner = admin.add_user("owner", "default", "owner").await;
    admin.put("/v1/policies/open", json!({"source": "mode = 'observe'"})).await.ok();
    admin.put("/v1/default-policy", json!({"name": "open"})).await.ok();
    owner.create("s", json!({})).await.ok();
    admin
        .post("/v1/sessions/s/evidence", json!({}))
        .await
        .refused("not_found", "not in quarantine");
    impose(admin, json!({"team": "default"})).await.ok();
    owner.post("/v1/sessions/s/evidence", json!({})).await.refused("forbidden", "Only an admin");

    for (name, disk_only) in [("live", false), ("disk", true)] {
        let copy = admin
            .post("/v1/sessions/s/evidence", json!({"name": name, "disk_only": disk_only}))
            .await
            .ok();
        assert_includes(&copy, json!({"state": "running", "private": true, "quarantined": false}));
        assert_cut_off(&paddock, name, Goal::Running);
        let post = async |client: &Client, verb: &str, body| {
            client.post(&format!("/v1/sessions/{name}/{verb}"), body).await
        };
        let echo = || json!({"argv": ["echo", "inside"]});
        assert_eq!(post(admin, "exec", echo()).await.ok()["stdout"], "inside");
        post(&owner, "exec", echo()).await.refused("forbidden", "investigator");
        for (verb, body) in [
            ("access", json!({"allow": ["a.test"]})),
            ("fork", json!({"names": ["twin"]})),
            ("snapshots", json!({"label": "v"})),
            ("rescue", json!({})),
        ] {
            post(admin, verb, body).await.refused("quarantined", "investigator's copy");
        }
        admin.remove(name).await.ok();
    }
    assert_cut_off(&paddock, "s", Goal::Paused);
}

#[tokio::test]
async fn a_block_beats_every_policy_and_the_servers_own_requests() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.create("open", json!({"policy": {"mode": "observe"}})).await.ok();
    admin.create("asleep", json!({"passthrough": ["x.paste.test"]})).await.ok();
    admin.change("asleep", "pause").await.ok();
    let denial = |session: &str| {
        let policy = paddock.host().intent(session).spec.policy;
        policy
            .decide(&"x.paste.test".parse().unwrap(), Some(443))
            .enforce()
            .err()
            .map(|it| it.to_string())
    };
    let blocked = Some("an admin has blocked *.paste.test for the whole installation".to_owned());

    admin.post("/v1/blocks", json!({"rule": " *.Paste.test", "reason": "leak"})).await.ok();
    assert_eq!(denial("open"), blocked);
    admin.change("asleep", "resume").await.ok();
    admin.create("later", json!({"allow": ["x.paste.test"]})).await.ok();
    assert_eq!([denial("asleep"), denial("later")], [blocked.clone(), blocked]);
    admin
        .post("/v1/sessions/open/access", json!({"allow": ["y.paste.test"]}))
        .await
        .refused("no_effect", "has blocked");
    admin
        .put("/v1/webhooks/it", json!({"url": "https://x.paste.test"}))
        .await
        .refused("invalid_request", "has blocked");
    assert_eq!(text(&admin.list("/v1/blocks").await[0]["reason"]), "leak");

    admin.delete("/v1/blocks/*.paste.test").await.ok();
    assert_eq!([denial("open"), denial("asleep"), denial("later")], [None, None, None]);
}

#[tokio::test]
async fn a_host_that_knows_no_blocks_gets_them_as_deny_rules() {
    let paddock = Paddock::start().await;
    paddock.admin.create("s", json!({})).await.ok();
    paddock.host().declare(Capabilities::default()).await;
    paddock.admin.post("/v1/blocks", json!({"rule": "a.test"})).await.ok();
    let policy = json!(paddock.host().intent("s").spec.policy);
    assert_eq!((&policy["deny"], policy.get("blocked")), (&json!(["a.test"]), None));
}

#[tokio::test]
async fn the_server_reaches_a_teams_private_range_for_that_team_alone() {
    let paddock = Paddock::without_host(|config| {
        config
            .team_ranges
            .0
            .insert("default".parse().unwrap(), std::mem::take(&mut config.permit_ranges));
    })
    .await;
    paddock.admin.add_team("other").await;
    let webhook = json!({"url": Receiver::answering(200).await.url()});
    paddock.admin.put("/v1/webhooks/it?team=default", webhook.clone()).await.ok();
    paddock
        .admin
        .put("/v1/webhooks/it?team=other", webhook)
        .await
        .refused("invalid_request", "team_ranges");
}
