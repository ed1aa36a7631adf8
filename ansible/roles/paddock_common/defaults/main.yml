---
paddock_common_security_updates: true
# Run `paddock host check` on each host first. `paddock install` has done so already.
paddock_common_check: true
# Keep these settings on the machine, for `paddock install`, which has no inventory that lasts. Extra variables change them.
paddock_common_remember: false
paddock_common_remembered:
  - paddock_common_security_updates
  - paddock_host_disable_smt
  - paddock_host_settings
  - paddock_server_acme_directory
  - paddock_server_domain
  - paddock_server_settings
