---
- name: Make the server's folder
  ansible.builtin.file:
    path: "{{ item.path }}"
    state: directory
    owner: "{{ item.owner }}"
    mode: "{{ item.mode }}"
  loop:
    - { path: /var/lib/paddock, owner: root, mode: "0755" }
    - { path: "{{ paddock_server_state }}", owner: paddock, mode: "0700" }

- name: Look for keys
  ansible.builtin.stat:
    path: "{{ paddock_server_state }}/secrets.keys"
    get_checksum: false
  register: paddock_server_earlier_keys

- name: Note which servers have some
  ansible.builtin.group_by:
    key: paddock_with_keys
  when: paddock_server_earlier_keys.stat.exists
  changed_when: false

- name: Pin the database's certificate
  ansible.builtin.copy:
    dest: /etc/paddock/postgres.crt
    content: "{{ paddock_server_database.paddock_postgres_access.results[1].content | b64decode }}"
    mode: "0644"
  when: paddock_database_over_tcp | bool
  notify: Restart the server

- name: Write server.toml
  ansible.builtin.template:
    src: settings.toml.j2
    dest: /etc/paddock/server.toml
    group: paddock
    mode: "0640"
  vars:
    settings: "{{ paddock_server_usual | combine(paddock_server_settings) }}"
  diff: false
  notify: Restart the server

- name: Start from a backup
  when: inventory_hostname == paddock_first_server and paddock_server_backup | length > 0
  block:
    - name: Send the backup
      ansible.builtin.copy:
        src: "{{ paddock_server_backup }}"
        dest: "{{ paddock_server_state }}/restoring.tar"
        owner: paddock
        mode: "0600"

    # This overwrites nothing: it fails unless the database is empty.
    - name: Restore the backup, once
      ansible.builtin.shell:
        cmd: |
          set -e
          umask 077
          runuser -u paddock -- paddock backup restore {{ paddock_server_state }}/restoring.tar >restored.token
          mv restored.token admin.token
          touch restored
        chdir: /etc/paddock
        creates: /etc/paddock/restored
  always:
    - name: Remove the backup's copy
      ansible.builtin.file:
        path: "{{ paddock_server_state }}/restoring.tar"
        state: absent

# With a used database this fails, and names any key that is missing.
- name: Have the first server make the keys
  ansible.builtin.command: runuser -u paddock -- paddock serve --config /etc/paddock/server.toml --fingerprint
  when: inventory_hostname == paddock_first_server
  register: paddock_server_fingerprint
  changed_when: false

- name: Give the other servers the same keys
  when: inventory_hostname != paddock_first_server
  no_log: true
  block:
    - name: Read the keys
      ansible.builtin.slurp:
        src: "{{ paddock_server_state }}/{{ item }}"
      loop: [audit.key, ca.pem, jwt.key, secrets.keys, ssh_host_ed25519_key, tls.pem]
      delegate_to: "{{ paddock_first_server }}"
      register: paddock_server_keys

    - name: Write the keys
      ansible.builtin.copy:
        dest: "{{ paddock_server_state }}/{{ item.item }}"
        content: "{{ item.content | b64decode }}"
        owner: paddock
        mode: "0600"
        backup: true
      loop: "{{ paddock_server_keys.results }}"
      notify: Restart the server

- name: Get a certificate by ACME
  when: paddock_server_domain | length > 0 and groups.paddock_servers | length == 1
  block:
    - name: Have renewals reach the server
      ansible.builtin.copy:
        src: install-certificate.sh
        dest: /etc/letsencrypt/renewal-hooks/deploy/
        mode: "0755"

    - name: Ask for the certificate
      ansible.builtin.command: >-
        certbot certonly --non-interactive --standalone --keep-until-expiring --agree-tos --register-unsafely-without-email
        --cert-name paddock --domain {{ paddock_server_domain | quote }} --server {{ paddock_server_acme_directory | quote }}
        --deploy-hook /etc/letsencrypt/renewal-hooks/deploy/install-certificate.sh
      register: paddock_server_certificate
      changed_when: "'Successfully received' in paddock_server_certificate.stdout"

- name: Apply the settings
  ansible.builtin.meta: flush_handlers

- name: Start the server, now and at boot
  ansible.builtin.systemd:
    name: paddock-server
    state: started
    enabled: true

- name: Make sure of an admin's key, in /etc/paddock/admin.token
  ansible.builtin.shell:
    cmd: |
      umask 077
      answer=$(PADDOCK_TOKEN=$(cat admin.token || echo pdk_none) paddock user show 2>&1) ||
          case $answer in
          *"token is unknown"*)
              runuser -u paddock -- paddock serve --config server.toml --admin-token >admin.token || exit
              echo made ;;
          *) echo "$answer. See journalctl -u paddock-server" >&2; exit 1 ;;
          esac
    chdir: /etc/paddock
  environment:
    PADDOCK_URL: http://127.0.0.1:7420
  when: inventory_hostname == paddock_first_server
  register: paddock_server_admin
  until: paddock_server_admin is succeeded
  retries: 40
  delay: 3
  changed_when: "'made' in paddock_server_admin.stdout"

- name: Hand the login over
  when: inventory_hostname == paddock_first_server and paddock_server_login_file | length > 0
  no_log: true
  block:
    - name: Read the admin's key
      ansible.builtin.slurp:
        src: /etc/paddock/admin.token
      register: paddock_server_token

    - name: Write the login
      ansible.builtin.copy:
        dest: "{{ paddock_server_login_file }}"
        content: |
          url = "{{ paddock_server_url }}"
          token = "{{ paddock_server_token.content | b64decode | trim }}"
          {{ '# ' if paddock_server_domain else '' }}fingerprint = "{{ paddock_server_fingerprint.stdout }}"
        mode: "0600"
      delegate_to: localhost
      become: false
      changed_when: false
