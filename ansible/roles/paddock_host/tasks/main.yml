---
- name: Check that this machine has KVM
  ansible.builtin.stat:
    path: /dev/kvm
  register: paddock_host_kvm
  failed_when: not paddock_host_kvm.stat.exists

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

- name: Get the pinned Firecracker, and build the guests' kernel and base template
  ansible.builtin.command: paddock host prepare toolbox base {{ '' if 'firecracker_dir' in paddock_host_all else 'firecracker' }}
  register: paddock_host_prepared
  changed_when: "'building' in paddock_host_prepared.stderr"

- name: Ask for an enrolment token, unless the server knows this host
  ansible.builtin.shell: |
    export PADDOCK_URL=http://127.0.0.1:7420 PADDOCK_TOKEN="$(cat /etc/paddock/admin.token)"
    hosts=$(paddock host ls --json) || exit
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
