---
# It leaves sshd, the firewall, the network and the partitions as they are, and never reboots.
- name: Install Paddock
  hosts: paddock_database:paddock_servers:paddock_hosts
  become: true
  any_errors_fatal: true
  force_handlers: true
  gather_subset: [min]
  roles:
    - role: paddock_common
    - role: paddock_postgres
      when: inventory_hostname in groups.paddock_database
    - role: paddock_server
      when: inventory_hostname in groups.paddock_servers
    - role: paddock_host
      when: inventory_hostname in groups.paddock_hosts
