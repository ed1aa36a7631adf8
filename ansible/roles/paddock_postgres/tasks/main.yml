---
- name: Create the role and its database
  ansible.builtin.command:
    cmd: runuser -u postgres -- psql --no-psqlrc --no-align --tuples-only --set ON_ERROR_STOP=1
    chdir: /
    stdin: |
      select 'create role paddock login' where not exists (select from pg_roles where rolname = 'paddock') \gexec
      select 'create database paddock owner paddock encoding utf8 template template0'
      where not exists (select from pg_database where datname = 'paddock') \gexec
      select replace(current_setting('config_file'), '/postgresql.conf', '');
  register: paddock_postgres_created
  changed_when: "'CREATE' in paddock_postgres_created.stdout"

- name: Let servers on other machines in, with a password and over TLS
  when: groups.paddock_servers | map('extract', hostvars, 'paddock_database_over_tcp') | map('bool') | select | list | length > 0
  vars:
    paddock_postgres_tls: "{{ paddock_postgres_created.stdout_lines[-1] }}/paddock-{{ paddock_address }}"
    paddock_postgres_name_type: "{{ 'IP' if paddock_address is match('[0-9.]+$|.*:') else 'DNS' }}"
  block:
    - name: Give the role a password
      ansible.builtin.shell:
        cmd: |
          set -euo pipefail
          umask 077
          password=$(openssl rand -hex 32)
          echo "alter role paddock password '$password'" | runuser -u postgres -- psql --set ON_ERROR_STOP=1
          echo "$password" >/etc/paddock/postgres.password
        executable: /bin/bash
        chdir: /
        creates: /etc/paddock/postgres.password

    # The file is named after the address, so a new address gets a new certificate.
    - name: Make a certificate for the address that the servers connect to
      ansible.builtin.shell:
        cmd: |
          set -euo pipefail
          openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 36500 \
            -subj {{ ('/CN=' ~ paddock_address[:64]) | quote }} -addext basicConstraints=critical,CA:FALSE \
            -addext {{ ('subjectAltName=' ~ paddock_postgres_name_type ~ ':' ~ paddock_address) | quote }} \
            -keyout {{ paddock_postgres_tls | quote }}.key -out {{ paddock_postgres_tls | quote }}.new
          chown postgres: {{ paddock_postgres_tls | quote }}.{key,new}
          mv {{ paddock_postgres_tls | quote }}.{new,crt}
        executable: /bin/bash
        creates: "{{ paddock_postgres_tls }}.crt"
      notify: Restart Postgres

    - name: Listen on the network
      ansible.builtin.copy:
        dest: "{{ paddock_postgres_created.stdout_lines[-1] }}/conf.d/paddock.conf"
        content: |
          listen_addresses = '*'
          ssl = on
          ssl_cert_file = '{{ paddock_postgres_tls }}.crt'
          ssl_key_file = '{{ paddock_postgres_tls }}.key'
        mode: "0644"
      notify: Restart Postgres

    - name: Admit the servers' addresses, and no others
      ansible.builtin.blockinfile:
        path: "{{ paddock_postgres_created.stdout_lines[-1] }}/pg_hba.conf"
        block: |
          {% for address in groups.paddock_servers | map('extract', hostvars, 'paddock_address') %}
          hostssl paddock paddock {{ address }}{{ '/32' if address is match('[0-9.]+$') else '/128' if ':' in address else '' }} scram-sha-256
          {% endfor %}
      notify: Restart Postgres

    - name: Read the password and the certificate, for the servers
      ansible.builtin.slurp:
        src: "{{ item }}"
      loop: [/etc/paddock/postgres.password, "{{ paddock_postgres_tls }}.crt"]
      register: paddock_postgres_access
      no_log: true

- name: Apply the settings, before any server connects
  ansible.builtin.meta: flush_handlers
