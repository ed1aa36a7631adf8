---
# How the others reach this machine.
paddock_address: "{{ ansible_host | default(inventory_hostname) }}"
# The same, as it stands in a URL.
paddock_url_host: "{{ '[' ~ paddock_address ~ ']' if ':' in paddock_address else paddock_address }}"
# The one whose keys the others get. One that has none yet, such as a rebuilt one, comes last.
paddock_first_server: "{{ (groups.paddock_servers | select('in', groups.paddock_with_keys | default([])) | list + groups.paddock_servers)[0] }}"
# A server on the database's own machine uses its socket.
paddock_database_over_tcp: "{{ inventory_hostname not in groups.paddock_database }}"
