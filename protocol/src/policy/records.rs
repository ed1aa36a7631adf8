//! Which names' DNS records a guest may read.
//!
//! A lookup carries its name to whoever runs that name's DNS. So the names that can be looked up are
//! a fixed set, which the guest has no part in choosing.

use super::{Decision, Destination, Hostname, Policy, Rule};

/// The services whose SRV records come with a listed name. For any other, a rule lists the whole name.
#[rustfmt::skip]
const SERVICES: &[&str] = &[
    "amqp", "amqps", "cassandra", "couchbase", "couchbases", "etcd-client", "etcd-client-ssl", "grpc",
    "grpclb", "hkp", "http", "https", "imap", "imaps", "kafka", "kerberos", "ldap", "ldaps", "mariadb",
    "memcache", "memcached", "mongodb", "mqtt", "mssql", "mysql", "mysqlx", "nats", "postgres",
    "postgresql", "redis", "rediss", "smtp", "ssh", "submission", "submissions", "xmpp-client",
];

impl Policy {
    /// The rule that lets a guest read the records of `name`: one that allows that very name, or the
    /// name that a known `_SERVICE._tcp.` stands before. No wildcard does, and neither does observing.
    pub fn rule_for_records(&self, name: &Hostname) -> Option<&Rule> {
        let asked = Destination::Name(name.clone());
        let is_denied = self.layers().any(|layer| layer.denying_rule(&asked, None).is_some());
        if is_denied || self.block_of(&asked, None).is_some() {
            return None;
        }
        self.exact_rule(name).or_else(|| self.exact_rule(&host_of_service(name)?))
    }

    fn exact_rule(&self, name: &Hostname) -> Option<&Rule> {
        match self.decide(&Destination::Name(name.clone()), None) {
            Decision::Allow(_) => self.allowing_rules().find(|rule| rule.is_exactly(name)),
            Decision::Observe(_) | Decision::Ask(_) | Decision::Deny(_) => None,
        }
    }
}

fn host_of_service(name: &Hostname) -> Option<Hostname> {
    let (service, host) = name.as_str().strip_prefix('_')?.split_once("._tcp.")?;
    SERVICES.contains(&service).then(|| host.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Mode;

    fn policy(allow: &[&str], deny: &[&str]) -> Policy {
        let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        Policy { allow: rules(allow), deny: rules(deny), ..Policy::default() }
    }

    fn may_read(policy: &Policy, name: &str) -> bool {
        policy.rule_for_records(&name.parse().unwrap()).is_some()
    }

    #[test]
    fn only_a_listed_name_and_its_known_services_have_records() {
        let mut policy = policy(&["*.test", "db.test:27017", "_own._udp.b.test"], &[]);
        for mode in [Mode::Enforce, Mode::Observe] {
            policy.mode = mode;
            for name in ["db.test", "DB.test.", "_mongodb._tcp.db.test", "_own._udp.b.test"] {
                assert!(may_read(&policy, name), "{name}");
            }
            for name in [
                "data.test",
                "data.db.test",
                "_data._tcp.db.test",
                "_mongodb._data.db.test",
                "_mongodb._tcp.data.db.test",
                "data._mongodb._tcp.db.test",
                "_mongodb._tcp._mongodb._tcp.db.test",
                "elsewhere.example",
            ] {
                assert!(!may_read(&policy, name), "{name}");
            }
        }
    }

    #[test]
    fn a_denial_and_a_ceiling_hold_for_records() {
        let service = "_mongodb._tcp.db.test";
        assert!(!may_read(&policy(&["db.test"], &["db.test"]), service));
        assert!(!may_read(&policy(&["db.test"], &["*.db.test"]), service));
        let under =
            |ceiling| Policy { ceiling: Some(Box::new(ceiling)), ..policy(&["db.test"], &[]) };
        assert!(may_read(&under(policy(&["*.test"], &[])), service));
        assert!(!may_read(&under(policy(&["other.test"], &[])), service));
    }
}
