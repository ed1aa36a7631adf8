# Prometheus's alerting rules for Paddock. Every server reports the same figures for hosts and for gaps,
# so those rules take one figure for all servers.
groups:
  - name: paddock
    rules:
      - alert: PaddockHostSilent
        expr: max by (host) (paddock_host_online) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The host {{ $labels.host }} is silent
          description: Its sessions cannot be entered. See `journalctl -u paddock-host` there.

      - alert: PaddockStoreFilling
        expr: >-
          min by (host) (paddock_host_store_bytes{kind="free"})
          < 0.1 * max by (host) (paddock_host_store_bytes{kind="size"})
          or
          min by (host) (paddock_host_store_bytes{kind="free"})
          < 0.3 * max by (host) (paddock_host_store_bytes{kind="size"})
          and
          min by (host) (predict_linear(paddock_host_store_bytes{kind="free"}[6h], 24 * 3600)) < 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The store of {{ $labels.host }} is nearly full, or will be within a day
          description: "`paddock host show` shows what takes the room. Remove some of that, or raise `store_size`."

      - alert: PaddockAuditGaps
        expr: max(paddock_audit_recent_gaps) > 0
        labels:
          severity: warning
        annotations:
          summary: Events are missing from the audit trail
          description: "`paddock audit --kind gap --since 1h` gives each session and the reason."

      - alert: PaddockSinkBehind
        expr: max by (sink) (paddock_sink_pending) > 1000
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The audit trail is not reaching the sink {{ $labels.sink }}
          description: "`paddock sink show {{ $labels.sink }}` gives the last error."

      - alert: PaddockJobStuck
        expr: max by (instance, job_name) (paddock_job_overdue) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The background job "{{ $labels.job_name }}" is stuck on {{ $labels.instance }}
          description: "`paddock doctor` names what fails."
