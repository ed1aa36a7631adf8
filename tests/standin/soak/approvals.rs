//! A guest that repeats each request until it has an outcome, two people who answer at once, and daemons that are
//! killed at random. No request may arrive without a yes of its own, and no question may be lost.

use std::{thread, time::Duration};

use paddock_tests::{Testbed, quote};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::setting;

const STEPS_PER_REQUEST: u64 = 5;

fn break_something(bed: &Testbed, random: &mut StdRng) {
    thread::sleep(Duration::from_millis(random.random_range(0..400)));
    match random.random_range(0..3) {
        0 => {
            bed.signal("server", "KILL");
            bed.up();
        }
        1 => {
            bed.kill_host_agent();
            bed.start_host("");
        }
        // The process may have yet to come back from the last time.
        _ => drop(bed.run(&format!("kill -KILL {}", bed.pid_on_host("egress-process.json")))),
    }
    bed.wait_for_host();
}

#[test]
#[ignore = "`make soak` runs it"]
fn no_request_arrives_without_a_yes_of_its_own() {
    let bed = Testbed::standin();
    bed.start_origins();
    bed.create_session("web", "--ask '*'");
    let mut random = StdRng::seed_from_u64(setting("SOAK_SEED", 1));
    let requests = setting("SOAK_STEPS", 78).div_ceil(STEPS_PER_REQUEST);
    let guest = format!(
        "for n in $(seq {requests}); do
             until curl -s https://asked.origin.test/app/$n -d x | grep -qE '\"method\"|has refused'; do sleep 0.1; done
         done; touch done"
    );
    bed.ssh("web", &format!("setsid -f sh -c {} >/dev/null 2>&1", quote(&guest))).ok();

    let mut faults = 0;
    let waiting = || bed.run("paddock approvals web --json").json();
    let is_done = || bed.ssh("web", "test -e done").status == 0;
    while let Some(question) =
        paddock_tests::eventually(waiting, |it| it[0].is_object() || is_done()).get(0)
    {
        break_something(&bed, &mut random);
        let second = ["approve", "refuse"][random.random_range(0..2)];
        let id = &question["id"];
        let winners = bed.run(&format!("for verb in {second} approve; do (paddock $verb {id} >/dev/null && echo won) & done; wait"));
        assert_eq!(winners.ok(), "won");
        break_something(&bed, &mut random);
        faults += 2;
    }

    let all = bed.run("paddock approvals web --all --json").json();
    let all = all.as_array().expect("a list");
    let mut lost = 0;
    for number in 1..=requests {
        let path = format!("/app/{number}");
        let states = Vec::from_iter(
            all.iter()
                .filter(|it| it["subject"]["request"]["path"] == *path)
                .map(|it| &it["state"]),
        );
        let yeses = states.iter().filter(|state| **state == "approved").count();
        let arrivals = bed.read("seen.log").matches(&format!("\"{path}\"")).count();
        let was_refused = states.last().is_some_and(|state| *state == "refused");
        assert!(
            arrivals <= yeses && (arrivals > 0 || was_refused),
            "{path} arrived {arrivals} times after {states:?}"
        );
        lost += yeses - arrivals;
    }
    assert_eq!(bed.count_actions("web", "requested"), all.len());
    println!(
        "{requests} requests, {} questions, {faults} daemons killed. A crash used up {lost} yeses",
        all.len()
    );
}
