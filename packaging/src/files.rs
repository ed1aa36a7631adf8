//! The package's files that are not made from the programs.

macro_rules! packaged {
    ($($folder:literal $name:literal),* $(,)?) => {
        [$((concat!($folder, "/", $name), include_str!(concat!("../", $name)))),*]
    };
}

macro_rules! playbook {
    ($($name:literal,)*) => {
        [$((concat!("usr/share/paddock/ansible/", $name), include_str!(concat!("../../ansible/", $name)))),*]
    };
}

/// Each file's path in the package, and its content.
pub fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    let own = packaged![
        "DEBIAN" "postinst",
        "DEBIAN" "prerm",
        "usr/lib/systemd/system" "paddock-host.service",
        "usr/lib/systemd/system" "paddock-pause.service",
        "usr/lib/systemd/system" "paddock-server.service",
        "usr/lib/sysusers.d" "paddock.conf",
        "usr/share/paddock" "alerts.yml",
    ];
    let playbook = playbook![
        "ansible.cfg",
        "group_vars/all.yml",
        "inventory.example.yml",
        "roles/paddock_common/defaults/main.yml",
        "roles/paddock_common/files/unpacked.sh",
        "roles/paddock_common/tasks/main.yml",
        "roles/paddock_host/defaults/main.yml",
        "roles/paddock_host/handlers/main.yml",
        "roles/paddock_host/tasks/main.yml",
        "roles/paddock_host/vars/main.yml",
        "roles/paddock_postgres/handlers/main.yml",
        "roles/paddock_postgres/tasks/main.yml",
        "roles/paddock_server/defaults/main.yml",
        "roles/paddock_server/files/install-certificate.sh",
        "roles/paddock_server/handlers/main.yml",
        "roles/paddock_server/tasks/main.yml",
        "roles/paddock_server/vars/main.yml",
        "site.yml",
        "templates/settings.toml.j2",
    ];
    own.into_iter().chain(playbook)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn the_package_has_every_file_of_the_roles() {
        let listed =
            Command::new("find").args(["roles", "-type", "f"]).current_dir("../ansible").output();
        let listed = String::from_utf8(listed.unwrap().stdout).unwrap();
        assert!(listed.lines().count() > 0);
        let is_packaged = |file: &&str| super::all().any(|(name, _)| name.ends_with(*file));
        assert_eq!(listed.lines().find(|file| !is_packaged(file)), None);
    }
}
