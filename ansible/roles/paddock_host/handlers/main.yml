---
- name: Apply the kernel's settings
  ansible.builtin.command: systemd-tmpfiles --create /etc/tmpfiles.d/paddock.conf
  changed_when: true

- name: Restart the host
  ansible.builtin.systemd:
    name: paddock-host
    state: restarted
