---
- name: Follow Firecracker's advice for production hosts
  ansible.builtin.copy:
    dest: /etc/tmpfiles.d/paddock.conf
    content: |
      # Pages that VMs share by content, and cores that they share, are side channels.
      w- /sys/kernel/mm/ksm/run - - - - 0
      {{ '' if paddock_host_disable_smt | bool else '# ' }}w- /sys/devices/system/cpu/smt/control - - - - off
      # Limits the host's time that a guest's timers can take.
      w- /sys/module/kvm/parameters/min_timer_period_us - - - - 500
    mode: "0644"
  notify: Apply the kernel's settings

- name: Write host.toml
  ansible.builtin.template:
    src: settings.toml.j2
    dest: /etc/paddock/host.toml
    mode: "0600"
  vars:
    settings: "{{ paddock_host_all }}"
  diff: false
  notify: Restart the host

- name: Look for this host's identity
  ansible.builtin.stat:
    path: "{{ paddock_host_all.state_dir | default('/var/lib/paddock/host') }}/identity.json"
    get_checksum: false
  register: paddock_host_identity

# A machine that was rebuilt has a name that the server knows, and no identity.
- name: Ask for an enrolment token, unless the server knows this host
  ansible.builtin.shell: |
    export PADDOCK_URL=http://127.0.0.1:7420 PADDOCK_TOKEN="$(cat /etc/paddock/admin.token)"
    hosts=$({{ 'paddock host ls --json' if paddock_host_identity.stat.exists else 'true' }}) || exit
    case $hosts in *'"name": "{{ paddock_host_all.name }}"'*) ;; *) paddock host token ;; esac
  delegate_to: "{{ paddock_first_server }}"
  register: paddock_host_token
  changed_when: paddock_host_token.stdout | length > 0
  no_log: true

- name: Save the token
  ansible.builtin.copy:
    dest: /etc/paddock/enrolment.token
    content: "{{ paddock_host_token.stdout }}"
    mode: "0600"
  when: paddock_host_token.stdout | length > 0
  no_log: true

- name: Apply the settings
  ansible.builtin.meta: flush_handlers

- name: Start the host, now and at boot
  ansible.builtin.systemd:
    name: paddock-host
    state: started
    enabled: true
