# With routers, these follow panels.yaml.
- title: Nodes, as routers see them
  unit: short
  queries:
    "{{state}}": >-
      avg by (state) (kvplane:router_nodes{$ROUTERS})
- title: Output tokens a second, by router
  unit: short
  queries:
    "{{pod}}": >-
      sum by (pod) (rate(vllm:generation_tokens_total{$ROUTERS}[$__rate_interval]))
- title: Running requests, by node
  unit: short
  queries:
    "most: {{job}}": >-
      max by (job) (vllm:num_requests_running{$NODES})
    "fewest: {{job}}": >-
      min by (job) (vllm:num_requests_running{$NODES})
- title: Placements
  unit: ops
  queries:
    "{{verdict}}": >-
      sum by (verdict) (rate(kvplane:placements_total{$ROUTERS}[$__rate_interval]))
    in process: >-
      sum(rate(kvplane:fallback_placements_total{$ROUTERS}[$__rate_interval]))
- title: Time of a placement in a scheduler
  unit: s
  queries:
    p50: >-
      histogram_quantile(0.5, sum by (le) (rate(kvplane:scheduler_placement_seconds_bucket{$SCHEDULERS}[$__rate_interval])))
    p99: >-
      histogram_quantile(0.99, sum by (le) (rate(kvplane:scheduler_placement_seconds_bucket{$SCHEDULERS}[$__rate_interval])))
- title: Routers' audit lag
  unit: s
  queries:
    worst router: >-
      max(kvplane:audit_lag_seconds{$ROUTERS})
