//! The doctor's results as a file that can be attached to a public bug report.

use std::{fmt::Write, path::Path};

use anyhow::{Context, Result};
use chrono::Utc;
use paddock_client::{
    api::Client,
    check::{Check, Status},
};
use paddock_protocol::{api::Host, policy::Rule, text::printable};
use paddock_text::HostText;

pub async fn write(
    file: &Path,
    client: Option<&Client>,
    site: &Rule,
    checks: &[Check],
) -> Result<()> {
    let mut hosts: Vec<Host> = Vec::new();
    let mut private = vec![site.to_string()];
    if let Some(client) = client {
        // Only an admin sees the hosts.
        hosts = client.all(&["hosts"], &()).await.unwrap_or_default();
        private.extend(hosts.iter().map(|host| host.name.clone()));
        private.extend(client.login.url.host_str().map(String::from));
    }
    let system = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
    let mut text = format!(
        "paddock {} on {system}, {}\n\n",
        env!("CARGO_PKG_VERSION"),
        Utc::now().format("%F %R UTC")
    );
    for (number, host) in (1..).zip(&hosts) {
        let Host { version, vmm, machine, capacity, used, .. } = host;
        let lines = [
            format!("Host {number}: {}, Paddock {version}, {vmm}, {machine}", host.status()),
            format!("  Capacity: {capacity}. Used: {used}"),
            format!("  Store: {}", host.room()),
        ];
        lines.iter().try_for_each(|line| writeln!(text, "{}", printable(line)))?;
    }
    text.push('\n');
    for check in checks {
        let [status, name, detail] =
            Check { detail: redact(check, &private), ..check.clone() }.row();
        writeln!(text, "{status:8} {name:12} {}", printable(&detail))?;
    }
    std::fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}

fn redact(check: &Check, private: &[String]) -> String {
    let up_to = |end: &str| check.detail.split(end).next().unwrap_or_default();
    let kept = match (check.name, check.status) {
        ("certificate", _) => "[hidden]",
        ("server", Status::Ok) => up_to(" at "),
        ("vm", Status::Ok) => up_to(" on "),
        // These errors quote the database, the object store or a webhook's receiver.
        ("jobs", _) => up_to(":"),
        ("objects", _) => up_to(","),
        _ => &check.detail,
    };
    let is_private = |word: &str| {
        let bare = word.trim_matches(|c: char| !c.is_alphanumeric());
        ["://", "@", "pdk_", "/home/", "/Users/"].iter().any(|sign| word.contains(sign))
            || could_be_domain(word)
            || bare.parse::<std::net::IpAddr>().is_ok()
            || bare.parse::<std::net::SocketAddr>().is_ok()
            || private.iter().any(|name| bare == name || word.contains(&format!("{name}:")))
    };
    Vec::from_iter(kept.split(' ').map(|word| if is_private(word) { "[hidden]" } else { word }))
        .join(" ")
}

/// A site's errors can name other sites, as when its certificate is for those.
fn could_be_domain(word: &str) -> bool {
    word.split('.').skip(1).any(|label| label.starts_with(char::is_alphabetic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_has_no_key_address_or_name() {
        let private = ["paddock.example.com", "rack-1"].map(String::from);
        for (name, status, detail, expected) in [
            ("server", Status::Ok, "0.1.0 at https://paddock.example.com:7420/, as admin", "0.1.0"),
            (
                "server",
                Status::Failed,
                "cannot use postgres://u:hunter2@db/x or pdk_123",
                "cannot use [hidden] or [hidden]",
            ),
            ("gateway", Status::Ok, "answers at paddock.example.com:2222", "answers at [hidden]"),
            (
                "egress",
                Status::Failed,
                "203.0.113.7:443: refused on rack-1.",
                "[hidden] refused on [hidden]",
            ),
            (
                "egress",
                Status::Failed,
                r#"valid for DnsName("wiki.corp.test"), on 1.18.0 with 7.3G free."#,
                "valid for [hidden] on 1.18.0 with 7.3G free.",
            ),
            ("jobs", Status::Warning, "webhooks: delivery has failed: hunter2", "webhooks"),
        ] {
            assert_eq!(
                redact(&Check::with_status(name, status, detail.to_owned()), &private),
                expected
            );
        }
    }
}
