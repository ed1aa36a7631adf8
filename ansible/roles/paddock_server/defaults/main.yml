---
# Any keys of server.toml. They go on top of what the role sets.
paddock_server_settings: {}
# With a domain, a single server gets a certificate by ACME, which needs port 80 and accepts the CA's terms.
# Without one, clients pin the server's own.
paddock_server_domain: ""
paddock_server_acme_directory: https://acme-v02.api.letsencrypt.org/directory
# A backup on the machine that runs Ansible, for a new installation to start from.
paddock_server_backup: ""
# A file on the machine that runs Ansible, to write the admin's login to.
paddock_server_login_file: ""
