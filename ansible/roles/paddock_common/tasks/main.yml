---
- name: Check the system
  ansible.builtin.assert:
    that:
      - ansible_facts.os_family == 'Debian'
      - ansible_facts.architecture == 'x86_64'
      - ansible_facts.service_mgr == 'systemd'
      - paddock_package is defined
    fail_msg: Paddock needs Debian or Ubuntu on x86-64 with systemd, and paddock_package.
    quiet: true

- name: Look for the settings of an earlier install
  ansible.builtin.slurp:
    src: /etc/paddock/install.json
  register: paddock_common_earlier
  failed_when: false
  no_log: true

- name: Take them over
  ansible.builtin.set_fact:
    "{{ item.key }}": "{{ item.value }}" # noqa: var-naming[no-jinja]
  loop: "{{ paddock_common_earlier.content | default('{}' | b64encode) | b64decode | from_json | dict2items }}"
  when: paddock_common_remember | bool
  no_log: true

- name: Install what this machine's roles need
  ansible.builtin.apt:
    name: >-
      {{ ['ca-certificates', 'openssh-client']
         + (['unattended-upgrades'] if paddock_common_security_updates | bool else [])
         + (['postgresql', 'ssl-cert'] if inventory_hostname in groups.paddock_database else [])
         + (['postgresql-client'] if inventory_hostname in groups.paddock_servers else [])
         + (['certbot'] if inventory_hostname in groups.paddock_servers and paddock_server_domain | default('') else [])
         + (['debian-archive-keyring', 'e2fsprogs', 'iproute2', 'mmdebstrap', 'nftables', 'xfsprogs', 'zstd']
            if inventory_hostname in groups.paddock_hosts else []) }}
    install_recommends: false
    update_cache: true

- name: Turn on security updates
  ansible.builtin.copy:
    dest: /etc/apt/apt.conf.d/21paddock
    content: |
      APT::Periodic::Update-Package-Lists "1";
      APT::Periodic::Unattended-Upgrade "1";
    mode: "0644"
  when: paddock_common_security_updates | bool

- name: Make the folder for settings
  ansible.builtin.file:
    path: /etc/paddock
    state: directory
    mode: "0755"

- name: Keep the settings for the next install
  ansible.builtin.copy:
    dest: /etc/paddock/install.json
    content: "{{ dict(paddock_common_remembered | zip(query('vars', *paddock_common_remembered))) | to_nice_json }}"
    mode: "0600"
  when: paddock_common_remember | bool
  no_log: true

- name: Install the package
  when: inventory_hostname in groups.paddock_servers + groups.paddock_hosts
  block:
    - name: Send the package
      ansible.builtin.copy:
        src: "{{ paddock_package }}"
        dest: /var/cache/paddock.deb
        mode: "0644"

    - name: Install or upgrade it
      ansible.builtin.apt:
        deb: /var/cache/paddock.deb
