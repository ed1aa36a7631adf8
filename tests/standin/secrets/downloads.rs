//! Ranges, stored encodings and issued credentials, at a secret's destination.

use paddock_tests::Testbed;

use super::{BEARER, REAL, curl, with_secret};

#[test]
fn a_range_has_the_right_bytes_and_no_piece_of_a_stored_value() {
    let bed = with_secret("");
    bed.run(&format!("seq 100000 >www/plain; printf 'before {REAL} after' >www/leak")).ok();
    let url = "https://api.origin.test/files";
    let resume = format!(
        "seq 100000 >whole; head -c 1000 whole >part; curl -sSf -C - -o part {url}/plain; cmp part whole"
    );
    bed.ssh("s", &resume).ok();
    assert_eq!(curl(&bed, &format!("-r 2-4 -w ' %{{http_code}}' {url}/plain")).ok(), "2\n3 206");
    assert_eq!(curl(&bed, &format!("-r -7 {url}/plain")).ok(), "100000");
    curl(&bed, &format!("-r 588895- {url}/plain")).fails_with(&["416"]);

    let length = REAL.len() + 12;
    let masked = &bed.ssh("s", "echo $TOKEN").ok()[..REAL.len()];
    let pieces = format!("for at in $(seq 0 {length}); do curl -sSf -r $at-$at {url}/leak; done");
    assert_eq!(bed.ssh("s", &pieces).ok(), format!("before {masked} after"));
    assert!(!curl(&bed, &format!("-r 7-12,13-40 {url}/leak")).ok().contains("real"));
}

#[test]
fn an_object_that_aws_stores_compressed_keeps_its_bytes() {
    let bed = Testbed::shared();
    bed.start_origins();
    bed.run("echo AKIAREALREALREAL:realsecretaccesskey | paddock secret set aws --aws --to aws.origin.test").ok();
    bed.create_session("s", "--secret aws");
    let fetched = bed
        .ssh("s", "curl -sSf -D - -o object https://aws.origin.test/app/gzip; gunzip <object")
        .ok();
    assert!(
        fetched.contains("content-encoding: gzip") && fetched.contains("/app/gzip"),
        "{fetched}"
    );
}

#[test]
fn a_credential_passes_if_it_was_issued_for_our_secret_or_for_none() {
    let bed = with_secret("--allow auth.origin.test --allow other.origin.test");
    let base = "https://api.origin.test/app";
    let passes = |getting: &str, using: &str| {
        let script = format!(
            r#"got=$(curl -sSf {getting} | cut -d '"' -f 4); test -n "$got" && curl -s -o /dev/null -w '%{{http_code}}' {using}"#
        );
        bed.ssh("s", &script).ok() == "200"
    };
    let with_token = format!(r#"-H "Authorization: Bearer $got" {base}/blob"#);
    assert!(passes(&format!("-u me:$TOKEN {base}/token"), &with_token));
    assert!(passes(&format!("{base}/token?scope=pull"), &with_token));
    assert!(!passes(&format!("-d 'username=a&password=b' {base}/token"), &with_token));
    assert!(!passes(&format!("'{base}/token?user=a&password=b'"), &with_token));

    let realm = "https://auth.origin.test/app/token";
    assert!(!passes(realm, &with_token));
    curl(&bed, &format!("{base}/challenge/auth.origin.test")).fails_with(&["401"]);
    assert!(passes(realm, &with_token));
    assert!(!passes(&format!("-u stranger:theirs {realm}"), &with_token));

    let download = r#""$got""#;
    let upload = r#"-X PUT -d code "$got""#;
    assert!(passes(&format!("{BEARER} {base}/presign"), download));
    assert!(passes(&format!("{BEARER} -X POST {base}/presign"), upload));
    assert!(!passes(&format!("{BEARER} {base}/presign"), upload));
    assert!(!passes(&format!("{BEARER} -d theirs {base}/presign"), upload));
    assert!(!passes("-u stranger:theirs https://other.origin.test/app/presign", download));
    curl(&bed, &format!("-L {base}/presign/redirect")).ok();
}
