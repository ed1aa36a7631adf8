---
- name: Restart the server
  ansible.builtin.systemd:
    name: paddock-server
    state: restarted
