//! What each role, scope and key may do, and what stops when one is taken away. [`super::routes`] has
//! the answer of every route to every role.

use paddock_protocol::host_link::Goal;
use serde_json::{Value, json};

use super::harness::{Answer, Client, HOUR, MINUTE, Paddock, assert_includes, assert_says, text};

async fn actions(client: &Client) -> Vec<String> {
    client.column("/v1/events?kind=api", "action").await
}

async fn exec(client: &Client, session: &str) -> Answer {
    client.post(&format!("/v1/sessions/{session}/exec"), json!({"argv": ["echo", "inside"]})).await
}

#[tokio::test]
async fn a_member_controls_their_own_sessions_and_an_owner_everyones() {
    let paddock = Paddock::start().await;
    let owner = paddock.admin.add_user("owner", "default", "owner").await;
    let member = paddock.admin.add_user("member", "default", "member").await;
    owner.create("owners", json!({})).await.ok();
    member.create("members", json!({})).await.ok();

    assert_eq!(exec(&member, "owners").await.ok()["stdout"], "inside");
    member.change("owners", "stop").await.refused("forbidden", "team owner");
    member.remove("owners").await.refused("forbidden", "team owner");
    assert_eq!(owner.state("owners").await, "running");
    assert_eq!(member.change("members", "pause").await.ok()["state"], "paused");
    assert_eq!(owner.remove("members").await.ok()["state"], "deleted");
}

#[tokio::test]
async fn an_auditor_reads_and_neither_enters_nor_sees_variables() {
    let paddock = Paddock::start().await;
    let auditor = paddock.admin.add_user("auditor", "default", "auditor").await;
    let member = paddock.admin.add_user("member", "default", "member").await;
    member.create("s", json!({"env": {"KEY": "value"}})).await.ok();

    assert_eq!(member.session("s").await["env"], json!({"KEY": "value"}));
    assert_eq!(auditor.session("s").await["env"], json!({"KEY": ""}));
    assert!(actions(&auditor).await.contains(&"session.create".to_owned()));
    exec(&auditor, "s").await.refused("forbidden", "an auditor only reads");
    auditor.create("own", json!({})).await.refused("forbidden", "an auditor only reads");
}

#[tokio::test]
async fn another_teams_session_is_indistinguishable_from_none() {
    let paddock = Paddock::start().await;
    paddock.admin.add_team("other").await;
    let outsider = paddock.admin.add_user("outsider", "other", "owner").await;
    let probe = async |reference: &str| {
        let answers = [
            outsider.get(&format!("/v1/sessions/{reference}")).await,
            outsider.remove(reference).await,
            exec(&outsider, reference).await,
            outsider.get(&format!("/v1/sessions/{reference}/exec")).await,
            outsider.get(&format!("/v1/events?session={reference}")).await,
        ];
        assert!(answers.iter().all(|answer| answer.status == 404), "{answers:#?}");
        answers.map(|answer| answer.body.to_string().replace(reference, "IT"))
    };
    let missing = probe("hidden").await;
    let id = text(&paddock.admin.create("hidden", json!({})).await.ok()["id"]);
    for reference in ["hidden", "hidden.default", &id] {
        assert_eq!(probe(reference).await, missing);
    }
    assert_eq!(outsider.list("/v1/sessions").await, [] as [Value; 0]);
    assert!(!outsider.get("/v1/events").await.ok().to_string().contains(&id));
    outsider.create("s", json!({"team": "default"})).await.refused("not_found", "no team default");
    assert_ne!(outsider.create("hidden", json!({})).await.ok()["id"], id);
}

