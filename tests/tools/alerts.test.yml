# For `promtool test rules`. The server's tests check that it has each of these metrics.
rule_files: [../../packaging/alerts.yml]
tests:
  - name: a host is silent only if no server hears from it for minutes
    interval: 1m
    input_series:
      - { series: 'paddock_host_online{host="dead", instance="one"}', values: 1 0x20 }
      - { series: 'paddock_host_online{host="dead", instance="two"}', values: 1 0x20 }
      - { series: 'paddock_host_online{host="restarted", instance="one"}', values: 1x6 0 0 0 0 0 1x10 }
    alert_rule_test:
      - alertname: PaddockHostSilent
        eval_time: 10m
        exp_alerts:
          - exp_labels: { host: dead, severity: critical }
            exp_annotations:
              summary: The host dead is silent
              description: Its sessions cannot be entered. See `journalctl -u paddock-host` there.

  - name: a store alerts when it is nearly full or soon will be
    interval: 1m
    input_series:
      - { series: 'paddock_host_store_bytes{host="full", kind="size"}', values: 1000x60 }
      - { series: 'paddock_host_store_bytes{host="full", kind="free"}', values: 90x60 }
      - { series: 'paddock_host_store_bytes{host="filling", kind="size"}', values: 1000x60 }
      - { series: 'paddock_host_store_bytes{host="filling", kind="free"}', values: 290-1x60 }
      - { series: 'paddock_host_store_bytes{host="steady", kind="size"}', values: 1000x60 }
      - { series: 'paddock_host_store_bytes{host="steady", kind="free"}', values: 200x60 }
      - { series: 'paddock_host_store_bytes{host="roomy", kind="size"}', values: 1000x60 }
      - { series: 'paddock_host_store_bytes{host="roomy", kind="free"}', values: 900-1x60 }
    promql_expr_test:
      - expr: count by (host) (ALERTS{alertname="PaddockStoreFilling", alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{host="filling"}', value: 1 }
          - { labels: '{host="full"}', value: 1 }

  - name: one gap alerts at once, and a job once it has been overdue for minutes
    interval: 1m
    input_series:
      - { series: paddock_audit_recent_gaps, values: 0x4 1x20 }
      - { series: 'paddock_job_overdue{job_name="expiry"}', values: 1x20 }
      - { series: 'paddock_job_overdue{job_name="recordings"}', values: 0x20 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname, job_name) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="PaddockAuditGaps"}', value: 1 }
          - { labels: '{alertname="PaddockJobStuck", job_name="expiry"}', value: 1 }


  - name: a sink alerts if its backlog lasts, and not for a burst
    interval: 1m
    input_series:
      - { series: 'paddock_sink_pending{sink="stuck"}', values: 2000+10x40 }
      - { series: 'paddock_sink_pending{sink="busy"}', values: 9000x10 3x30 }
    promql_expr_test:
      - expr: count by (alertname, sink) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="PaddockSinkBehind", sink="stuck"}', value: 1 }
