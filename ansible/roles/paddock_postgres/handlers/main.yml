---
- name: Restart Postgres
  ansible.builtin.systemd:
    name: postgresql
    state: restarted
