---
paddock_server_state: /var/lib/paddock/server
paddock_server_database: "{{ hostvars[groups.paddock_database[0]] }}"
paddock_server_database_password: "{{ paddock_server_database.paddock_postgres_access.results[0].content | b64decode | trim }}"
paddock_server_database_url: >-
  {{ 'postgres://paddock:' ~ paddock_server_database_password ~ '@' ~ paddock_server_database.paddock_url_host
     ~ '/paddock?sslmode=verify-full&sslrootcert=/etc/paddock/postgres.crt'
     if paddock_database_over_tcp | bool else 'postgres://paddock@localhost/paddock?host=/var/run/postgresql' }}
paddock_server_url: https://{{ paddock_server_domain or paddock_url_host }}:7420
paddock_server_usual:
  listen: "[::]:7420"
  ssh_listen: "[::]:2222"
  database_url: "{{ paddock_server_database_url }}"
  public_url: "{{ paddock_server_url }}"