#[tokio::test]
async fn a_private_session_its_forks_and_its_snapshots_are_hidden_from_other_members() {
    let paddock = Paddock::start().await;
    let maker = paddock.admin.add_user("maker", "default", "member").await;
    let member = paddock.admin.add_user("member", "default", "member").await;
    let auditor = paddock.admin.add_user("auditor", "default", "auditor").await;
    maker.create("mine", json!({"private": true})).await.ok();
    maker.post("/v1/sessions/mine/snapshots", json!({"label": "v"})).await.ok();
    maker.post("/v1/sessions/mine/fork", json!({"names": ["twin"]})).await.ok();
    assert_eq!(maker.create("copy", json!({"from": "mine:v"})).await.ok()["private"], true);

    for list in ["/v1/sessions", "/v1/snapshots", "/v1/events"] {
        let seen = member.get(list).await.ok().to_string();
        assert!(!seen.contains("mine") && !seen.contains("twin"), "{list}: {seen}");
    }
    assert_eq!(auditor.column("/v1/sessions", "name").await, ["copy", "mine", "twin"]);
    member.get("/v1/sessions/mine").await.refused("not_found", "there is no");
    member.get("/v1/events?session=mine").await.refused("not_found", "there is no");
    exec(&member, "twin").await.refused("not_found", "there is no");
    member.create("s", json!({"from": "mine:v"})).await.refused("not_found", "there is no");

    maker.put("/v1/sessions/mine/sharing", json!({"private": false})).await.ok();
    assert_eq!(member.column("/v1/sessions", "name").await, ["mine"]);
}

#[tokio::test]
async fn a_scope_narrows_even_an_admin_and_cannot_be_widened() {
    let paddock = Paddock::start().await;
    let reader = paddock.admin.add_token(json!({"scope": "read"})).await;
    let user = paddock.admin.add_token(json!({"scope": "use"})).await;
    user.create("s", json!({})).await.ok();
    exec(&user, "s").await.ok();
    reader.get("/v1/events?session=s").await.ok();
    reader.get("/v1/hosts").await.ok();
    for answer in [
        exec(&reader, "s").await,
        reader.remove("s").await,
        user.post("/v1/tokens", json!({"name": "wider"})).await,
        user.post("/v1/keys", json!({"public_key": ""})).await,
        user.post("/v1/users", json!({"name": "member", "team": "default"})).await,
        user.put("/v1/secrets/anthropic", json!({"value": "value"})).await,
    ] {
        answer.refused("forbidden", "scope");
    }
}

#[tokio::test]
async fn a_short_lived_token_grants_nothing_lasting_and_dies_with_its_key() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let key =
        admin.post("/v1/tokens", json!({"name": "ci", "expires_in_seconds": 3600})).await.ok();
    let with_key = admin.with_token(&text(&key["secret"]));
    let token = with_key.post("/v1/access-tokens", json!({})).await.ok();
    let with_token = admin.with_token(&text(&token["token"]));
    assert_eq!(with_token.get("/v1/me").await.ok()["name"], "admin");
    for (path, body) in [
        ("/v1/access-tokens", json!({})),
        ("/v1/tokens", json!({"name": "x"})),
        ("/v1/keys", json!({"public_key": ""})),
    ] {
        assert_eq!(with_token.post(path, body).await.status, 403, "{path}");
    }
    let child = with_key.post("/v1/tokens", json!({"name": "child"})).await.ok();
    assert_eq!(text(&child["expires_at"])[..19], text(&key["expires_at"])[..19]);

    admin.delete(&format!("/v1/tokens/{}", text(&key["id"]))).await.ok();
    assert_eq!(with_token.get("/v1/me").await.status, 401);
}

#[tokio::test]
async fn a_key_ends_with_its_time() {
    let paddock = Paddock::start().await;
    let brief = paddock.admin.add_token(json!({"expires_in_seconds": 3600})).await;
    paddock.advance(HOUR - MINUTE).await;
    assert_eq!(brief.get("/v1/me").await.status, 200);
    paddock.advance(MINUTE).await;
    assert_eq!(brief.get("/v1/me").await.status, 401);
}

