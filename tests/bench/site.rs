//! A quick origin on the mock internet, with nginx in front of it as the peer of the egress proxy.

use paddock_tests::{ORIGIN, Testbed, Tier};

/// Runs the command that follows in the network from which the peers are reached.
pub const PEERS_CLIENT: &str = "nsenter --net=client.ns";

pub fn testbed() -> Testbed {
    let bed = crate::testbed(Tier::StandIn);
    bed.run(&format!("origin={ORIGIN}\n{}", include_str!("site.sh"))).ok();
    bed
}

/// Creates the session `s`. Returns what runs the command that follows in the guest's network, with the guest's CAs.
pub fn guest(bed: &Testbed, flags: &str) -> String {
    let id = bed.create_session("s", flags);
    let outer = bed.pid_on_host(&format!("store/sessions/{id}/run/process.json"));
    bed.run("ssh s@gateway 'cat $SSL_CERT_FILE' >guest.crt").ok();
    format!("nsenter -t $(pgrep -P {outer}) -n env CURL_CA_BUNDLE=guest.crt")
}

/// Publishes 200 npm packages, and makes the project `app`, which needs them all.
pub fn publish_packages(bed: &Testbed) {
    bed.write("packages.py", include_str!("packages.py"));
    bed.run("python3 packages.py").ok();
}
