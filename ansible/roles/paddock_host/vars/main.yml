---
paddock_host_servers: >-
  {{ groups.paddock_servers | map('extract', hostvars, 'paddock_url_host') | map('regex_replace', '^(.+)$', 'https://\1:7420') | list }}
paddock_host_usual:
  name: "{{ inventory_hostname | lower | regex_replace('[^a-z0-9]+', '-') | trim('-') }}"
  server: "{{ 'https://127.0.0.1:7420' if groups.paddock_servers == [inventory_hostname] else paddock_host_servers[0] }}"
  other_servers: "{{ paddock_host_servers[1:] }}"
  fingerprint: "{{ hostvars[paddock_first_server].paddock_server_fingerprint.stdout }}"
  enrolment_token_file: /etc/paddock/enrolment.token
paddock_host_all: "{{ paddock_host_usual | combine(paddock_host_settings) }}"
