//! The dashboard, in Chromium. The steps are in `tests/tools/browser`.

use paddock_tests::{TOOLS, Testbed, heavy};

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_lead_provisions_and_reviews_the_night_in_a_browser() {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.start_providers();
    bed.browse("tour");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_click_reaches_what_was_aimed_at_and_can_be_undone() {
    let _turn = heavy();
    Testbed::standin().browse("aim");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_deny_rule_is_named_and_observed_traffic_is_shown_as_delivered() {
    let _turn = heavy();
    Testbed::standin().browse("rules");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn a_page_keeps_its_team_whatever_another_tab_chooses() {
    let _turn = heavy();
    Testbed::standin().browse("teams");
}

#[test]
#[ignore = "`make test-slow` runs it"]
fn no_form_overwrites_what_it_has_not_shown_or_loses_what_was_typed() {
    let _turn = heavy();
    Testbed::standin().browse("conflicts");
}

#[test]
fn guests_text_and_other_sites_can_do_nothing_in_a_browser() {
    let _turn = heavy();
    Testbed::standin().browse("hostile");
}

#[test]
fn what_a_browser_sends_to_another_port_is_useless_by_itself() {
    let _turn = heavy();
    Testbed::shared().browse("neighbour");
}

#[test]
fn a_real_oidc_provider_signs_in_browsers_and_the_cli() {
    let _turn = heavy();
    let bed = Testbed::standin();
    bed.background(
        "provider",
        &format!("nsenter --net=internet.ns node {TOOLS}/browser/provider.js"),
    );
    let oidc = "[oidc]\nissuer = 'https://id.origin.test:9443'\nclient_id = 'paddock'\nclient_secret = 'shared'
        [[oidc.join]]\ndomain = 'Acme.test'\nteam = 'default'\nrole = 'auditor'";
    bed.write(
        "up/up.toml",
        format!("public_url = 'http://127.0.0.1:7420'\n{}\n{oidc}", bed.read("up/up.toml")),
    );
    bed.up();
    bed.run("paddock user create lead --role owner --email Lead@other.test").ok();
    bed.wait_for_text("provider.log", "ready");
    bed.browse("oidc");
}

#[test]
fn a_sign_in_link_works_once_and_guessing_is_cut_short() {
    let bed = Testbed::standin();
    let redeem = |code: &str| {
        bed.api(
            "",
            "POST",
            "/sign-in",
            &format!(r#"-H "Origin: $PADDOCK_URL" -d '{{"code": "{code}"}}'"#),
        )
        .0
    };
    let link = bed.run("paddock dashboard").ok();
    let (_, code) = link.split_once('#').unwrap();
    assert_eq!([redeem(code), redeem(code)], [204, 401]);
    // Release 0.1.0 put the key itself in the cookie.
    bed.sql("update api_keys set secret_hash = sha256('pdk_old') where browser_until is not null");
    assert_eq!(bed.api("pdk_old", "GET", "/v1/me", "").0, 401);
    // The count starts again each minute, which may happen once during these attempts. One curl
    // makes them all.
    let guesses = r#"curl -so /dev/null -w '%{http_code}\n' -H "Origin: $PADDOCK_URL" -d '{"code": "guess"}' "$PADDOCK_URL/sign-in?[1-61]""#;
    let statuses = bed.run(guesses).ok();
    assert!(statuses.lines().any(|status| status == "429"), "{statuses}");
}
