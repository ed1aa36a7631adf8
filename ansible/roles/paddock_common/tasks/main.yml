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

- name: Send the package
  ansible.builtin.copy:
    src: "{{ paddock_package }}"
    dest: /var/cache/paddock.deb
    mode: "0644"
  when: inventory_hostname in groups.paddock_servers + groups.paddock_hosts

- name: Check that this machine can be a host
  ansible.builtin.script: unpacked.sh host check {{ '--port 7420' if inventory_hostname in groups.paddock_servers else '' }}
  when: paddock_common_check | bool and inventory_hostname in groups.paddock_hosts
  changed_when: false

- name: Install what this machine's roles need
  ansible.builtin.apt:
    name: >-
      {{ ['ca-certificates', 'openssh-client']
         + (['unattended-upgrades'] if paddock_common_security_updates | bool else [])
         + (['postgresql', 'ssl-cert'] if inventory_hostname in groups.paddock_database else [])
         + (['postgresql-client'] if inventory_hostname in groups.paddock_servers else [])
         + (['certbot'] if inventory_hostname in groups.paddock_servers and paddock_server_domain | default('') else [])
         + (['e2fsprogs', 'iproute2', 'mmdebstrap', 'nftables', 'xfsprogs', 'zstd']
            if inventory_hostname in groups.paddock_hosts else []) }}
    install_recommends: false
    update_cache: true
    lock_timeout: 600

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

# Before the upgrade, so that the old host agent serves its sessions until the new one has all that it needs.
- name: Get the pinned Firecracker, and build the guests' kernel and base template
  ansible.builtin.script: unpacked.sh host prepare toolbox base {{ '' if 'firecracker_dir' in paddock_host_settings else 'firecracker' }}
  when: inventory_hostname in groups.paddock_hosts
  register: paddock_common_prepared
  changed_when: "'building' in paddock_common_prepared.stdout + paddock_common_prepared.stderr"

- name: Install or upgrade the package
  ansible.builtin.apt:
    deb: /var/cache/paddock.deb
    lock_timeout: 600
  when: inventory_hostname in groups.paddock_servers + groups.paddock_hosts
