{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $pools := include "kvplane.pools" . | fromYaml | keys | sortAlpha }}
{{- $pods := dict }}
{{- range concat $pools (list "router" "gateway" "test") }}
{{- $labels := include "kvplane.selector" (list $ .) | fromYaml }}
{{- $_ := set $pods . (list (dict "podSelector" (dict "matchLabels" $labels))) }}
{{- end }}
{{- $fleet := ternary $pods.router list .Values.router.enabled }}
{{- range $pools }}{{ $fleet = concat $fleet (get $pods .) }}{{ end }}
{{- $grpcClients := ternary $policy.clients list (empty (include "kvplane.grpcForGatewayOnly" .)) }}
{{- /* Who may reach each port of each component. */}}
{{- $peers := dict
  "scheduler" (dict "grpc" $fleet "metrics" $policy.scrapers)
  (include "kvplane.front" .) (dict
    "http" (concat $pods.test $policy.clients $policy.scrapers)
    "grpc" (concat $pods.gateway $grpcClients))
}}
{{- if .Values.router.enabled }}
{{- range $pools }}
{{- $_ := set $peers . (dict "grpc" $fleet "http" (concat $pods.test $policy.scrapers)) }}
{{- end }}
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $peers "gateway" (dict "http" $policy.clients "metrics" $policy.scrapers) }}
{{- end }}
{{- range $component, $ports := $peers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvplane.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvplane.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $from := $ports }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- if $from }}
    - ports: [{port: {{ $port }}}]
      from: {{ toJson $from }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
