//! Users, read from the image's own files. A lookup by glibc would load the image's NSS modules.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use rustix::process::{Gid, Uid};

use crate::toolbox;

pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: String,
    pub shell: String,
}

impl Account {
    pub fn find(name: &str) -> Result<Self> {
        let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        // An image that is still being unpacked has no users at all.
        let passwd = read("/etc/passwd").unwrap_or_default() + "\nroot:x:0:0::/root:";
        let mut account = Self::parse(name, &passwd, &read("/etc/group").unwrap_or_default())
            .with_context(|| format!("there is no user {name} in the session"))?;
        if !fs::exists(&account.shell).unwrap_or(false) {
            account.shell = format!("{}/sh", toolbox::PROGRAMS);
        }
        Ok(account)
    }

    /// The first user with this id in the system at `root`, without supplementary groups.
    pub fn with_uid(root: &Path, uid: u32) -> Option<Self> {
        let passwd = fs::read_to_string(root.join("etc/passwd")).ok()?;
        let mut accounts = passwd.lines().filter_map(|line| Self::parse(split(line)[0], line, ""));
        accounts.find(|account| account.uid.as_raw() == uid)
    }

    pub fn is_in_group(&self, name: &str) -> bool {
        let groups = fs::read_to_string("/etc/group").unwrap_or_default();
        groups.lines().map(split).any(|fields| match fields[..] {
            [group, _, gid, _] if group == name => {
                self.groups.iter().any(|own| gid.parse() == Ok(own.as_raw()))
            }
            _ => false,
        })
    }

    fn parse(name: &str, passwd: &str, group: &str) -> Option<Self> {
        let parse_id = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
        let fields = passwd.lines().map(split).find(|fields| fields[0] == name)?;
        let [_, _, uid, gid, _, home, shell] = fields[..] else { return None };
        let gid = Gid::from_raw(parse_id(gid)?);
        let supplementary = group.lines().map(split).filter_map(|fields| match fields[..] {
            [_, _, gid, members] if members.split(',').any(|member| member == name) => {
                parse_id(gid)
            }
            _ => None,
        });
        Some(Self {
            name: name.to_owned(),
            uid: Uid::from_raw(parse_id(uid)?),
            gid,
            groups: std::iter::once(gid).chain(supplementary.map(Gid::from_raw)).collect(),
            home: home.to_owned(),
            shell: if shell.is_empty() { "/bin/sh" } else { shell }.to_owned(),
        })
    }
}

fn split(line: &str) -> Vec<&str> {
    line.split(':').collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_matched_by_whole_name() {
        let passwd = "broken\nagent:x:1000:1000::/home/agent:\n";
        let group = "docker:x:990:bob,agent\nother:x:991:agents\n";
        let account = Account::parse("agent", passwd, group).unwrap();
        assert_eq!(account.groups, [1000, 990].map(Gid::from_raw));
        assert_eq!(account.shell, "/bin/sh");
        assert!(Account::parse("broken", passwd, group).is_none());
    }
}
