//! Which addresses an allowed name may lead to.

use std::net::IpAddr;

use paddock_protocol::Name;
use paddock_trust::address::is_special;

use crate::config::Egress;

/// Says why `address` may not be dialled.
pub fn check(
    address: IpAddr,
    config: &Egress,
    team: Option<&Name>,
    is_local: impl Fn(IpAddr) -> bool,
) -> Result<(), String> {
    let address = address.to_canonical();
    if config.forbid_ranges.iter().any(|range| range.contains(&address)) {
        return Err(format!("{address} is in a range that the operator forbids"));
    }
    let mut permitted = config.permit_ranges.iter().chain(config.team_ranges.of(team));
    let kind = if permitted.any(|range| range.contains(&address)) {
        return Ok(());
    } else if is_special(address) {
        "a private or special-purpose address"
    } else if config.name_range.is_some_and(|range| range.contains(address)) {
        // A made-up address that has been forgotten must not lead to its real owner.
        "in the host's `name_range`"
    } else if config.own_addresses.contains(&address) || is_local(address) {
        "the host's own address"
    } else {
        return Ok(());
    };
    Err(format!("{address} is {kind}. An operator can list it in `team_ranges` or `permit_ranges`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(address: &str, config: &Egress) -> bool {
        check(address.parse().unwrap(), config, None, |ip| ip.to_string() == "5.5.5.5").is_ok()
    }

    #[test]
    fn only_public_addresses_of_other_machines_pass() {
        let config =
            Egress { own_addresses: vec!["6.6.6.6".parse().unwrap()], ..Egress::default() };
        for address in [
            "127.0.0.1",
            "0.0.0.0",
            "10.1.2.3",
            "169.254.169.254",
            "100.100.100.200",
            "255.255.255.255",
            "::1",
            "fe80::1",
            "fd00:ec2::254",
            "::ffff:10.0.0.1",
            "64:ff9b::a00:1",
            "2002:a00:1::",
            "5.5.5.5",
            "::ffff:5.5.5.5",
            "6.6.6.6",
        ] {
            assert!(!passes(address, &config), "{address}");
        }
        for address in ["1.1.1.1", "172.32.0.1", "2606:4700::1"] {
            assert!(passes(address, &config), "{address}");
        }
    }

    #[test]
    fn a_public_range_that_stands_for_names_is_not_dialled() {
        let config = Egress { name_range: "7.0.0.0/16".parse().ok(), ..Egress::default() };
        assert!(!passes("7.0.1.1", &config) && passes("7.1.1.1", &config));
    }

    #[test]
    fn a_teams_range_is_open_to_that_team_alone() {
        let keys = "forbid_ranges = ['10.1.9.0/24']\nteam_ranges = { Web = ['10.1.0.0/16'] }";
        let config: Egress = paddock_text::config::parse(keys.as_bytes()).unwrap();
        let reaches = |team: &str, address: &str| {
            check(address.parse().unwrap(), &config, team.parse().ok().as_ref(), |_| false).is_ok()
        };
        assert!(reaches("web", "10.1.0.1") && reaches("web", "::ffff:10.1.0.1"));
        assert!(!reaches("web", "10.2.0.1") && !reaches("web", "10.1.9.1"));
        assert!(!reaches("data", "10.1.0.1") && !passes("10.1.0.1", &config));
    }

    #[test]
    fn forbidding_beats_permitting() {
        let ranges = |range: &str| vec![range.parse().unwrap()];
        let config = Egress {
            permit_ranges: ranges("10.0.0.0/8"),
            forbid_ranges: ranges("10.9.0.0/16"),
            ..Egress::default()
        };
        assert!(passes("10.1.0.1", &config) && !passes("10.9.0.1", &config));
    }
}