#[tokio::test]
async fn only_an_owner_changes_the_ceiling_and_no_session_exceeds_it() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;
    member.create("early", json!({"allow": ["in.a.test", "out.b.test"]})).await.ok();
    let enforced = || json!(paddock.host().intent("early").spec.policy);
    let unlimited = enforced();
    admin.put("/v1/policies/top", json!({"source": "allow = ['*.a.test']"})).await.ok();
    admin.put("/v1/ceiling-policy", json!({"name": "top"})).await.ok();
    assert_eq!(enforced()["ceiling"]["allow"], json!(["*.a.test"]), "{:#}", enforced());

    let beyond = json!({"allow": ["more.b.test"]});
    assert_says(&member.create("s", beyond.clone()).await.body["detail"], "ceiling");
    assert_says(&member.post("/v1/sessions/early/access", beyond).await.body["detail"], "ceiling");
    member.put("/v1/policies/top", json!({"source": ""})).await.refused("forbidden", "team owner");
    member
        .put("/v1/ceiling-policy", json!({"name": null}))
        .await
        .refused("forbidden", "team owner");
    admin.put("/v1/ceiling-policy", json!({"name": null})).await.ok();
    assert_eq!(enforced(), unlimited);
}

#[tokio::test]
async fn a_removed_users_work_has_stopped_when_the_removal_answers() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;
    member.create("theirs", json!({})).await.ok();
    admin.create("ours", json!({})).await.ok();
    paddock.start_endless_run(&member, "night", json!({"session": {"allow": ["a.test"]}})).await;

    admin.delete("/v1/users/member").await.ok();
    assert_eq!(member.get("/v1/me").await.status, 401);
    assert_includes(
        &admin.run("night").await,
        json!({"outcome": "cancelled", "diffstat": {"files": 1}}),
    );
    assert_eq!(admin.state("night").await, "paused");
    assert_eq!(admin.state("theirs").await, "paused");
    assert_eq!(admin.state("ours").await, "running");
    assert_eq!(paddock.host().intent("night").spec.policy, Default::default());
}

#[tokio::test]
async fn losing_the_use_of_one_team_pauses_only_the_work_in_that_team() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    let member = admin.add_user("member", "default", "member").await;
    let set_role = async |team: &str, role: &str| {
        admin.put(&format!("/v1/teams/{team}/members/member"), json!({"role": role})).await.ok()
    };
    admin.add_team("other").await;
    set_role("other", "member").await;
    member.create("a", json!({"team": "default"})).await.ok();
    member.create("b", json!({"team": "other"})).await.ok();
    let goals = || ["a", "b"].map(|name| paddock.host().intent(name).goal);

    set_role("default", "owner").await;
    assert_eq!(goals(), [Goal::Running, Goal::Running]);
    admin.delete("/v1/teams/default/members/member").await.ok();
    assert_eq!(goals(), [Goal::Paused, Goal::Running]);
    member.get("/v1/sessions/a").await.refused("not_found", "there is no");
    set_role("other", "auditor").await;
    assert_eq!(goals(), [Goal::Paused, Goal::Paused]);
}

#[tokio::test]
async fn a_team_can_be_removed_once_it_has_nothing_left() {
    let paddock = Paddock::start().await;
    let admin = &paddock.admin;
    admin.add_team("passing").await;
    let member = admin.add_user("member", "passing", "member").await;
    let teams = async || member.get("/v1/me").await.ok()["teams"].take();
    assert_includes(&teams().await[0], json!({"team": "passing", "role": "member"}));
    member.create("s", json!({})).await.ok();
    member.post("/v1/sessions/s/snapshots", json!({"label": "kept"})).await.ok();
    let refusal = admin.delete("/v1/teams/passing").await;
    assert_says(&refusal.body["detail"], "still has sessions, snapshots");

    member.delete("/v1/snapshots/s:kept").await.ok();
    member.remove("s").await.ok();
    admin.delete("/v1/teams/passing").await.ok();
    assert_eq!(admin.column("/v1/teams", "name").await, ["default"]);
    assert_eq!(teams().await, json!([]));
    admin.create("s", json!({"team": "passing"})).await.refused("not_found", "there is no team");
    assert!(actions(admin).await.contains(&"team.remove".to_owned()));
}
