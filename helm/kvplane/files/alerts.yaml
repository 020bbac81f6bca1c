# The chart fills in $SPOOL_BYTES, and the labels of $NODES, $SCHEDULERS and $FRONT. The last are
# the routers' if there are any, or else the nodes'. docs/operations.md says what to do about each.
- alert: KvplaneNoNodes
  expr: absent(up{$NODES} == 1)
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: No node answers Prometheus.
- alert: KvplaneNodeDown
  expr: up{$NODES} == 0
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} does not answer Prometheus."
- alert: KvplaneEngineStalled
  expr: >-
    vllm:num_requests_running{$NODES} > 0
    and rate(vllm:generation_tokens_total{$NODES}[2m]) == 0
    and rate(kvplane:decisions_total{$NODES}[2m]) == 0
  for: 3m
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.pod }} has requests, and runs no step."
- alert: KvplaneRequestErrors
  expr: increase(kvplane:requests_total{$FRONT,outcome="error"}[10m]) > 0
  labels: {severity: warning}
  annotations:
    summary: "Requests end with an error on {{ $labels.pod }}."
- alert: KvplaneSheddingLoad
  expr: >-
    sum by (namespace, job, class) (rate(kvplane:requests_total{$FRONT,outcome="shed"}[5m]))
    / sum by (namespace, job, class) (rate(kvplane:requests_total{$FRONT}[5m])) > 0.01
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $value | humanizePercentage }} of class {{ $labels.class }} is turned away."
- alert: KvplaneTargetsMissed
  expr: >-
    sum by (namespace, job, class) (rate(kvplane:attainment_total{$FRONT,result="missed"}[5m]))
    / sum by (namespace, job, class) (rate(kvplane:attainment_total{$FRONT}[5m])) > 0.1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "{{ $value | humanizePercentage }} of class {{ $labels.class }} misses its targets."
- alert: KvplaneDecidingInProcess
  expr: >-
    rate(kvplane:fallback_decisions_total{$NODES}[5m])
    / rate(kvplane:decisions_total{$NODES}[5m]) > 0.1
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} gets no plans from a scheduler."
- alert: KvplaneSlowDecisions
  expr: >-
    histogram_quantile(0.9,
      sum by (namespace, job, pod, le) (rate(kvplane:decision_seconds_bucket{$NODES}[5m]))
    ) > 0.01
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} waits {{ $value | humanizeDuration }} for a plan."
- alert: KvplaneAuditLagging
  expr: kvplane:audit_lag_seconds{$NODES} > 120
  for: 2m
  labels: {severity: warning}
  annotations:
    summary: "The audit of {{ $labels.pod }} is {{ $value | humanizeDuration }} behind."
- alert: KvplaneSpoolFilling
  expr: kvplane:audit_spool_bytes{$NODES} / $SPOOL_BYTES > 0.5
  labels: {severity: critical}
  annotations:
    summary: "The spool of {{ $labels.pod }} is {{ $value | humanizePercentage }} full."
- alert: KvplaneAuditGap
  expr: increase(kvplane:audit_lost_entries_total{$NODES}[10m]) > 0
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.pod }} has lost audit entries."
- alert: KvplaneAuditFailing
  expr: avg_over_time(kvplane:scheduler_audit_up{$SCHEDULERS}[2m]) < 0.5
  for: 1m
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.pod }} cannot commit the audit."
- alert: KvplaneSegmentsRefused
  expr: increase(kvplane:scheduler_segments_total{$SCHEDULERS,result="refused"}[10m]) > 0
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.pod }} has refused a part of the audit."
- alert: KvplaneDatabaseReplaced
  expr: increase(kvplane:scheduler_database_replacements_total{$SCHEDULERS}[10m]) > 0
  labels: {severity: critical}
  annotations:
    summary: "The SQLite file of {{ $labels.pod }} was deleted, moved or replaced."
- alert: KvplanePruningFailing
  expr: increase(kvplane:scheduler_prune_failures_total{$SCHEDULERS}[5m]) > 0
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} cannot prune the audit."
- alert: KvplaneSchedulerDown
  expr: up{$SCHEDULERS} == 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} does not answer Prometheus."
- alert: KvplanePoliciesDiffer
  expr: >-
    count by (namespace, job) (
      group by (namespace, job, version, settings) (kvplane:scheduler_policy_info{$SCHEDULERS})
    ) > 1
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: "The schedulers run {{ $value }} different policies."
