{{- if .Values.autoscaling.enabled }}
{{- $front := include "kvplane.series" (list . (include "kvplane.front" .)) }}
{{- $patterns := list }}
{{- range .Values.autoscaling.classes }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end }}
{{- $chosen := printf "class=~%q" (join "|" $patterns) }}
{{- range $component, $_ := include "kvplane.pools" . | fromYaml }}
{{- $me := list $ $component }}
{{- $autoscaling := (include "kvplane.valuesOf" $me | fromJson).autoscaling }}
{{- $series := include "kvplane.series" $me }}
{{- /* Refusals are the front's: behind routers, what one node refuses another may serve. */}}
{{- $queries := dict
  "queuedPerNode" (printf "sum(avg_over_time(kvplane:queue_depth{%s,%s}[1m]))" $series $chosen)
  "refusalsPerSecondPerNode" (printf "sum(rate(kvplane:requests_total{%s,%s,outcome=\"shed\"}[1m]))" $front $chosen)
  "runningPerNode" (printf "sum(avg_over_time(vllm:num_requests_running{%s}[1m]))" $series)
}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "kvplane.metadata" $me | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: {{ include "kvplane.workloadKind" $me }}
    name: {{ include "kvplane.name" $ }}-{{ $component }}
  minReplicaCount: {{ $autoscaling.minReplicas }}
  maxReplicaCount: {{ $autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A node takes minutes to start, and the queue stays long until it has.
        scaleUp:
          policies: [{type: Percent, value: 100, periodSeconds: 180}]
        scaleDown:
          stabilizationWindowSeconds: {{ $autoscaling.scaleDownAfterSeconds }}
          policies: [{type: Percent, value: 10, periodSeconds: 120}]
  triggers:
    {{- range $target, $query := $queries }}
    - type: prometheus
      name: {{ kebabcase $target }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $autoscaling.prometheusUrl }}
        query: {{ quote $query }}
        threshold: {{ get $autoscaling $target | toJson | quote }}
        # Or a fault of scraping would read as no load.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}
