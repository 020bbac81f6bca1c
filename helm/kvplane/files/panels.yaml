# The Grafana dashboard, three panels to a row. Each query stands under its legend.
- title: Tokens a second
  unit: short
  queries:
    prompt: >-
      sum(rate(vllm:prompt_tokens_total{$FRONT}[$__rate_interval]))
    output: >-
      sum(rate(vllm:generation_tokens_total{$FRONT}[$__rate_interval]))
- title: Requests by outcome
  unit: reqps
  queries:
    "{{outcome}}": >-
      sum by (outcome) (rate(kvplane:requests_total{$FRONT}[$__rate_interval]))
- title: Targets met, by class
  unit: percentunit
  queries:
    "{{class}}": >-
      sum by (class) (rate(kvplane:attainment_total{$FRONT,result="met"}[$__rate_interval]))
      / sum by (class) (rate(kvplane:attainment_total{$FRONT}[$__rate_interval]))
- title: Time to first token
  unit: s
  queries:
    p50: >-
      histogram_quantile(0.5, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{$FRONT}[$__rate_interval])))
    p99: >-
      histogram_quantile(0.99, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{$FRONT}[$__rate_interval])))
- title: Time between tokens
  unit: s
  queries:
    p50: >-
      histogram_quantile(0.5, sum by (le) (rate(vllm:inter_token_latency_seconds_bucket{$FRONT}[$__rate_interval])))
    p99: >-
      histogram_quantile(0.99, sum by (le) (rate(vllm:inter_token_latency_seconds_bucket{$FRONT}[$__rate_interval])))
- title: Turned away, by class
  unit: reqps
  queries:
    "{{class}}": >-
      sum by (class) (rate(kvplane:requests_total{$FRONT,outcome="shed"}[$__rate_interval]))
- title: Running and waiting
  unit: short
  queries:
    running: >-
      sum(vllm:num_requests_running{$NODES})
    "waiting: {{class}}": >-
      sum by (class) (kvplane:queue_depth{$NODES})
- title: Deferrals and evictions, by reason
  unit: ops
  queries:
    "{{verdict}}: {{reason}}": >-
      sum by (verdict, reason) (rate(kvplane:verdicts_total{$NODES,verdict!="granted"}[$__rate_interval]))
- title: KV pool and prefix cache
  unit: percentunit
  queries:
    mean use: >-
      avg(vllm:kv_cache_usage_perc{$NODES})
    fullest node: >-
      max(vllm:kv_cache_usage_perc{$NODES})
    prefix hits: >-
      sum(rate(vllm:prefix_cache_hits_total{$NODES}[$__rate_interval]))
      / sum(rate(vllm:prefix_cache_queries_total{$NODES}[$__rate_interval]))
- title: Drafted and accepted tokens a second
  unit: short
  queries:
    drafted: >-
      sum(rate(vllm:spec_decode_num_draft_tokens_total{$NODES}[$__rate_interval]))
    accepted: >-
      sum(rate(vllm:spec_decode_num_accepted_tokens_total{$NODES}[$__rate_interval]))
- title: Acceptance of drafts
  unit: percentunit
  queries:
    all tokens: >-
      sum(rate(vllm:spec_decode_num_accepted_tokens_total{$NODES}[$__rate_interval]))
      / sum(rate(vllm:spec_decode_num_draft_tokens_total{$NODES}[$__rate_interval]))
- title: Image spans a second
  unit: short
  queries:
    encoded: >-
      sum(rate(kvplane:encoded_spans_total{$NODES}[$__rate_interval]))
    cached: >-
      sum(rate(vllm:mm_cache_hits_total{$NODES}[$__rate_interval]))
- title: Decisions
  unit: ops
  queries:
    all: >-
      sum(rate(kvplane:decisions_total{$NODES}[$__rate_interval]))
    in process: >-
      sum(rate(kvplane:fallback_decisions_total{$NODES}[$__rate_interval]))
- title: Wait for a plan
  unit: s
  queries:
    p50: >-
      histogram_quantile(0.5, sum by (le) (rate(kvplane:decision_seconds_bucket{$NODES}[$__rate_interval])))
    p99: >-
      histogram_quantile(0.99, sum by (le) (rate(kvplane:decision_seconds_bucket{$NODES}[$__rate_interval])))
- title: Audit lag
  unit: s
  queries:
    worst node: >-
      max(kvplane:audit_lag_seconds{$NODES})
- title: Schedulers, by policy
  unit: short
  queries:
    "{{policy}} ({{settings}})": >-
      sum by (policy, settings) (kvplane:scheduler_policy_info{$SCHEDULERS})
    able to commit: >-
      sum(kvplane:scheduler_audit_up{$SCHEDULERS})
- title: Time of a scheduler's work
  unit: s
  queries:
    decision, p99: >-
      histogram_quantile(0.99, sum by (le) (rate(kvplane:scheduler_decision_seconds_bucket{$SCHEDULERS}[$__rate_interval])))
    commit, p99: >-
      histogram_quantile(0.99, sum by (le) (rate(kvplane:scheduler_commit_seconds_bucket{$SCHEDULERS}[$__rate_interval])))
- title: Audit segments
  unit: ops
  queries:
    "{{result}}": >-
      sum by (result) (rate(kvplane:scheduler_segments_total{$SCHEDULERS}[$__rate_interval]))
    pruned: >-
      sum(rate(kvplane:scheduler_pruned_rows_total{$SCHEDULERS,table="segments"}[$__rate_interval]))
