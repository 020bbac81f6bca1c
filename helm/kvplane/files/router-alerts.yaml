# With routers, these follow alerts.yaml. The chart also fills in $ROUTERS and $ROUTER_SPOOL_BYTES.
- alert: KvplaneNoRouters
  expr: absent(up{$ROUTERS} == 1)
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: No router answers Prometheus.
- alert: KvplaneRouterDown
  expr: up{$ROUTERS} == 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} does not answer Prometheus."
- alert: KvplaneRouterWithoutNodes
  expr: kvplane:router_nodes{$ROUTERS,state="ready"} == 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.pod }} has no node to send requests to."
- alert: KvplaneNodesUnusable
  expr: max by (namespace, job) (kvplane:router_nodes{$ROUTERS,state="unusable"}) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "A router cannot use {{ $value }} of the nodes that DNS lists."
- alert: KvplanePlacingInProcess
  expr: >-
    sum by (namespace, job, pod) (rate(kvplane:fallback_placements_total{$ROUTERS}[5m]))
    / sum by (namespace, job, pod) (rate(kvplane:placements_total{$ROUTERS}[5m])) > 0.1
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.pod }} gets no placements from a scheduler."
- alert: KvplaneStreamsResuming
  expr: >-
    sum by (namespace, job) (rate(kvplane:placements_total{$ROUTERS,verdict="resumed"}[5m]))
    / sum by (namespace, job) (rate(kvplane:placements_total{$ROUTERS,verdict="placed"}[5m])) > 0.01
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "{{ $value | humanizePercentage }} of requests are resumed on another node."
- alert: KvplaneRouterAuditLagging
  expr: kvplane:audit_lag_seconds{$ROUTERS} > 120
  for: 2m
  labels: {severity: warning}
  annotations:
    summary: "The audit of {{ $labels.pod }} is {{ $value | humanizeDuration }} behind."
- alert: KvplaneRouterSpoolFilling
  expr: kvplane:audit_spool_bytes{$ROUTERS} / $ROUTER_SPOOL_BYTES > 0.5
  labels: {severity: critical}
  annotations:
    summary: "The spool of {{ $labels.pod }} is {{ $value | humanizePercentage }} full."
