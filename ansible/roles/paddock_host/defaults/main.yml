---
# Any keys of host.toml. They go on top of what the role sets.
paddock_host_settings: {}
# Firecracker's advice for guests that must not spy on each other. It halves the CPUs that Linux counts.
paddock_host_disable_smt: true
