---
# Copy this to inventory.yml, and run `ansible-playbook site.yml` here. A machine can be in several groups.
# Each role's defaults/main.yml lists what else can be set.
all:
  vars:
    paddock_package: ../target/dist/paddock_VERSION_amd64.deb
    # Several servers need S3, or one folder that all have at /var/lib/paddock/server/objects.
    paddock_server_settings:
      s3:
        endpoint: https://s3.example.com
        bucket: paddock
        access_key_id: KEY
        secret_access_key: SECRET
  children:
    paddock_database:
      hosts:
        one.example.com:
    paddock_servers:
      hosts:
        one.example.com:
        two.example.com:
    paddock_hosts:
      hosts:
        two.example.com:
        three.example.com:
          paddock_host_settings:
            labels:
              size: large
